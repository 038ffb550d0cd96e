/* RMS and layer normalization, with each row's own adapter's weight and bias where it has them. */

typedef struct {
    int64_t index; /* in the adapter table */
    int64_t size, centered;
    double epsilon;
    const float *weight, *bias; /* [size]; `bias` may be null */
} Norm;

/* y = norm(x + added), for all of [rows, size]. `added` may be null, and y may be x. `repeat` rows share an adapter. */
void normalize(const Norm *norm, const Adapter *adapters, int64_t repeat, const float *x, const float *added, float *y, int64_t rows) {
    int64_t size = norm->size;
#pragma omp parallel for schedule(static) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * size;
        float *to = y + row * size;
        if (added) {
            for (int64_t i = 0; i < size; i++) to[i] = from[i] + added[row * size + i];
            from = to;
        }
        if (norm->centered) {
            float mean = sum(from, size) / size;
            for (int64_t i = 0; i < size; i++) to[i] = from[i] - mean;
            from = to;
        }
        float scale = 1 / sqrtf(dot(from, from, size) / size + (float)norm->epsilon);
        const Entry *entry = entry_of(adapters, row / repeat, norm->index);
        const float *weight = entry->weight ? term(adapters[row / repeat], entry->weight) : norm->weight;
        const float *shift = entry->shift ? term(adapters[row / repeat], entry->shift) : NULL;
        for (int64_t i = 0; i < size; i++) to[i] = weight[i] * (from[i] * scale);
        if (norm->bias && !entry->weight) add(to, norm->bias, size);
        if (shift) add(to, shift, size);
    }
}
