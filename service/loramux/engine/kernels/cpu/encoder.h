/* All the blocks of a BERT-like encoder in one call, made of the other kernels. */

typedef struct {
    int64_t groups;
    const int64_t *group_edges;  /* [groups + 1]: the sequence that each group starts at */
    const int64_t *edges;        /* [sequences + 1]: the row that each sequence starts at */
    const int64_t *wanted;       /* the rows whose output is read, in order */
    const int64_t *wanted_edges; /* [sequences + 1]: where each sequence starts among those */
    const Adapter *adapters;     /* [rows], or null */
    float *x;                    /* [rows, hidden]: the input, overwritten */
    float *out;                  /* [wanted, hidden] */
} EncoderStep;

/* Block n on one group. The last needs every row's key and value, but computes only the wanted rows. */
static int run_encoder_block(const Stack *stack, int64_t n, const EncoderStep *step, int64_t group) {
    const Block *block = stack->blocks + n;
    int last = n == stack->depth - 1;
    int64_t hidden = block->q->inputs, inner = block->up->outputs;
    int64_t first = step->group_edges[group], sequences = step->group_edges[group + 1] - first;
    const int64_t *key_edges = step->edges + first, *edges = (last ? step->wanted_edges : step->edges) + first;
    int64_t keys = key_edges[sequences] - *key_edges, rows = edges[sequences] - *edges, most = MAX(keys, rows);
    Adapter *of_wanted = malloc(most * sizeof(Adapter) + (most * (hidden + MAX(2 * hidden, inner)) + LANES) * sizeof(float));
    if (!of_wanted) return 1;
    float *k = (float *)(of_wanted + most), *v = k + most * hidden, *q = v + most * hidden, *y = k, *wide = v;
    float *x = step->x + *key_edges * hidden;

    const Adapter *adapters = step->adapters ? step->adapters + *key_edges : NULL;
    int failed = project(block->k, adapters, x, k, keys) || project(block->v, adapters, x, v, keys);
    if (last) {
        x = step->out + *edges * hidden;
        for (int64_t row = 0; row < rows; row++) {
            int64_t from = step->wanted[*edges + row];
            memcpy(x + row * hidden, step->x + from * hidden, hidden * sizeof(float));
            if (adapters) of_wanted[row] = step->adapters[from];
        }
        if (adapters) adapters = of_wanted;
    }
    /* After a failure the rest runs on rubbish, which is thrown away. */
    failed |= project(block->q, adapters, x, q, rows);
    failed |= attend_fully(q, k, v, edges, key_edges, sequences, stack->heads, stack->size, block->scale, stack->bias);
    failed |= project(block->out, adapters, q, y, rows);
    normalize(block->attention_norm, adapters, 1, x, y, x, rows);
    failed |= project(block->up, adapters, x, wide, rows);
    activate(stack->activation, wide, NULL, rows * inner);
    failed |= project(block->down, adapters, wide, y, rows);
    normalize(block->mlp_norm, adapters, 1, x, y, x, rows);
    free(of_wanted);
    return failed;
}

/* Threads share each operation of a lone group. Of several groups, a thread takes the next block of any that is free,
   alone: then none waits for another, even while the gateway has that one's core. Returns 1 when out of memory. */
int run_encoder(const Stack *stack, const EncoderStep *step) {
    int failed = 0;
    if (step->groups == 1) {
        for (int64_t n = 0; n < stack->depth; n++) failed |= run_encoder_block(stack, n, step, 0);
        return failed;
    }
#pragma omp parallel
#pragma omp single
    for (int64_t n = 0; n < stack->depth; n++)
        for (int64_t group = 0; group < step->groups; group++) {
#pragma omp task depend(inout : step->group_edges[group])
            if (run_encoder_block(stack, n, step, group)) {
#pragma omp atomic write
                failed = 1;
            }
        }
    return failed;
}
