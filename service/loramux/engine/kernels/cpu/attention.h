/* Attention over keys that are read where they lie: in the KV cache's pages, or in the step's own rows.

A query's arithmetic depends only on its position. Its keys are taken in blocks that start at multiples of KEY_BLOCK, and
it is summed alone, so it gets the same bits in a prefill of any length as in a decode step. */

#define KEY_BLOCK 64
#define QUERY_TILE 32 /* queries that use a block of keys while it is in the first cache */

/* The arrays are those of `Batch`. */
typedef struct {
    int64_t count;
    int64_t page_tokens; /* 0 if there is no KV cache. Then a query sees later keys too. */
    const int32_t *query_starts, *lengths, *page_starts, *pages;
} Sequences;

/* T5's. `values` is [heads, 2 * reach + 1], by a key's position less its query's, or null. */
typedef struct {
    const float *values;
    int64_t reach;
} PositionBias;

INLINE PositionBias bias_of_head(PositionBias bias, int64_t head) {
    return (PositionBias){bias.values ? bias.values + head * (2 * bias.reach + 1) : NULL, bias.reach};
}

/* `distance` is the first key's. */
INLINE void add_bias(float *scores, int64_t count, PositionBias bias, int64_t distance) {
    for (int64_t n = 0; bias.values && n < count; n++) scores[n] += bias.values[MIN(MAX(distance + n + bias.reach, 0), 2 * bias.reach)];
}

/* Softmax runs block by block: what was summed is rescaled whenever the largest score grows. */
typedef struct {
    float best, total;
} Softmax;

/* Adds `count` keys to one query's `out`. `rows` index k and v, and can be read up to a multiple of 8. */
INLINE void attend_to_block(const float *q, const float *k, const float *v, const int64_t *rows, int64_t count, int64_t size,
                            int64_t stride, float scale, PositionBias bias, int64_t distance, Softmax *softmax, float *out) {
    float scores[KEY_BLOCK + LANES];
    int64_t whole = size / LANES * LANES;
    for (int64_t n = 0; n < count; n += 8) {
        floats sums[8] = {0};
        for (int64_t i = 0; i < whole; i += LANES)
            UNROLLED for (int key = 0; key < 8; key++) sums[key] += load(q + i) * load(k + rows[n + key] * stride + i);
        store_four_sums(scores + n, sums);
        store_four_sums(scores + n + 4, sums + 4);
    }
    for (int64_t i = whole; i < size; i++)
        for (int64_t n = 0; n < count; n++) scores[n] = fmaf(q[i], k[rows[n] * stride + i], scores[n]);
    add_bias(scores, count, bias, distance);
    store(scores + count, spread(-INFINITY));

    floats highs = spread(softmax->best), totals = {0};
    for (int64_t n = 0; n < count; n += LANES) highs = larger(highs, load(scores + n));
    float best = lane_max(highs);
    if (best > softmax->best) {
        float fade = exponential(spread((softmax->best - best) * scale))[0];
        softmax->total *= fade, softmax->best = best;
        for (int64_t i = 0; i < size; i++) out[i] *= fade;
    }
    for (int64_t n = 0; n < count; n += LANES) {
        floats weights = exponential((load(scores + n) - best) * scale);
        store(scores + n, weights);
        totals += weights;
    }
    softmax->total += lane_sum(totals);
    add_weighted_rows(out, size, scores, count, v, rows, stride);
}

typedef struct {
    const Sequences *sequences;
    int64_t heads, key_heads, size;
    int64_t q_stride, kv_stride; /* floats between rows */
    int64_t window;              /* a query sees keys fewer than this many positions away, or all if it is 0 */
    double scale;                /* positive */
    int64_t across;              /* whether the keys are another text's, so that every query sees them all */
    PositionBias bias;
} Attention;

