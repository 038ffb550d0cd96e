/* All the layers of a Llama-like decoder in one call, made of the other kernels. */

typedef struct {
    const float *attention_norm, *mlp_norm; /* [hidden] */
    const float *q_norm, *k_norm;           /* [size], or null */
    float *keys, *values;                   /* [slots, key_heads, size] */
    Projection q, k, v, o, gate, up, down;
} DecoderLayer;

typedef struct {
    int64_t rows, size;       /* tokens in the step; floats in a head */
    const float *cos, *sin;   /* [rows, size] */
    const int64_t *new_slots; /* [rows]: where each row's key and value go */
    const Keys *keys;
    const LowRank *low_rank; /* null if no row has one */
} DecoderStep;

/* Rotary positions, on x of [rows, heads, size]: float i of a head pairs with float i + size / 2. */
static void rotate(const DecoderStep *step, float *x, int64_t heads) {
    int64_t size = step->size, half = size / 2;
    for (int64_t head = 0; head < step->rows * heads; head++) {
        const float *cos = step->cos + head / heads * size, *sin = step->sin + head / heads * size;
        float *restrict first = x + head * size, *restrict second = first + half;
        for (int64_t i = 0; i < half; i++) {
            float a = first[i], b = second[i];
            first[i] = a * cos[i] - b * sin[i], second[i] = b * cos[half + i] + a * sin[half + i];
        }
    }
}

/* gate = silu(gate) * up. Both have room for `count` rounded up to LANES. */
static void gate_by_silu(float *gate, const float *up, int64_t count) {
#pragma omp parallel for schedule(static) if (count > 8192)
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = load(gate + i), below = -larger(-x, spread(0));
        store(gate + i, x * exponential(below) / (1 + exponential(-larger(x, -x))) * load(up + i));
    }
}

static void add(float *restrict x, const float *restrict y, int64_t count) {
    for (int64_t i = 0; i < count; i++) x[i] += y[i];
}

/* x is [rows, hidden], and is changed in place. Returns 1 when out of memory. */
int run_decoder(const DecoderLayer *layers, int64_t depth, const DecoderStep *step, float *x, float epsilon, float scale) {
    int64_t rows = step->rows, size = step->size, hidden = layers->q.weight->inputs, inner = layers->up.weight->outputs;
    int64_t q_width = layers->q.weight->outputs, k_width = layers->k.weight->outputs;
    int64_t room = rows * MAX(MAX(hidden, inner), q_width) + LANES;
    float *normed = malloc(4 * room * sizeof(float));
    if (!normed) return 1;
    float *q = normed + room, *k = q + room, *v = k + room, *gate = q, *up = k;

    const LowRank *low_rank = step->low_rank;
    const DecoderLayer *layer = layers;
    for (; layer < layers + depth; layer++) {
        rms_norm(x, layer->attention_norm, normed, rows, hidden, epsilon);
        if (project(&layer->q, low_rank, normed, q, rows) || project(&layer->k, low_rank, normed, k, rows)
            || project(&layer->v, low_rank, normed, v, rows))
            break;
        if (layer->q_norm) {
            rms_norm(q, layer->q_norm, q, rows * q_width / size, size, epsilon);
            rms_norm(k, layer->k_norm, k, rows * k_width / size, size, epsilon);
        }
        rotate(step, q, q_width / size);
        rotate(step, k, k_width / size);
        for (int64_t row = 0; row < rows; row++) {
            memcpy(layer->keys + step->new_slots[row] * k_width, k + row * k_width, k_width * sizeof(float));
            memcpy(layer->values + step->new_slots[row] * k_width, v + row * k_width, k_width * sizeof(float));
        }
        attend(step->keys, q, layer->keys, layer->values, normed, q_width / size, k_width / size, size, q_width, k_width, k_width, scale);
        if (project(&layer->o, low_rank, normed, v, rows)) break;
        add(x, v, rows * hidden);

        rms_norm(x, layer->mlp_norm, normed, rows, hidden, epsilon);
        if (project(&layer->gate, low_rank, normed, gate, rows) || project(&layer->up, low_rank, normed, up, rows)) break;
        gate_by_silu(gate, up, rows * inner);
        if (project(&layer->down, low_rank, gate, v, rows)) break;
        add(x, v, rows * hidden);
    }
    free(normed);
    return layer < layers + depth;
}
