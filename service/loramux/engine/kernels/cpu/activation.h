/* The activations of a feed-forward layer. Every float goes through the same vector code, wherever it lies. */

enum { SILU, GELU, GELU_TANH, RELU };

/* x * sigmoid(z) */
INLINE floats times_sigmoid(floats x, floats z) {
    return x * exponential(-larger(-z, spread(0))) / (1 + exponential(-larger(z, -z)));
}

/* x Φ(x), to about 1e-6: Abramowitz and Stegun, 7.1.28. */
INLINE floats gelu(floats x) {
    floats size = larger(x, -x), z = size * 0.70710678f;
    floats root = ((((4.30638e-5f * z + 2.765672e-4f) * z + 1.520143e-4f) * z + 9.2705272e-3f) * z + 4.22820123e-2f) * z;
    root = (root + 7.05230784e-2f) * z + 1; /* erfc(z) is 1 / root^16 */
    root *= root, root *= root, root *= root, root *= root;
    return larger(x, spread(0)) - 0.5f * size / root;
}

/* x = activation(x) * up, where `up` may be null. Both have room for `count` rounded up to LANES. */
static void activate(int64_t kind, float *x, const float *up, int64_t count) {
#pragma omp parallel for schedule(static) if (count > 8192)
    for (int64_t i = 0; i < count; i += LANES) {
        floats value = load(x + i);
        if (kind == SILU) value = times_sigmoid(value, value);
        else if (kind == GELU) value = gelu(value);
        else if (kind == RELU) value = larger(spread(0), value); /* NaN stays NaN. */
        else value = times_sigmoid(value, value * (1.5957691f + 0.071354816f * value * value));
        if (up) value *= load(up + i);
        store(x + i, value);
    }
}
