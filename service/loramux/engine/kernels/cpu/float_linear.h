/* y = x W^T + bias, with W in float32 as [outputs, inputs].

An output is summed in the same order whatever the number of rows, which a BLAS does not promise. */

#define DOT_OUTPUTS 4
#define DOT_BLOCK_BYTES (256 << 10) /* of x, which stay in the second cache while the weights pass */
#define DOT_TASK_OUTPUTS 64

/* `rows` is a constant wherever a tile is inlined, so the loops over it unroll. */
INLINE void dot_tile(const int rows, const float *const *w, const float *bias, const float *x, float *y, int64_t inputs,
                     int64_t count, int64_t stride) {
    floats sums[DOT_ROWS][DOT_OUTPUTS] = {0};
    int64_t whole = inputs / LANES * LANES;
    for (int64_t k = 0; k < whole; k += LANES) {
        floats row[DOT_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) {
            row[r] = load(x + r * inputs + k);
            IN_REGISTER(row[r]);
        }
        UNROLLED for (int n = 0; n < DOT_OUTPUTS; n++) {
            floats weights = load(w[n] + k);
            IN_REGISTER(weights);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][n] += row[r] * weights;
        }
    }
    float totals[DOT_ROWS][DOT_OUTPUTS];
    UNROLLED for (int r = 0; r < rows; r++) store_four_sums(totals[r], sums[r]);
    for (int r = 0; r < rows; r++)
        for (int64_t n = 0; n < count; n++) {
            for (int64_t k = whole; k < inputs; k++) totals[r][n] = fmaf(x[r * inputs + k], w[n][k], totals[r][n]);
            y[r * stride + n] = totals[r][n] + (bias ? bias[n] : 0);
        }
}

/* x is [rows, inputs]. The rows of y are `stride` apart. `bias` may be null. */
void float_linear(const float *weight, const float *bias, const float *x, float *y, int64_t rows, int64_t inputs,
                  int64_t outputs, int64_t stride) {
    int64_t block_rows = MAX(DOT_BLOCK_BYTES / (inputs * 4) / DOT_ROWS, 4) * DOT_ROWS;
    int64_t blocks = (rows + block_rows - 1) / block_rows, strips = (outputs + DOT_TASK_OUTPUTS - 1) / DOT_TASK_OUTPUTS;
#pragma omp parallel for schedule(guided) if (blocks * strips > 1)
    for (int64_t task = 0; task < blocks * strips; task++) {
        int64_t start = task / strips * block_rows, stop = MIN(rows, start + block_rows), strip = task % strips * DOT_TASK_OUTPUTS;
        for (int64_t first = strip; first < MIN(outputs, strip + DOT_TASK_OUTPUTS); first += DOT_OUTPUTS) {
            int64_t count = MIN(DOT_OUTPUTS, outputs - first);
            const float *w[DOT_OUTPUTS]; /* A short tile repeats its last output. */
            for (int n = 0; n < DOT_OUTPUTS; n++) w[n] = weight + (first + MIN(n, count - 1)) * inputs;
#define DOT_TILE(height) dot_tile(height, w, bias ? bias + first : NULL, x + r * inputs, y + r * stride + first, inputs, count, stride)
            int64_t r = start;
            for (; r + DOT_ROWS <= stop; r += DOT_ROWS) DOT_TILE(DOT_ROWS);
            for (; r + 2 <= stop; r += 2) DOT_TILE(2);
            if (r < stop) DOT_TILE(1);
        }
    }
}