/* One head of the queries from `first` of sequence s. */
INLINE void attend_tile(const Attention *a, int64_t size, int64_t s, int64_t first, int64_t head, const float *q, const float *k,
                        const float *v, float *out) {
    const Sequences *b = a->sequences;
    int64_t start = b->query_starts[s], queries = b->query_starts[s + 1] - start, count = MIN(QUERY_TILE, queries - first);
    int64_t length = b->page_tokens ? b->lengths[s] : queries, position = a->across ? 0 : length - queries + first;
    int64_t behind = a->window ? a->window - 1 : length + QUERY_TILE, ahead = b->page_tokens && !a->across ? 0 : behind;
    int64_t begin = MAX(0, position - behind), end = MIN(length, position + count + ahead), out_stride = a->heads * size;
    q += (start + first) * a->q_stride, out += (start + first) * out_stride;

    Softmax softmax[QUERY_TILE];
    for (int64_t i = 0; i < count; i++) softmax[i] = (Softmax){-INFINITY, 0}, memset(out + i * out_stride, 0, size * sizeof(float));
    /* Rows that are a power of two apart would evict each other, so a block that many queries read is copied first. */
    int copied = count > 2;
    float copies[copied ? 2 * KEY_BLOCK * size : 1] __attribute__((aligned(LINE_BYTES)));
    for (int64_t from = begin, to; from < end; from = to) {
        to = MIN(end, (from / KEY_BLOCK + 1) * KEY_BLOCK);
        int64_t rows[KEY_BLOCK + 8], page = b->page_tokens ? from / b->page_tokens : 0, within = from - page * b->page_tokens;
        for (int64_t n = 0; n < to - from; n++) {
            rows[n] = (b->page_tokens ? b->pages[b->page_starts[s] + page] * b->page_tokens : start) + within;
            if (++within == b->page_tokens) page++, within = 0;
            if (copied) {
                memcpy(copies + n * size, k + rows[n] * a->kv_stride, size * sizeof(float));
                memcpy(copies + (KEY_BLOCK + n) * size, v + rows[n] * a->kv_stride, size * sizeof(float));
                rows[n] = n;
            } else {
                /* A lone query waits for memory. These are this head's values, and the next head's keys. */
                for (int64_t i = rows[n] * a->kv_stride, stop = i + size; i < stop; i += LINE_BYTES / sizeof(float))
                    __builtin_prefetch(v + i), __builtin_prefetch(k + i + size);
            }
        }
        for (int64_t n = 0; n < 8; n++) rows[to - from + n] = rows[0];
        for (int64_t i = 0; i < count; i++) {
            int64_t low = MAX(from, position + i - behind), high = MIN(to, position + i + 1 + ahead);
            if (low < high)
                attend_to_block(q + i * a->q_stride, copied ? copies : k, copied ? copies + KEY_BLOCK * size : v, rows + low - from,
                                high - low, size, copied ? size : a->kv_stride, a->scale, bias_of_head(a->bias, head),
                                low - position - i, softmax + i, out + i * out_stride);
        }
    }
    for (int64_t i = 0; i < count; i++)
        for (int64_t j = 0; j < size; j++) out[i * out_stride + j] *= 1 / softmax[i].total;
}

/* q and out are [rows, heads, size]; k and v are [slots, key_heads, size]. Returns 1 when out of memory. */
int attend(const Attention *a, const float *q, const float *k, const float *v, float *out) {
    const Sequences *b = a->sequences;
    int64_t count = 0;
    struct { int32_t sequence, first; } *tiles = malloc((b->count + b->query_starts[b->count] / QUERY_TILE) * sizeof *tiles);
    if (!tiles) return 1;
    for (int32_t s = 0; s < b->count; s++)
        for (int32_t first = 0; first < b->query_starts[s + 1] - b->query_starts[s]; first += QUERY_TILE)
            tiles[count].sequence = s, tiles[count++].first = first;
#pragma omp parallel for schedule(dynamic, 1 + count * a->heads / (12 * omp_get_num_threads()))
    for (int64_t task = 0; task < count * a->heads; task++) {
        int64_t tile = task / a->heads, head = task % a->heads, key_head = head / (a->heads / a->key_heads);
#define ATTEND(size) \
    attend_tile(a, size, tiles[tile].sequence, tiles[tile].first, head, q + head * size, k + key_head * size, v + key_head * size, \
                out + head * size)
        if (a->size == 64) ATTEND(64); /* the usual size, with its loops unrolled */
        else ATTEND(a->size);
    }
    free(tiles);
    return 0;
}
