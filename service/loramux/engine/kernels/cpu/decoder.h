/* All the blocks of a decoder in one call, made of the other kernels. */

typedef struct {
    const Sequences *sequences;
    const int32_t *positions, *kv_slots; /* [rows] */
    const Adapter *adapters;             /* [rows], or null */
    float *kv_cache;                     /* [depth, 2, slots, key_heads, size] */
    int64_t slots;
} DecoderStep;

/* Rotary positions, on rows of `heads` heads: float i of a head pairs with float i + size / 2. `angles` is [rows, size]:
   cosines, then sines. */
static void rotate(float *x, int64_t stride, const float *angles, int64_t rows, int64_t heads, int64_t size) {
    int64_t half = size / 2;
    for (int64_t head = 0; head < rows * heads; head++) {
        const float *cos = angles + head / heads * size, *sin = cos + half;
        float *restrict first = x + head / heads * stride + head % heads * size, *restrict second = first + half;
        for (int64_t i = 0; i < half; i++) {
            float a = first[i], b = second[i];
            first[i] = fmaf(a, cos[i], -b * sin[i]), second[i] = fmaf(b, cos[i], a * sin[i]);
        }
    }
}

/* x is [rows, hidden], and is replaced by the output. Returns 1 when out of memory. */
int run_decoder(const Stack *stack, const DecoderStep *step, float *x) {
    const Block *block = stack->blocks;
    int64_t rows = step->sequences->query_starts[step->sequences->count], size = stack->size;
    int64_t hidden = block->q->inputs, inner = block->up->outputs, q_width = stack->heads * size, k_width = stack->key_heads * size;
    int64_t room = rows * MAX(MAX(hidden, inner), block->q->outputs) + LANES;
    float *normed = malloc((4 * room + rows * size) * sizeof(float));
    if (!normed) return 1;
    float *q = normed + room, *gate = q + room, *up = gate + room, *angles = up + room, *y = q;
    float *k = block->k ? gate : q + q_width, *v = block->k ? up : k + k_width;
    int64_t q_stride = block->q->outputs, k_stride = block->k ? k_width : q_stride;
    for (int64_t row = 0; stack->frequencies && row < rows; row++)
        for (int64_t i = 0; i < size / 2; i++) {
            float angle = step->positions[row] * stack->frequencies[i], factor = stack->rotary_factor;
            angles[row * size + i] = cosf(angle) * factor, angles[row * size + size / 2 + i] = sinf(angle) * factor;
        }

    const Adapter *adapters = step->adapters;
    int failed = 0; /* After a failure the rest of a block runs on rubbish, which is thrown away. */
    for (int64_t n = 0; n < stack->depth && !failed; n++, block++) {
        normalize(block->attention_norm, adapters, 1, x, NULL, normed, rows);
        failed |= project(block->q, adapters, normed, q, rows);
        if (block->k) failed |= project(block->k, adapters, normed, k, rows) | project(block->v, adapters, normed, v, rows);
        if (block->q_norm) {
            normalize(block->q_norm, adapters, stack->heads, q, NULL, q, rows * stack->heads);
            normalize(block->k_norm, adapters, stack->key_heads, k, NULL, k, rows * stack->key_heads);
        }
        if (stack->frequencies) {
            rotate(q, q_stride, angles, rows, stack->heads, size);
            rotate(k, k_stride, angles, rows, stack->key_heads, size);
        }
        float *keys = step->kv_cache + 2 * n * step->slots * k_width, *values = keys + step->slots * k_width;
        for (int64_t row = 0; row < rows; row++) {
            memcpy(keys + step->kv_slots[row] * k_width, k + row * k_stride, k_width * sizeof(float));
            memcpy(values + step->kv_slots[row] * k_width, v + row * k_stride, k_width * sizeof(float));
        }
        Attention attention = {step->sequences, stack->heads, stack->key_heads, size, q_stride, k_width, block->window, block->scale};
        failed |= attend(&attention, q, keys, values, gate);
        failed |= project(block->out, adapters, gate, y, rows);
        add(x, y, rows * hidden);

        normalize(block->mlp_norm, adapters, 1, x, NULL, normed, rows);
        if (block->gate) failed |= project(block->gate, adapters, normed, gate, rows);
        failed |= project(block->up, adapters, normed, block->gate ? up : gate, rows);
        activate(stack->activation, gate, block->gate ? up : NULL, rows * inner);
        failed |= project(block->down, adapters, gate, y, rows);
        add(x, y, rows * hidden);
    }
    normalize(stack->final_norm, adapters, 1, x, NULL, x, rows);
    free(normed);
    return failed;
}
