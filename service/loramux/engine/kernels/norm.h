/* y = weight * x / sqrt(mean(x^2) + epsilon), for x and y of [rows, size]. */
void rms_norm(const float *x, const float *weight, float *y, int64_t rows, int64_t size, float epsilon) {
#pragma omp parallel for schedule(static) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * size;
        float scale = 1 / sqrtf(dot(from, from, size) / size + epsilon);
        for (int64_t i = 0; i < size; i++) y[row * size + i] = weight[i] * (from[i] * scale);
    }
}
