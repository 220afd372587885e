/* RMSNorm (Zhang and Sennrich, arXiv 1910.07467): y = x / sqrt(mean(x^2) + eps) * weight, for each token.
 *
 * A token's passes run while its values are in the CPU cache, and make no temporary tensors.
 */
#include "simd.h"

void rms_norm_forward(const float *x, const float *weight, float *y, float *inverse_rms, size tokens, size width,
                      double eps) {
#pragma omp parallel for if (tokens > MAX_SERIAL_TOKENS)
    for (size token = 0; token < tokens; token++) {
        const float *in = x + token * width;
        float scale = 1 / sqrtf(dot(in, in, width) / width + (float)eps);
        inverse_rms[token] = scale;
#pragma omp simd
        for (size i = 0; i < width; i++) y[token * width + i] = in[i] * scale * weight[i];
    }
}

/* Turns `grad` from the gradient of y into that of x: with g = grad * weight and s = 1 / RMS, that is
 * s (g - x s^2 mean(g x)). Each group of tokens sums the weight's gradient into its own row of `partial_sums`.
 */
void rms_norm_backward(float *grad, const float *x, const float *weight, const float *inverse_rms, float *partial_sums,
                       size tokens, size width, size group_size) {
#pragma omp parallel for
    for (size start = 0; start < tokens; start += group_size) {
        float *grad_weight = memset(partial_sums + start / group_size * width, 0, width * sizeof(float));
        for (size token = start; token < min_size(start + group_size, tokens); token++) {
            const float *in = x + token * width;
            float *g = grad + token * width;
            float scale = inverse_rms[token];
#pragma omp simd
            for (size i = 0; i < width; i++) {
                grad_weight[i] += g[i] * in[i] * scale;
                g[i] *= weight[i];
            }
            float along_x = dot(g, in, width) * scale * scale / width;
#pragma omp simd
            for (size i = 0; i < width; i++) g[i] = scale * (g[i] - in[i] * along_x);
        }
    }
}
