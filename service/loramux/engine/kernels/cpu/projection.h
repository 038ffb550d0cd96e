/* A linear layer of the backbone: the base's product, and each row's own adapter. */

typedef struct {
    int64_t index; /* in the adapter table */
    int64_t inputs, outputs;
    const Weight *int8; /* if null, the layer has these instead: */
    const float *weight, *bias;
} Projection;

/* Returns 1 when out of memory. */
static int project(const Projection *p, const Adapter *adapters, const float *x, float *y, int64_t rows) {
    float *scaled = NULL;
    if (adapters && scale_inputs(adapters, p->index, x, &scaled, rows, p->inputs)) return 1;
    int failed = 0;
    if (p->int8) failed = linear(p->int8, scaled ? scaled : x, y, rows);
    else float_linear(p->weight, p->bias, scaled ? scaled : x, y, rows, p->inputs, p->outputs, p->outputs);
    free(scaled);
    if (adapters) add_terms(adapters, p->index, x, y, rows, p->inputs, p->outputs);
    return failed;
}
