/* y = x W^T + bias, with 8-bit W and each row of x quantized to 8 bits on its own. */

#define BLOCK_ROWS 312 /* whose bytes stay in cache while the panels pass; a multiple of TILE_ROWS */
#define MAX_FLOAT_COLUMNS 16
#define DEPTH(inputs) (((inputs) + RUN_INPUTS - 1) / RUN_INPUTS * RUN_INPUTS)

const int64_t panel_columns = PANEL, run_inputs = RUN_INPUTS, run_limit = RUN_LIMIT;

/* `panels` is `outputs` / PANEL rounded up. Padding is zero. */
typedef struct {
    int64_t inputs, outputs, float_count;
    int64_t largest_byte;         /* that an input is rounded to */
    const int8_t *codes;          /* [panels, DEPTH(inputs) / 4, PANEL, 4] */
    const float *scales;          /* [panels * PANEL] */
    const int32_t *code_sums;     /* [panels * PANEL] */
    const float *bias;            /* [panels * PANEL] */
    const float *keep;            /* [inputs]: 0 at the columns that stay in floating point, else 1 */
    const int64_t *float_columns; /* [float_count] */
    const float *float_weights;   /* [panels, float_count, PANEL] */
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
    /* A spare step leaves room for rounding the zero point, so no byte needs clamping. */
    float scale = MAX((high + low) / (w->largest_byte - 1), 1e-30f), inverse = 1 / scale, zero = ceilf(low * inverse - 0.25f);
    for (int64_t i = 0; i < whole; i += LANES)
        store_bytes(bytes + i, __builtin_convertvector(load(x + i) * load(w->keep + i) * inverse + (zero + 0.5f), ints));
    for (int64_t i = whole; i < size; i++) bytes[i] = (uint8_t)(int32_t)(x[i] * w->keep[i] * inverse + (zero + 0.5f));
    for (int64_t i = size; i % RUN_INPUTS; i++) bytes[i] = 0;
    row->scale = scale + poison, row->zero = (int32_t)zero;
    for (int64_t c = 0; c < w->float_count; c++) row->kept[c] = x[w->float_columns[c]];
}

#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

/* Turns one panel's sums of `rows` rows into outputs. `rows` is a constant wherever a tile is inlined, so the loops over
   it unroll. */
INLINE void finish_tile(const Weight *w, int64_t panel, const int rows, const Row *x, ints sums[][TILE_VECTORS], float *y) {
    int64_t first = panel * PANEL;
    floats out[TILE_ROWS][TILE_VECTORS];
    EACH_SUM out[r][v] = __builtin_convertvector(sums[r][v], floats) * x[r].scale * load(w->scales + first + v * LANES)
                         + load(w->bias + first + v * LANES);
    const float *float_weights = w->float_weights + first * w->float_count;
    for (int64_t c = 0; c < w->float_count; c++, float_weights += PANEL)
        EACH_SUM out[r][v] += x[r].kept[c] * load(float_weights + v * LANES);

    int64_t width = MIN(PANEL, w->outputs - first);
    UNROLLED for (int r = 0; r < rows; r++) {
        float last_panel[PANEL], *row = y + r * w->outputs + first;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store((width == PANEL ? row : last_panel) + v * LANES, out[r][v]);
        if (width < PANEL) memcpy(row, last_panel, width * sizeof(float));
    }
}

/* One panel of `rows` rows, over the inputs from `from` to `to`. `carried` holds the sums from one slice to the next. */
INLINE void multiply_tile(const Weight *w, int64_t panel, int64_t from, int64_t to, const int rows, const uint8_t *bytes,
                          const Row *x, ints carried[][TILE_VECTORS], float *y, Ahead ahead) {
    int64_t depth = DEPTH(w->inputs), first = panel * PANEL;
    ints sums[TILE_ROWS][TILE_VECTORS];
    if (from) {
        EACH_SUM sums[r][v] = carried[r][v];
    } else {
        EACH_SUM sums[r][v] = -x[r].zero * *(const ints *)(w->code_sums + first + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(y + r * w->outputs + first, 1);
    }
    add_products(sums, rows, bytes + from, depth, w->codes + first * depth + from * PANEL, to - from, ahead);
    if (to < depth) {
        EACH_SUM carried[r][v] = sums[r][v];
    } else {
        finish_tile(w, panel, rows, x, sums, y);
    }
}

/* One panel of at most BLOCK_ROWS rows. */
static void multiply_panel(const Weight *w, int64_t panel, int64_t rows, const uint8_t *bytes, const Row *x, float *y) {
    /* Each tile fetches its share of a later slice, so that memory is read while the rows compute. Few rows take short
       slices, because many fetches at once would stall them. */
    int64_t depth = DEPTH(w->inputs), slice = SLICE_INPUTS ? MIN(SLICE_INPUTS, rows * RUN_INPUTS) : depth;
    int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, lines = (slice * PANEL / LINE_BYTES + tiles - 1) / tiles;
    ints carried[BLOCK_ROWS][TILE_VECTORS] __attribute__((aligned(LINE_BYTES)));
    for (int64_t from = 0; from < depth; from += slice) {
        int64_t to = MIN(depth, from + slice);
        Ahead ahead = {w->codes + (panel * depth + from + MAX(slice, 4 * RUN_INPUTS)) * PANEL, lines};
        for (int64_t r = 0; r < rows; r += TILE_ROWS, ahead.from += lines * LINE_BYTES) {
#define TILE(count) multiply_tile(w, panel, from, to, MIN(count, TILE_ROWS), bytes + r * depth, x + r, carried + r, y + r * w->outputs, ahead)
            switch (TILE_ROWS > 1 ? MIN(TILE_ROWS, rows - r) : 1) {
            case 1: TILE(1); break;
            case 2: TILE(2); break;
            case 3: TILE(3); break;
            case 4: TILE(4); break;
            case 5: TILE(5); break;
            default: TILE(TILE_ROWS);
            }
        }
    }
}

#ifdef MATRIX_ROWS
#include "matrix_unit.h"
#else
#define MATRIX_ROWS 0
#define multiply_block multiply_panel
#endif

/* x is [rows, inputs] and y is [rows, outputs]. Returns 1 when out of memory. */
int linear(const Weight *w, const float *x, float *y, int64_t rows) {
    int64_t depth = DEPTH(w->inputs), panels = (w->outputs + PANEL - 1) / PANEL;
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    Row *quantized = malloc(rows * sizeof(Row) + LINE_BYTES + (rows + MATRIX_ROWS) * depth);
    if (!quantized) return 1;
    uint8_t *bytes = (uint8_t *)(((uintptr_t)(quantized + rows) + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES);

#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (int64_t r = 0; r < rows; r++) quantize_row(w, x + r * w->inputs, bytes + r * depth, quantized + r);

        /* Blocks are of one size and shares are small, because the gateway may take a core at any moment. */
#pragma omp for schedule(dynamic, 1 + blocks * panels / (12 * omp_get_num_threads())) nowait
        for (int64_t task = 0; task < blocks * panels; task++) {
            int64_t block = task / panels, start = block * tiles / blocks * TILE_ROWS;
            int64_t stop = MIN(rows, (block + 1) * tiles / blocks * TILE_ROWS);
            multiply_block(w, task % panels, stop - start, bytes + start * depth, quantized + start, y + start * w->outputs);
        }
    }
    free(quantized);
    return 0;
}
