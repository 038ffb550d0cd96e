/* A linear layer of the trunk: the base's product, plus each row's own low-rank term. */

typedef struct {
    const Weight *weight;
    int64_t index; /* among the trunk's linear layers */
} Projection;

/* `low_rank` is null if no row has one. Returns 1 when out of memory. */
static int project(const Projection *p, const LowRank *low_rank, const float *x, float *y, int64_t rows) {
    if (linear(p->weight, x, y, rows)) return 1;
    if (low_rank && low_rank->ranks[p->index])
        add_low_rank(low_rank, p->index, x, y, rows, p->weight->inputs, p->weight->outputs);
    return 0;
}
