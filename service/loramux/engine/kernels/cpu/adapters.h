/* What each row's own adapter does to a layer. lora/table.py describes an adapter's buffer. */

#define RANK_BLOCK 16
#define TERM_ALIGNMENT 64

/* A row of the adapter table. All but `rank` and `outputs` are offsets, which are 0 for a term that is absent. */
typedef struct {
    int32_t rank, down, up, in_scale, out_scale, shift, outputs, weight;
} Entry;

/* The address of a row's adapter, which starts with its table. Null is the bare base. */
typedef const Entry *Adapter;

/* `adapters` has one for each row, or is null if no row has one. */
INLINE const Entry *entry_of(const Adapter *adapters, int64_t row, int64_t layer) {
    static const Entry nothing;
    return adapters && adapters[row] ? adapters[row] + layer : &nothing;
}

INLINE const float *term(Adapter adapter, int64_t offset) {
    return (const float *)((const char *)adapter + offset * TERM_ALIGNMENT);
}

INLINE void add_terms_to_row(Adapter adapter, const Entry *entry, const float *x, float *restrict y, int64_t inputs, int64_t outputs) {
    for (int64_t first = 0; first < entry->rank; first += RANK_BLOCK) {
        float hidden[RANK_BLOCK];
        int64_t count = MIN(RANK_BLOCK, entry->rank - first);
        for (int64_t r = 0; r < count; r++) hidden[r] = dot(x, term(adapter, entry->down) + (first + r) * inputs, inputs);
        add_weighted_rows(y, outputs, hidden, count, term(adapter, entry->up) + first * outputs, NULL, outputs);
    }
    const float *scale = term(adapter, entry->out_scale), *shift = term(adapter, entry->shift);
    if (entry->out_scale) for (int64_t i = 0; i < outputs; i++) y[i] *= scale[i];
    if (entry->shift) for (int64_t i = 0; i < outputs; i++) y[i] += shift[i];
}

/* y = out_scale * (y + x down^T up) + shift, or y = x weight^T + shift. x is [rows, inputs], and y is [rows, outputs]. */
void add_terms(const Adapter *adapters, int64_t layer, const float *x, float *y, int64_t rows, int64_t inputs, int64_t outputs) {
    int64_t changed = 0;
    for (int64_t row = 0, end; row < rows; row = end) {
        for (end = row + 1; end < rows && adapters[end] == adapters[row];) end++;
        const Entry *entry = entry_of(adapters, row, layer);
        if (entry->weight)
            float_linear(term(adapters[row], entry->weight), entry->shift ? term(adapters[row], entry->shift) : NULL,
                         x + row * inputs, y + row * outputs, end - row, inputs, entry->outputs, outputs);
        else if (entry->rank || entry->out_scale || entry->shift)
            changed += end - row;
    }
    if (!changed) return;
#pragma omp parallel for schedule(guided) if (changed > 1)
    for (int64_t row = 0; row < rows; row++) {
        const Entry *entry = entry_of(adapters, row, layer);
        if (adapters[row] && !entry->weight) add_terms_to_row(adapters[row], entry, x + row * inputs, y + row * outputs, inputs, outputs);
    }
}

/* Sets `scaled` to a new copy of x in which rows are times their in_scale, if any row has one. Returns 1 when out of memory. */
static int scale_inputs(const Adapter *adapters, int64_t layer, const float *x, float **scaled, int64_t rows, int64_t inputs) {
    for (int64_t row = 0; row < rows; row++) {
        const Entry *entry = entry_of(adapters, row, layer);
        if (!entry->in_scale) continue;
        if (!*scaled) {
            if (!(*scaled = malloc(rows * inputs * sizeof(float)))) return 1;
            memcpy(*scaled, x, rows * inputs * sizeof(float));
        }
        for (int64_t i = 0; i < inputs; i++) (*scaled)[row * inputs + i] *= term(adapters[row], entry->in_scale)[i];
    }
    return 0;
}
