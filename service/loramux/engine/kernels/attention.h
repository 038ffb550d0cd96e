/* Attention for single queries, each over its own list of key rows, read where they lie. */

#define KEY_BLOCK 128

typedef struct {
    int64_t queries;
    const int64_t *rows;  /* [queries]: each query's row of q and of out */
    const int64_t *begin; /* [queries]: it attends to slots[begin:end] */
    const int64_t *end;
    const int64_t *slots; /* rows of k and v */
} Keys;

/* Softmax runs block by block: what was summed is rescaled whenever the largest score grows. */
INLINE void attend_one(const float *q, const float *k, const float *v, float *out, const int64_t *slots, int64_t count,
                       int64_t size, int64_t k_stride, int64_t v_stride, float scale) {
    float scores[KEY_BLOCK + LANES], best = -INFINITY, total = 0;
    memset(out, 0, size * sizeof(float));
    for (int64_t first = 0; first < count; first += KEY_BLOCK) {
        int64_t block = MIN(KEY_BLOCK, count - first);
        float before = best;
        for (int64_t n = 0; n < block; n++) {
            scores[n] = dot(q, k + slots[first + n] * k_stride, size) * scale;
            best = MAX(best, scores[n]);
        }
        store(scores + block, spread(-INFINITY));
        if (first) {
            float fade = expf(before - best);
            total *= fade;
            for (int64_t i = 0; i < size; i++) out[i] *= fade;
        }
        floats totals = {0};
        for (int64_t n = 0; n < block; n += LANES) {
            floats weights = exponential(load(scores + n) - best);
            store(scores + n, weights);
            totals += weights;
        }
        total += lane_sum(totals);
        add_weighted_rows(out, size, scores, block, v, slots + first, v_stride);
    }
    for (int64_t i = 0; i < size; i++) out[i] *= 1 / total;
}

/* q and out are [rows, heads, size]; k and v are [slots, key_heads, size]. Strides count floats between rows. */
void attend(const Keys *keys, const float *q, const float *k, const float *v, float *out, int64_t heads,
            int64_t key_heads, int64_t size, int64_t q_stride, int64_t k_stride, int64_t v_stride, float scale) {
#pragma omp parallel for schedule(guided)
    for (int64_t task = 0; task < keys->queries * heads; task++) {
        int64_t query = task / heads, head = task % heads, row = keys->rows[query];
        int64_t key_offset = head / (heads / key_heads) * size;
#define ATTEND(known_size) \
    attend_one(q + row * q_stride + head * size, k + key_offset, v + key_offset, out + (row * heads + head) * size, \
               keys->slots + keys->begin[query], keys->end[query] - keys->begin[query], known_size, k_stride, v_stride, scale)
        if (size == 64) ATTEND(64); /* the usual size, with its loops unrolled */
        else ATTEND(size);
    }
}
