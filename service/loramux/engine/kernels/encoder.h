/* All the layers of a BERT-like encoder in one call, made of the other kernels. */

typedef struct {
    const float *weight, *bias; /* [hidden] */
} LayerNorm;

typedef struct {
    LayerNorm attention_norm, mlp_norm;
    Projection q, k, v, o, up, down;
} EncoderLayer;

typedef struct {
    int64_t heads, groups;
    const int64_t *group_edges; /* [groups + 1]: the sequence that each group starts at */
    const int64_t *edges;       /* [sequences + 1]: the row that each sequence starts at */
    const int64_t *wanted;      /* the rows whose output is read, in order */
    const int64_t *wanted_edges; /* [sequences + 1]: where each sequence starts among those */
    const LowRank *low_rank;    /* null if no row has one */
    float *x;                   /* [rows, hidden]: the input, overwritten */
    float *out;                 /* [wanted, hidden] */
} EncoderStep;

/* x = x Φ(x), to about 1e-6: Abramowitz and Stegun, 7.1.28. x has room for `count` rounded up to LANES. */
static void gelu(float *x, int64_t count) {
#pragma omp parallel for schedule(static) if (count > 8192)
    for (int64_t i = 0; i < count; i += LANES) {
        floats value = load(x + i), size = larger(value, -value), z = size * 0.70710678f;
        floats root = ((((4.30638e-5f * z + 2.765672e-4f) * z + 1.520143e-4f) * z + 9.2705272e-3f) * z + 4.22820123e-2f) * z;
        root = (root + 7.05230784e-2f) * z + 1; /* erfc(z) is 1 / root^16 */
        root *= root, root *= root, root *= root, root *= root;
        store(x + i, larger(value, spread(0)) - 0.5f * size / root);
    }
}

/* x = norm(x + y), for both of [rows, size]. */
static void add_and_normalize(float *x, const float *y, const LayerNorm *norm, int64_t rows, int64_t size, float epsilon) {
#pragma omp parallel for schedule(static) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        float *restrict own = x + row * size, mean = 0;
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < size; i++) mean += own[i] += y[row * size + i];
        mean /= size;
        for (int64_t i = 0; i < size; i++) own[i] -= mean;
        float scale = 1 / sqrtf(dot(own, own, size) / size + epsilon);
        for (int64_t i = 0; i < size; i++) own[i] = own[i] * scale * norm->weight[i] + norm->bias[i];
    }
}

/* One layer on one group. The last needs every row's key and value, but computes only the wanted rows. */
static int run_encoder_layer(const EncoderLayer *layer, int last, const EncoderStep *step, int64_t group, float epsilon) {
    int64_t hidden = layer->q.weight->inputs, inner = layer->up.weight->outputs;
    int64_t first = step->group_edges[group], sequences = step->group_edges[group + 1] - first;
    const int64_t *key_edges = step->edges + first, *edges = (last ? step->wanted_edges : step->edges) + first;
    int64_t keys = key_edges[sequences] - *key_edges, rows = edges[sequences] - *edges, most = MAX(keys, rows);
    int64_t *owners = malloc(most * sizeof(int64_t) + (most * (hidden + MAX(2 * hidden, inner)) + LANES) * sizeof(float));
    if (!owners) return 1;
    float *k = (float *)(owners + most), *v = k + most * hidden, *q = v + most * hidden, *y = k, *wide = v;
    float *x = step->x + *key_edges * hidden;

    LowRank own, *low_rank = step->low_rank ? &own : NULL;
    if (low_rank) own = *step->low_rank, own.units = keys, own.owners += *key_edges;
    int failed = project(&layer->k, low_rank, x, k, keys) || project(&layer->v, low_rank, x, v, keys);
    if (last) {
        x = step->out + *edges * hidden;
        for (int64_t row = 0; row < rows; row++) {
            int64_t from = step->wanted[*edges + row];
            memcpy(x + row * hidden, step->x + from * hidden, hidden * sizeof(float));
            if (low_rank) owners[row] = step->low_rank->owners[from];
        }
        own.units = rows, own.owners = owners;
    }
    /* After a failure the rest runs on rubbish, which is thrown away. */
    failed |= project(&layer->q, low_rank, x, q, rows);
    failed |= attend_fully(q, k, v, edges, key_edges, sequences, step->heads, hidden / step->heads);
    failed |= project(&layer->o, low_rank, q, y, rows);
    add_and_normalize(x, y, &layer->attention_norm, rows, hidden, epsilon);
    failed |= project(&layer->up, low_rank, x, wide, rows);
    gelu(wide, rows * inner);
    failed |= project(&layer->down, low_rank, wide, y, rows);
    add_and_normalize(x, y, &layer->mlp_norm, rows, hidden, epsilon);
    free(owners);
    return failed;
}

/* Threads share each operation of a lone group. Of several groups, a thread takes the next layer of any that is free,
   alone: then none waits for another, even while the gateway has that one's core. Returns 1 when out of memory. */
int run_encoder(const EncoderLayer *layers, int64_t depth, const EncoderStep *step, float epsilon) {
    int failed = 0;
    if (step->groups == 1) {
        for (int64_t n = 0; n < depth; n++) failed |= run_encoder_layer(layers + n, n == depth - 1, step, 0, epsilon);
        return failed;
    }
#pragma omp parallel
#pragma omp single
    for (int64_t n = 0; n < depth; n++)
        for (int64_t group = 0; group < step->groups; group++) {
#pragma omp task depend(inout : step->group_edges[group])
            if (run_encoder_layer(layers + n, n == depth - 1, step, group, epsilon)) {
#pragma omp atomic write
                failed = 1;
            }
        }
    return failed;
}
