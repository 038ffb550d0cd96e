/* The kernels for AVX2. */
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 5     /* 10 sums, 2 weights, 1 input and a product fit the 16 registers */
#define TILE_VECTORS 2
#define WEIGHT_LIMIT 63 /* two products of 255 and 127 would saturate a 16-bit sum */
#include "vector.h"

INLINE void store_bytes(uint8_t *to, ints v) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(words, words));
}

INLINE float lane_sum(floats v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }

#include "runs.h"

#include "attention.h"
#include "full_attention.h"
#include "linear.h"
#include "low_rank.h"
#include "norm.h"
#include "projection.h"

#include "decoder.h"
#include "encoder.h"
