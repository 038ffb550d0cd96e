/* A transformer block, as kernels/stack.py describes it. A part that a family lacks is null. */

typedef struct {
    const Norm *norm;
    const Projection *q, *k, *v, *out;
} CrossAttention;

typedef struct {
    const Norm *attention_norm, *q_norm, *k_norm, *mlp_norm;
    const Projection *q, *k, *v; /* without k and v, q gives all three side by side */
    const Projection *out, *gate, *up, *down; /* an `up` twice as wide as `down` takes gives the gate too, first */
    int64_t window;
    double scale;
    const CrossAttention *cross;
    const float *frequencies; /* [size / 2], of rotary positions */
    double rotary_factor;
} Block;

typedef struct {
    const Block *blocks;
    int64_t depth, heads, key_heads, size, activation;
    const Norm *final_norm;
    PositionBias bias;
    int (*all_reduce)(float *y, int64_t count); /* returns 1 if it fails */
} Stack;
