/* The kernels for AVX2. */
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 1 /* Weights are operands in memory, which takes fewer instructions than sharing them among rows. */
#define TILE_VECTORS 8
#define FLOAT_TILE_ROWS 5 /* 10 sums, 2 weights and 1 input fit the 16 registers */
#define FLOAT_TILE_VECTORS 2
#define DOT_ROWS 3 /* 12 sums, 3 inputs and 1 weight fit them too */
#define RUN_INPUTS 16
#define RUN_LIMIT INT16_MAX
#define SLICE_INPUTS 192 /* 12 KiB of a panel, which stay in the first cache while every row passes */
#include "vector.h"

/* sums += a row's `count` unsigned bytes, times a panel's codes for them.

Products come in 16 bits, and widening them to 32 costs a second multiplication. So a run's products are first added
up in 16 bits: those of inputs 0, 1, 4, 5... in one lane, and those of 2, 3, 6, 7... in the next. matrices.py
scales the codes so that no input can overflow a lane. */
INLINE void add_products(ints sums[][TILE_VECTORS], const int rows, const uint8_t *bytes, int64_t stride,
                         const int8_t *codes, int64_t count, Ahead ahead) {
    for (int64_t line = 0; line < ahead.lines; line++) __builtin_prefetch(ahead.from + line * LINE_BYTES);
    for (int64_t k = 0; k < count; k += RUN_INPUTS, codes += RUN_INPUTS * PANEL) {
        __m256i fours[RUN_INPUTS / 4];
        UNROLLED for (int n = 0; n < RUN_INPUTS / 4; n++) fours[n] = (__m256i)spread_four(bytes + k + 4 * n);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            __m256i narrow;
            UNROLLED for (int n = 0; n < RUN_INPUTS / 4; n++) {
                __m256i products = _mm256_maddubs_epi16(fours[n], (__m256i)((const ints *)codes)[n * TILE_VECTORS + v]);
                narrow = n ? _mm256_add_epi16(narrow, products) : products;
                IN_REGISTER(narrow);
            }
            sums[0][v] += (ints)_mm256_madd_epi16(narrow, _mm256_set1_epi16(1));
            IN_REGISTER(sums[0][v]);
        }
    }
}

INLINE void store_bytes(uint8_t *to, ints v) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(words, words));
}

INLINE float lane_sum(floats v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE __m256 eight_lanes(floats v) { return v; }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }

#include "kernels.h"
