/* y += (x A^T) B, where each row has its own adapter's A [rank, inputs] and B [rank, outputs]. */

#define RANK_BLOCK 16

typedef struct {
    int64_t units, layers;
    const int64_t *owners;       /* [units]: the adapter of each of as many equal runs of rows, or -1 */
    const float *const *weights; /* [adapters]: each adapter's buffer */
    const int64_t *layouts;      /* [adapters, layers, 2]: where A starts in the buffer, and its rank. B follows A. */
    const int64_t *ranks;        /* [layers]: the largest among the adapters */
} LowRank;

void add_low_rank(const LowRank *batch, int64_t layer, const float *x, float *y, int64_t rows, int64_t inputs,
                  int64_t outputs) {
#pragma omp parallel for schedule(guided) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        int64_t owner = batch->owners[row / (rows / batch->units)];
        if (owner < 0) continue;
        const int64_t *layout = batch->layouts + (owner * batch->layers + layer) * 2;
        int64_t rank = layout[1];
        const float *down = batch->weights[owner] + layout[0], *up = down + rank * inputs;
        for (int64_t first = 0; first < rank; first += RANK_BLOCK) {
            float hidden[RANK_BLOCK];
            int64_t count = MIN(RANK_BLOCK, rank - first);
            for (int64_t r = 0; r < count; r++) hidden[r] = dot(x + row * inputs, down + (first + r) * inputs, inputs);
            add_weighted_rows(y + row * outputs, outputs, hidden, count, up + first * outputs, NULL, outputs);
        }
    }
}
