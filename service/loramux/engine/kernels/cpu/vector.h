/* Vector types and helpers, for the LANES that the including file sets. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
/* Keeps the compiler from reordering sums or loading a vector again, which would take more registers or more loads. */
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LINE_BYTES 64
#define PANEL (TILE_VECTORS * LANES) /* output columns that one tile of a product computes */

typedef float floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

/* Cache lines that a later tile needs, to be fetched while this one computes. */
typedef struct {
    const int8_t *from;
    int64_t lines;
} Ahead;

INLINE float lane_sum(floats v);
INLINE __m256 eight_lanes(floats v); /* with the same sum */
INLINE floats larger(floats a, floats b);

INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats v) { *(floats *)to = v; }
INLINE floats spread(float value) { return value - (floats){0}; }

INLINE ints spread_four(const uint8_t *bytes) {
    int32_t four;
    memcpy(&four, bytes, 4);
    return four + (ints){0};
}

INLINE float lane_max(floats v) {
    float best = v[0];
    for (int lane = 1; lane < LANES; lane++) best = MAX(best, v[lane]);
    return best;
}

/* to[n] = the sum of v[n]'s lanes, in the same order for each n. */
INLINE void store_four_sums(float *to, const floats v[4]) {
    __m256 a = eight_lanes(v[0]), b = eight_lanes(v[1]), c = eight_lanes(v[2]), d = eight_lanes(v[3]);
    __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b), cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE void add(float *restrict x, const float *restrict y, int64_t count) {
    for (int64_t i = 0; i < count; i++) x[i] += y[i];
}

INLINE float sum(const float *x, int64_t size) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) sums += load(x + i);
    float total = lane_sum(sums);
    for (; i < size; i++) total += x[i];
    return total;
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    floats even = {0}, odd = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES) {
        even += load(a + i) * load(b + i);
        odd += load(a + i + LANES) * load(b + i + LANES);
    }
    float total = lane_sum(even + odd);
    for (; i < size; i++) total = fmaf(a[i], b[i], total);
    return total;
}

INLINE void add_weighted_vectors(const int vectors, float *y, const float *weights, int64_t count, const float *rows,
                                 const int64_t *index, int64_t stride) {
    floats sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = load(y + v * LANES);
    for (int64_t n = 0; n < count; n++) {
        const float *row = rows + (index ? index[n] : n) * stride;
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += weights[n] * load(row + v * LANES);
    }
    UNROLLED for (int v = 0; v < vectors; v++) store(y + v * LANES, sums[v]);
}

/* y[0:size] += the sum over n of weights[n] * (rows + index[n] * stride)[0:size]. A null index counts up. */
INLINE void add_weighted_rows(float *y, int64_t size, const float *weights, int64_t count, const float *rows,
                              const int64_t *index, int64_t stride) {
    int64_t i = 0;
    for (; i + 8 * LANES <= size; i += 8 * LANES) add_weighted_vectors(8, y + i, weights, count, rows + i, index, stride);
    for (; i + 4 * LANES <= size; i += 4 * LANES) add_weighted_vectors(4, y + i, weights, count, rows + i, index, stride);
    for (int64_t n = 0; i < size && n < count; n++) {
        const float *row = rows + (index ? index[n] : n) * stride;
        for (int64_t j = i; j < size; j++) y[j] = fmaf(weights[n], row[j], y[j]);
    }
}

/* e^x for x <= 0, to about 2e-7 relative: x = n ln 2 + r, then a Taylor series in r. NaN stays NaN. */
INLINE floats exponential(floats x) {
    x = larger(spread(-87.0f), x);
    ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, ints);
    floats whole = __builtin_convertvector(n, floats);
    floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    floats series = spread(1.0f / 720);
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    return (series * r + 1.0f) * (floats)((n + 127) << 23);
}
