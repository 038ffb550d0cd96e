/* y = x W^T + bias, with 8-bit W and each row of x quantized to 8 bits on its own. */

#define BLOCK_ROWS (52 * TILE_ROWS) /* rows whose bytes stay in cache while the panels pass */
#define MAX_FLOAT_COLUMNS 16

const int64_t panel_columns = PANEL, weight_limit = WEIGHT_LIMIT;

/* `depth` is `inputs` rounded up to 4, and `panels` is `outputs` / PANEL rounded up. Padding is zero. */
typedef struct {
    int64_t inputs, outputs, float_count;
    const int8_t *codes;          /* [panels, depth / 4, PANEL, 4] */
    const float *scales;          /* [panels * PANEL] */
    const int32_t *code_sums;     /* [panels * PANEL] */
    const float *bias;            /* [panels * PANEL] */
    const float *keep;            /* [inputs]: 0 at the columns that stay in floating point, else 1 */
    const int64_t *float_columns; /* [float_count] */
    const float *float_weights;   /* [panels, float_count, PANEL] */
    const uint16_t *plans;        /* [panels, 2 + depth / 4], as in runs.h. Not read without it. */
} Weight;

/* A row of x is close to scale * (bytes - zero), but for the columns that stay in floating point. */
typedef struct {
    float scale; /* NaN if the row is not finite */
    int32_t zero;
    float kept[MAX_FLOAT_COLUMNS];
} Row;

static void quantize_row(const Weight *w, const float *x, uint8_t *bytes, Row *row) {
    int64_t size = w->inputs, whole = size / LANES * LANES;
    floats highs = {0}, lows = {0}, poisons = {0};
    for (int64_t i = 0; i < whole; i += LANES) {
        floats v = load(x + i) * load(w->keep + i);
        highs = larger(highs, v), lows = larger(lows, -v), poisons += v * 0.0f;
    }
    float high = lane_max(highs), low = lane_max(lows), poison = lane_sum(poisons);
    for (int64_t i = whole; i < size; i++) {
        float v = x[i] * w->keep[i];
        high = MAX(high, v), low = MAX(low, -v), poison += v * 0.0f;
    }
    /* 254 steps leave room for rounding the zero point, so no byte needs clamping. */
    float scale = MAX((high + low) / 254, 1e-30f), inverse = 1 / scale, zero = ceilf(low * inverse - 0.25f);
    for (int64_t i = 0; i < whole; i += LANES)
        store_bytes(bytes + i, __builtin_convertvector(load(x + i) * load(w->keep + i) * inverse + (zero + 0.5f), ints));
    for (int64_t i = whole; i < size; i++) bytes[i] = (uint8_t)(int32_t)(x[i] * w->keep[i] * inverse + (zero + 0.5f));
    for (int64_t i = size; i % 4; i++) bytes[i] = 0;
    row->scale = scale + poison, row->zero = (int32_t)zero;
    for (int64_t c = 0; c < w->float_count; c++) row->kept[c] = x[w->float_columns[c]];
}

/* One panel of `rows` rows. `rows` is a constant wherever this is inlined, so the loops over it unroll. */
INLINE void multiply_tile(const Weight *w, int64_t panel, const int rows, const uint8_t *bytes, const Row *x, float *y) {
    int64_t depth = (w->inputs + 3) / 4 * 4, first = panel * PANEL;
    const int8_t *codes = w->codes + first * depth;
    ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = -x[r].zero * *(const ints *)(w->code_sums + first + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(y + r * w->outputs + first, 1);
    add_products(sums, rows, bytes, depth, codes, w->plans + panel * (2 + depth / 4));

    floats out[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            out[r][v] = __builtin_convertvector(sums[r][v], floats) * x[r].scale * load(w->scales + first + v * LANES)
                        + load(w->bias + first + v * LANES);
    const float *float_weights = w->float_weights + first * w->float_count;
    for (int64_t c = 0; c < w->float_count; c++, float_weights += PANEL)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) out[r][v] += x[r].kept[c] * load(float_weights + v * LANES);

    int64_t width = MIN(PANEL, w->outputs - first);
    UNROLLED for (int r = 0; r < rows; r++) {
        float last_panel[PANEL], *to = y + r * w->outputs + first;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store((width == PANEL ? to : last_panel) + v * LANES, out[r][v]);
        if (width < PANEL) memcpy(to, last_panel, width * sizeof(float));
    }
}

/* x is [rows, inputs] and y is [rows, outputs]. Returns 1 when out of memory. */
int linear(const Weight *w, const float *x, float *y, int64_t rows) {
    int64_t depth = (w->inputs + 3) / 4 * 4, panels = (w->outputs + PANEL - 1) / PANEL;
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    Row *quantized = malloc(rows * (sizeof(Row) + depth) + 1);
    if (!quantized) return 1;
    uint8_t *bytes = (uint8_t *)(quantized + rows);

#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (int64_t r = 0; r < rows; r++) quantize_row(w, x + r * w->inputs, bytes + r * depth, quantized + r);

        /* Blocks are of one size and shares are small, because the gateway may take a core at any moment. */
#pragma omp for schedule(dynamic, 1 + blocks * panels / (12 * omp_get_num_threads())) nowait
        for (int64_t task = 0; task < blocks * panels; task++) {
            int64_t block = task / panels, start = block * tiles / blocks * TILE_ROWS;
            int64_t stop = MIN(rows, (block + 1) * tiles / blocks * TILE_ROWS);
            for (int64_t r = start; r < stop; r += TILE_ROWS) {
#define TILE(count) multiply_tile(w, task % panels, count, bytes + r * depth, quantized + r, y + r * w->outputs)
                switch (MIN(TILE_ROWS, stop - r)) {
                case 1: TILE(1); break;
                case 2: TILE(2); break;
                case 3: TILE(3); break;
                case 4: TILE(4); break;
                case TILE_ROWS: TILE(TILE_ROWS); break;
                default: TILE(5);
                }
            }
        }
    }
    free(quantized);
    return 0;
}
