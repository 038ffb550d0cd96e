/* y = x W^T + bias, with 8-bit W and each row of x quantized to 8 bits on its own. */

#define PANEL (TILE_VECTORS * LANES) /* output columns that one tile computes */
#define BLOCK_ROWS (16 * TILE_ROWS)  /* rows whose bytes stay in cache while the panels pass */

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
} Weight;

typedef struct {
    float scale;
    int32_t zero;
} RowScale;

/* x is close to scale * (bytes - zero). A row that is not finite gets a NaN scale. */
static RowScale quantize_row(const Weight *w, const float *x, uint8_t *bytes) {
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
    return (RowScale){scale + poison, (int32_t)zero};
}

/* One panel of `rows` rows. `rows` is a constant wherever this is inlined, so the sums stay in registers. */
INLINE void multiply_tile(const Weight *w, int64_t panel, const int rows, const float *x, const uint8_t *bytes,
                          const RowScale *row_scales, float *y) {
    int64_t depth = (w->inputs + 3) / 4 * 4, first = panel * PANEL;
    const int8_t *codes = w->codes + first * depth;
    ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = -row_scales[r].zero * *(const ints *)(w->code_sums + first + v * LANES);

    for (int64_t k = 0; k < depth; k += 4, codes += 4 * PANEL) {
        ints weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = ((const ints *)codes)[v];
        UNROLLED for (int r = 0; r < rows; r++) {
            int32_t four;
            memcpy(&four, bytes + r * depth + k, 4);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = dot4(sums[r][v], four + (ints){0}, weights[v]);
        }
    }

    floats out[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            out[r][v] = __builtin_convertvector(sums[r][v], floats) * row_scales[r].scale * load(w->scales + first + v * LANES)
                        + load(w->bias + first + v * LANES);
    const float *float_weights = w->float_weights + first * w->float_count;
    for (int64_t c = 0; c < w->float_count; c++, float_weights += PANEL)
        UNROLLED for (int r = 0; r < rows; r++) {
            float input = x[r * w->inputs + w->float_columns[c]];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) out[r][v] += input * load(float_weights + v * LANES);
        }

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
    RowScale *row_scales = malloc(rows * (sizeof(RowScale) + depth) + 1);
    if (!row_scales) return 1;
    uint8_t *bytes = (uint8_t *)(row_scales + rows);

#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (int64_t r = 0; r < rows; r++) row_scales[r] = quantize_row(w, x + r * w->inputs, bytes + r * depth);

        /* Blocks are of one size and shares are small, because the gateway may take a core at any moment. */
#pragma omp for schedule(dynamic, 1 + blocks * panels / (12 * omp_get_num_threads())) nowait
        for (int64_t task = 0; task < blocks * panels; task++) {
            int64_t block = task / panels, start = block * tiles / blocks * TILE_ROWS;
            int64_t stop = MIN(rows, (block + 1) * tiles / blocks * TILE_ROWS);
            for (int64_t r = start; r < stop; r += TILE_ROWS) {
#define TILE(count) \
    multiply_tile(w, task % panels, count, x + r * w->inputs, bytes + r * depth, row_scales + r, y + r * w->outputs)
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
    free(row_scales);
    return 0;
}
