/* The kernels for AVX-512 with VNNI. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 6    /* 24 sums, 4 weights and 1 input fit the 32 registers */
#define TILE_VECTORS 4
#define FLOAT_TILE_ROWS TILE_ROWS
#define FLOAT_TILE_VECTORS TILE_VECTORS
#define DOT_ROWS 6 /* 24 sums, 6 inputs and 1 weight */
#ifndef RUN_INPUTS
#define RUN_INPUTS 4
#endif
#define RUN_LIMIT INT32_MAX
#define SLICE_INPUTS 0 /* A tile takes all its inputs at once. */
#include "vector.h"

INLINE void add_paced_products(const int fetches, int64_t pace, ints sums[][TILE_VECTORS], const int rows, const uint8_t *bytes,
                               int64_t stride, const int8_t *codes, int64_t count, const int8_t *later) {
    for (int64_t k = 0; k < count; k += 4, codes += 4 * PANEL, later += pace) {
        UNROLLED for (int line = 0; line < fetches; line++) __builtin_prefetch(later + line * LINE_BYTES);
        __m512i weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = (__m512i)((const ints *)codes)[v];
        UNROLLED for (int r = 0; r < rows; r++) {
            __m512i four = (__m512i)spread_four(bytes + r * stride + k);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[r][v] = (ints)_mm512_dpbusd_epi32((__m512i)sums[r][v], four, weights[v]);
        }
    }
}

/* sums += `rows` rows of `count` unsigned bytes, `stride` apart, times a panel's codes for them. */
INLINE void add_products(ints sums[][TILE_VECTORS], const int rows, const uint8_t *bytes, int64_t stride,
                         const int8_t *codes, int64_t count, Ahead ahead) {
    /* A tile is long, so its fetches are spread over it: `pace` bytes for every four inputs. A lone tile would need
       four lines. It is limited by memory, and the processor's own fetching does as well. */
    int64_t pace = (4 * ahead.lines * LINE_BYTES + count - 1) / count;
    if (pace <= LINE_BYTES) add_paced_products(1, pace, sums, rows, bytes, stride, codes, count, ahead.from);
    else add_paced_products(2, pace <= 2 * LINE_BYTES ? pace : 0, sums, rows, bytes, stride, codes, count, ahead.from);
}

INLINE void store_bytes(uint8_t *to, ints v) { _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE float lane_sum(floats v) { return _mm512_reduce_add_ps(v); }
INLINE __m256 eight_lanes(floats v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }

#include "kernels.h"
