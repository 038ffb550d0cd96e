/* linear.h's products on AMX. The sums are the same whole numbers, so a row's answer does not depend on the path. */

#define STRIP_ROWS (2 * MATRIX_ROWS)

static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILE_SHAPES = {.palette = 1, .row_bytes = {[0 ... 7] = LINE_BYTES}, .rows = {[0 ... 7] = MATRIX_ROWS}};

/* Half a panel's sums of one tile of rows, or of two if `both`. Tiles 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 codes. */
INLINE void sum_strip(const int both, const uint8_t *bytes, int64_t depth, const int8_t *codes, int32_t *sums, Ahead ahead) {
    const int64_t stride = 4 * PANEL; /* bytes from one row to the next, of codes and of sums */
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t k = 0; k < depth; k += RUN_INPUTS, codes += RUN_INPUTS * PANEL) {
        _tile_loadd(4, bytes + k, depth);
        _tile_stream_loadd(6, codes, stride); /* Streaming leaves the first cache to the inputs. */
        _tile_dpbusd(0, 4, 6);
        _tile_stream_loadd(7, codes + LINE_BYTES, stride);
        _tile_dpbusd(1, 4, 7);
        if (both) {
            _tile_loadd(5, bytes + MATRIX_ROWS * depth + k, depth);
            _tile_dpbusd(2, 5, 6);
            _tile_dpbusd(3, 5, 7);
        }
        for (int64_t line = 0; line < ahead.lines; line++, ahead.from += LINE_BYTES) __builtin_prefetch(ahead.from, 0, 2);
    }
    _tile_stored(0, sums, stride);
    _tile_stored(1, sums + LANES, stride);
    if (both) {
        _tile_stored(2, sums + MATRIX_ROWS * PANEL, stride);
        _tile_stored(3, sums + MATRIX_ROWS * PANEL + LANES, stride);
    }
}

INLINE void finish_rows(const Weight *w, int64_t panel, const int rows, const Row *x, ints raw[][TILE_VECTORS], float *y) {
    ints sums[TILE_ROWS][TILE_VECTORS];
    EACH_SUM sums[r][v] = raw[r][v] - x[r].zero * *(const ints *)(w->code_sums + panel * PANEL + v * LANES);
    finish_tile(w, panel, rows, x, sums, y);
}

/* As multiply_panel. It reads up to MATRIX_ROWS rows of `bytes` past the last, and drops their sums. */
static void multiply_block(const Weight *w, int64_t panel, int64_t rows, const uint8_t *bytes, const Row *x, float *y) {
    if (rows <= TILE_ROWS) { /* So few are limited by memory, and vectors are faster. */
        multiply_panel(w, panel, rows, bytes, x, y);
        return;
    }
    int64_t depth = DEPTH(w->inputs), halves = 2 * ((rows + STRIP_ROWS - 1) / STRIP_ROWS);
    const int8_t *codes = w->codes + panel * depth * PANEL;
    /* Each run of inputs fetches its share of the next panel, which has PANEL lines for it. */
    Ahead ahead = {codes + depth * PANEL, (PANEL + halves - 1) / halves};
    ints sums[STRIP_ROWS][TILE_VECTORS] __attribute__((aligned(LINE_BYTES)));
    _tile_loadconfig(&TILE_SHAPES);
    for (int64_t first = 0; first < rows; first += STRIP_ROWS) {
        int64_t count = MIN(STRIP_ROWS, rows - first), r = 0;
        for (int64_t n = 0; n < count * TILE_VECTORS; n++)
            __builtin_prefetch(y + (first + n / TILE_VECTORS) * w->outputs + panel * PANEL + n % TILE_VECTORS * LANES, 1, 2);
        for (int column = 0; column < PANEL; column += PANEL / 2, ahead.from += ahead.lines * depth) {
            if (count > MATRIX_ROWS) sum_strip(1, bytes + first * depth, depth, codes + 4 * column, (int32_t *)sums + column, ahead);
            else sum_strip(0, bytes + first * depth, depth, codes + 4 * column, (int32_t *)sums + column, ahead);
        }
        for (; r + 4 <= count; r += 4) finish_rows(w, panel, 4, x + first + r, sums + r, y + (first + r) * w->outputs);
        for (; r < count; r++) finish_rows(w, panel, 1, x + first + r, sums + r, y + (first + r) * w->outputs);
    }
    _tile_release(); /* so that a switch of threads need not save them */
}
