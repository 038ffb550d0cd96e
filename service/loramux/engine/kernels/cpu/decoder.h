/* All the blocks of a decoder in one call, made of the other kernels. It also runs the encoders that encoder.h cannot. */

typedef struct {
    const Sequences *sequences;
    const int32_t *positions, *kv_slots; /* [rows] */
    const Adapter *adapters;             /* [rows], or null */
    float *kv_cache;                     /* [depth, 2, slots, key_heads, size] */
    int64_t slots;
    const Sequences *sources; /* for cross-attention: the same queries, with their sources' lengths and pages */
    const int64_t *edges;     /* only for an encoder, which stores no keys: the row that each sequence starts at */
} DecoderStep;

static void make_angles(const Block *block, const int32_t *positions, float *angles, int64_t rows, int64_t size) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < size / 2; i++) {
            float angle = positions[row] * block->frequencies[i], factor = block->rotary_factor;
            angles[row * size + i] = cosf(angle) * factor, angles[row * size + size / 2 + i] = sinf(angle) * factor;
        }
}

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

/* With a final norm, each sublayer's norm comes before it. Without, it comes after the sum with the residual. */
static const float *sublayer_input(const Stack *stack, const Norm *norm, const Adapter *adapters, const float *x, float *normed, int64_t rows) {
    if (!stack->final_norm || !norm) return x;
    normalize(norm, adapters, 1, x, NULL, normed, rows);
    return normed;
}

static void add_sublayer(const Stack *stack, const Norm *norm, const Adapter *adapters, float *x, const float *y, int64_t rows) {
    if (stack->final_norm) add(x, y, rows * stack->final_norm->size);
    else normalize(norm, adapters, 1, x, y, x, rows);
}

/* Block n's keys. Its values follow them. */
static float *keys_of(const Stack *stack, const DecoderStep *step, int64_t n) {
    return step->kv_cache + 2 * n * step->slots * stack->key_heads * stack->size;
}

static void store_keys(const Stack *stack, const DecoderStep *step, int64_t n, const float *k, const float *v, int64_t stride, int64_t rows) {
    int64_t width = stack->key_heads * stack->size;
    float *keys = keys_of(stack, step, n), *values = keys + step->slots * width;
    for (int64_t row = 0; row < rows; row++) {
        memcpy(keys + step->kv_slots[row] * width, k + row * stride, width * sizeof(float));
        memcpy(values + step->kv_slots[row] * width, v + row * stride, width * sizeof(float));
    }
}

/* Stores each block's cross-attention keys and values of x, an encoder's output. Returns 1 when out of memory. */
int store_sources(const Stack *stack, const DecoderStep *step, const float *x) {
    int64_t rows = step->sequences->query_starts[step->sequences->count], width = stack->key_heads * stack->size;
    float *k = malloc(2 * rows * width * sizeof(float));
    if (!k) return 1;
    float *v = k + rows * width;
    int failed = 0;
    for (int64_t n = 0; n < stack->depth && !failed; n++) {
        const CrossAttention *cross = stack->blocks[n].cross;
        failed = project(cross->k, step->adapters, x, k, rows) | project(cross->v, step->adapters, x, v, rows);
        store_keys(stack, step, n, k, v, width, rows);
    }
    free(k);
    return failed;
}

