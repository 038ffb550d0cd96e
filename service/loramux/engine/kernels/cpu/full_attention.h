/* Attention in which each query sees all the keys of its sequence, as two matrix products. */

#define ROUNDED(count) (((count) + LANES - 1) / LANES * LANES)
#define FLOAT_PANEL (FLOAT_TILE_VECTORS * LANES)

INLINE void multiply_columns(const int vectors, const float *const *a, const float *b, float *c, int64_t depth, int64_t width) {
    floats sums[FLOAT_TILE_ROWS][FLOAT_TILE_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++)
        UNROLLED for (int r = 0; r < FLOAT_TILE_ROWS; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += a[r][k] * load(b + k * width + v * LANES);
    UNROLLED for (int r = 0; r < FLOAT_TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(c + r * width + v * LANES, sums[r][v]);
}

/* c = a b. a is FLOAT_TILE_ROWS rows of `depth`, b is [depth, width] and c is [FLOAT_TILE_ROWS, width], in whole vectors. */
static void multiply_floats(const float *const *a, const float *b, float *c, int64_t depth, int64_t width) {
    int64_t at = 0;
    for (; at + FLOAT_PANEL <= width; at += FLOAT_PANEL) multiply_columns(FLOAT_TILE_VECTORS, a, b + at, c + at, depth, width);
    for (; at < width; at += LANES) multiply_columns(1, a, b + at, c + at, depth, width);
}

/* Turns scores into e^(scale * (score - best)), and returns their sum. There is room for ROUNDED(count). */
INLINE float weigh(float *scores, int64_t count, float scale) {
    for (int64_t n = count; n % LANES; n++) scores[n] = -INFINITY;
    floats highs = load(scores), totals = {0};
    for (int64_t n = LANES; n < count; n += LANES) highs = larger(highs, load(scores + n));
    float best = lane_max(highs);
    for (int64_t n = 0; n < count; n += LANES) {
        floats weights = exponential((load(scores + n) - best) * scale);
        store(scores + n, weights);
        totals += weights;
    }
    return lane_sum(totals);
}

/* One head of one sequence. Rows hold `size` floats, and are `stride` apart. The result replaces q. */
static int attend_head(float *q, const float *k, const float *v, int64_t queries, int64_t keys, int64_t size, int64_t stride,
                       float scale, PositionBias bias) {
    int64_t wide_keys = ROUNDED(keys), wide_size = ROUNDED(size);
    float *transposed = malloc(((size + FLOAT_TILE_ROWS) * wide_keys + (keys + FLOAT_TILE_ROWS) * wide_size) * sizeof(float));
    if (!transposed) return 1;
    float *scores = transposed + size * wide_keys, *values = scores + FLOAT_TILE_ROWS * wide_keys, *mixed = values + keys * wide_size;
    for (int64_t i = 0; i < size; i++) store(transposed + (i + 1) * wide_keys - LANES, spread(0));
    for (int64_t n = 0; n < keys; n++) {
        for (int64_t i = 0; i < size; i++) transposed[i * wide_keys + n] = k[n * stride + i];
        store(values + (n + 1) * wide_size - LANES, spread(0));
        memcpy(values + n * wide_size, v + n * stride, size * sizeof(float));
    }

    for (int64_t first = 0; first < queries; first += FLOAT_TILE_ROWS) {
        int64_t count = MIN(FLOAT_TILE_ROWS, queries - first);
        const float *rows[FLOAT_TILE_ROWS]; /* A short tile repeats its last row. */
        float totals[FLOAT_TILE_ROWS];
        for (int r = 0; r < FLOAT_TILE_ROWS; r++) rows[r] = q + (first + MIN(r, count - 1)) * stride;
        multiply_floats(rows, transposed, scores, size, wide_keys);
        for (int r = 0; r < count; r++) {
            add_bias(scores + r * wide_keys, keys, bias, -first - r);
            totals[r] = weigh(scores + r * wide_keys, keys, scale);
        }
        for (int r = 0; r < FLOAT_TILE_ROWS; r++) rows[r] = scores + MIN(r, count - 1) * wide_keys;
        multiply_floats(rows, values, mixed, keys, wide_size);
        for (int r = 0; r < count; r++)
            for (int64_t i = 0; i < size; i++) q[(first + r) * stride + i] = mixed[r * wide_size + i] * (1 / totals[r]);
    }
    free(transposed);
    return 0;
}

/* q, k and v are [rows, heads, size], and the result replaces q. Sequence s has the queries from query_edges[s] to
   query_edges[s + 1], counted from query_edges[0], and its keys likewise. Returns 1 when out of memory. */
static int attend_fully(float *q, const float *k, const float *v, const int64_t *query_edges, const int64_t *key_edges,
                        int64_t sequences, int64_t heads, int64_t size, float scale, PositionBias bias) {
    int failed = 0;
#pragma omp parallel for schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < sequences * heads; task++) {
        int64_t s = task / heads, head = task % heads;
        int64_t query = ((query_edges[s] - *query_edges) * heads + head) * size, key = ((key_edges[s] - *key_edges) * heads + head) * size;
        failed |= attend_head(q + query, k + key, v + key, query_edges[s + 1] - query_edges[s], key_edges[s + 1] - key_edges[s],
                              size, heads * size, scale, bias_of_head(bias, head));
    }
    return failed;
}
