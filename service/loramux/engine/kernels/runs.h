/* AVX2's integer products, with fewer multiplications.

A step is four inputs times a panel's weights for them. Its products come in 16 bits, and widening them to 32 costs
a second multiplication. So steps are first added up in 16 bits, in runs of four or two. Runs are chosen from the
weights so that no input can overflow them, and the result is the same to the bit.

A panel's plan is [2 + steps]: how many steps are in runs of four, how many in runs of two, then the steps in that
order, and last those that stand alone. The panel's codes are stored in that order too. */

#define LOOK_AHEAD 192 /* steps searched to complete a run */
#define PREFETCH_BYTES 3072

/* For each 16-bit lane: the sum of its positive weights, and of its negative weights' sizes. */
typedef struct {
    __m256i up[TILE_VECTORS], down[TILE_VECTORS];
} Reach;

/* Adds a step to `reach`, unless 255 times a sum would then leave 16 bits. Says whether it did. */
INLINE int extend(Reach *reach, const int8_t *step) {
    __m256i zero = _mm256_setzero_si256(), over = zero;
    Reach longer;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        __m256i weights = (__m256i)((const ints *)step)[v], ones = _mm256_set1_epi8(1);
        longer.up[v] = _mm256_add_epi16(reach->up[v], _mm256_maddubs_epi16(ones, _mm256_max_epi8(weights, zero)));
        longer.down[v] = _mm256_sub_epi16(reach->down[v], _mm256_maddubs_epi16(ones, _mm256_min_epi8(weights, zero)));
        over |= _mm256_cmpgt_epi16(_mm256_max_epi16(longer.up[v], longer.down[v]), _mm256_set1_epi16(INT16_MAX / 255));
    }
    if (!_mm256_testz_si256(over, over)) return 0;
    *reach = longer;
    return 1;
}

/* Moves runs of `length` to the front of order[0:count], by first fit. Returns how many steps they hold. */
static int64_t gather_runs(const int8_t *codes, uint16_t *order, int64_t count, int length) {
    int64_t placed = 0;
    for (int64_t first = 0; first < count; first++) {
        Reach reach = {0};
        int64_t members[4], found = 0;
        for (int64_t at = first; found < length && at < MIN(count, first + LOOK_AHEAD); at++)
            if (extend(&reach, codes + order[at] * 4 * PANEL)) members[found++] = at;
        if (found < length) continue;
        for (int n = 0; n < length; n++, placed++) { /* The others keep their order, which suits the caches. */
            uint16_t step = order[members[n]];
            memmove(order + placed + 1, order + placed, (members[n] - placed) * sizeof *order);
            order[placed] = step;
        }
        first += length - 1;
    }
    return placed;
}

/* `codes` is [panels, steps, PANEL, 4], with the steps still in the inputs' order. `plans` is [panels, 2 + steps]. */
void plan_runs(const int8_t *codes, uint16_t *plans, int64_t panels, int64_t steps) {
#pragma omp parallel for schedule(static)
    for (int64_t panel = 0; panel < panels; panel++) {
        const int8_t *own = codes + panel * steps * 4 * PANEL;
        uint16_t *plan = plans + panel * (2 + steps), *order = plan + 2;
        for (int64_t step = 0; step < steps; step++) order[step] = step;
        plan[0] = gather_runs(own, order, steps, 4);
        plan[1] = gather_runs(own, order + plan[0], steps - plan[0], 2);
    }
}

/* Keeps the compiler from reordering the sums, which would need more registers than there are. */
#define SETTLE(vector) __asm__("" : "+x"(vector))

/* Where a tile has got to in its panel. */
typedef struct {
    const uint16_t *order;
    const int8_t *codes;
    const uint8_t *bytes[TILE_ROWS];
} Cursor;

/* Adds `steps` steps, in runs of `length`. The 16-bit sums take the registers, and `volatile` keeps the wide ones in
   one place in memory. */
INLINE void add_runs_of(const int length, int64_t steps, Cursor *at, volatile ints sums[][TILE_VECTORS], const int rows) {
    for (const uint16_t *end = at->order + steps; at->order < end; at->order += length) {
        __m256i narrow[TILE_ROWS][TILE_VECTORS], weights[TILE_VECTORS];
        UNROLLED for (int n = 0; n < length; n++, at->codes += 4 * PANEL) {
            int64_t step = at->order[n];
            __builtin_prefetch(at->codes + PREFETCH_BYTES);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                weights[v] = (__m256i)((const ints *)at->codes)[v];
                SETTLE(weights[v]);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                __m256i four = (__m256i)spread_four(at->bytes[r] + step * 4);
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    __m256i products = _mm256_maddubs_epi16(four, weights[v]);
                    narrow[r][v] = n ? _mm256_add_epi16(narrow[r][v], products) : products;
                    SETTLE(narrow[r][v]);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[r][v] += (ints)_mm256_madd_epi16(narrow[r][v], _mm256_set1_epi16(1));
    }
}

/* sums += `rows` rows of unsigned bytes, times a panel's codes. */
INLINE void add_products(ints sums[][TILE_VECTORS], const int rows, const uint8_t *bytes, int64_t depth,
                         const int8_t *codes, const uint16_t *plan) {
    Cursor at = {plan + 2, codes};
    UNROLLED for (int r = 0; r < rows; r++) {
        at.bytes[r] = bytes + r * depth;
        __asm__("" : "+r"(at.bytes[r])); /* a register each, instead of an addition at every use */
    }
    add_runs_of(4, plan[0], &at, sums, rows);
    add_runs_of(2, plan[1], &at, sums, rows);
    add_runs_of(1, depth / 4 - plan[0] - plan[1], &at, sums, rows);
}