/* x is [rows, hidden], and is replaced by the output. Returns 1 when out of memory, or if an all-reduce fails. */
int run_blocks(const Stack *stack, const DecoderStep *step, float *x) {
    const Block *block = stack->blocks;
    int64_t rows = step->sequences->query_starts[step->sequences->count], size = stack->size;
    int64_t hidden = block->q->inputs, inner = block->up->outputs, q_width = stack->heads * size, k_width = stack->key_heads * size;
    int64_t room = rows * MAX(MAX(hidden, inner), block->q->outputs) + LANES;
    float *normed = malloc((4 * room + rows * size) * sizeof(float));
    if (!normed) return 1;
    float *q = normed + room, *gate = q + room, *up = gate + room, *angles = up + room, *y = up;
    float *k = block->k ? gate : q + q_width, *v = block->k ? up : k + k_width;
    int64_t q_stride = block->q->outputs, k_stride = block->k ? k_width : q_stride;
    const float *frequencies = NULL; /* those that `angles` are for */

    const Adapter *adapters = step->adapters;
    int failed = 0; /* After a failure the rest of a block runs on rubbish, which is thrown away. */
    for (int64_t n = 0; n < stack->depth && !failed; n++, block++) {
        const float *input = sublayer_input(stack, block->attention_norm, adapters, x, normed, rows);
        failed |= project(block->q, adapters, input, q, rows);
        if (block->k) failed |= project(block->k, adapters, input, k, rows) | project(block->v, adapters, input, v, rows);
        if (block->q_norm) {
            normalize(block->q_norm, adapters, stack->heads, q, NULL, q, rows * stack->heads);
            normalize(block->k_norm, adapters, stack->key_heads, k, NULL, k, rows * stack->key_heads);
        }
        if (block->frequencies) {
            if (frequencies != block->frequencies) make_angles(block, step->positions, angles, rows, size);
            frequencies = block->frequencies;
            rotate(q, q_stride, angles, rows, stack->heads, size);
            rotate(k, k_stride, angles, rows, stack->key_heads, size);
        }
        float *keys = keys_of(stack, step, n), *values = keys + step->slots * k_width;
        Attention attention = {step->sequences, stack->heads, stack->key_heads, size, q_stride, k_width, block->window, block->scale, 0, stack->bias};
        float *mixed = gate;
        if (step->edges && block->k) {
            failed |= attend_fully(q, k, v, step->edges, step->edges, step->sequences->count, stack->heads, size, block->scale, stack->bias);
            mixed = q;
        } else if (step->edges) {
            attention.kv_stride = k_stride;
            failed |= attend(&attention, q, k, v, gate);
        } else {
            store_keys(stack, step, n, k, v, k_stride, rows);
            failed |= attend(&attention, q, keys, values, gate);
        }
        failed |= project(block->out, adapters, mixed, y, rows);
        if (stack->all_reduce && !failed) failed = stack->all_reduce(y, rows * hidden);
        add_sublayer(stack, block->attention_norm, adapters, x, y, rows);

        if (block->cross) {
            attention.sequences = step->sources, attention.across = 1, attention.bias.values = NULL;
            failed |= project(block->cross->q, adapters, sublayer_input(stack, block->cross->norm, adapters, x, normed, rows), q, rows);
            failed |= attend(&attention, q, keys, values, gate);
            failed |= project(block->cross->out, adapters, gate, y, rows);
            add_sublayer(stack, block->cross->norm, adapters, x, y, rows);
        }

        input = sublayer_input(stack, block->mlp_norm, adapters, x, normed, rows);
        if (block->gate) failed |= project(block->gate, adapters, input, gate, rows);
        failed |= project(block->up, adapters, input, block->gate ? up : gate, rows);
        int64_t width = block->down->inputs, gated = block->gate || inner > width;
        for (int64_t row = 0; inner > width && row < rows; row++) {
            memcpy(up + row * width, gate + row * inner + width, width * sizeof(float));
            memmove(gate + row * width, gate + row * inner, width * sizeof(float));
        }
        activate(stack->activation, gate, gated ? up : NULL, rows * width);
        failed |= project(block->down, adapters, gate, y, rows);
        if (stack->all_reduce && !failed) failed = stack->all_reduce(y, rows * hidden);
        add_sublayer(stack, block->mlp_norm, adapters, x, y, rows);
    }
    if (stack->final_norm) normalize(stack->final_norm, adapters, 1, x, NULL, x, rows);
    free(normed);
    return failed;
}
