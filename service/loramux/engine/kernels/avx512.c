/* The kernels for AVX-512 with VNNI. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 6    /* 24 sums, 4 weights and 1 input fit the 32 registers */
#define TILE_VECTORS 4
#define WEIGHT_LIMIT 127
#include "vector.h"

/* Adds to each lane the dot product of its four unsigned bytes of x and four signed bytes of w. */
INLINE ints dot4(ints sum, ints x, ints w) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

INLINE void store_bytes(uint8_t *to, ints v) { _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE float lane_sum(floats v) { return _mm512_reduce_add_ps(v); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }

#include "attention.h"
#include "linear.h"
#include "low_rank.h"
#include "norm.h"

#include "decoder.h"
