/* SIMD helpers that the float32 CPU kernels share.
 *
 * They use the vector extensions of GCC and Clang, so one source covers AVX-512, AVX2 and NEON.
 * In every kernel, results do not depend on the number of threads, and a NaN in gives a NaN out.
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

int omp_get_thread_num(void); /* Apple's Clang has no <omp.h> */

#if defined(__AVX512F__)
#define LANES 16 /* floats per vector */
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

enum { MAX_SERIAL_TOKENS = 16 }; /* so few tokens are not worth starting threads for */

typedef int64_t size;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define VEC(pointer) (*(vec *)(pointer)) /* the vector at an address, which need not be aligned */

INLINE size min_size(size a, size b) { return a < b ? a : b; }
INLINE size ceil_div(size n, size divisor) { return (n + divisor - 1) / divisor; }
INLINE size round_up(size n, size multiple) { return ceil_div(n, multiple) * multiple; }
INLINE vec broadcast(float x) { return x - (vec){0}; }
INLINE vec where(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec vec_max(vec a, vec b) { return where(a > b, a, b); }

/* A whole vector, or at the end of an array the n floats that are left, followed by `padding`. */
INLINE vec load(const float *from, size n, float padding) {
    if (n >= LANES) return VEC(from);
    vec v = broadcast(padding);
    memcpy(&v, from, n * sizeof(float));
    return v;
}

INLINE void store(float *to, size n, vec v) {
    if (n >= LANES) VEC(to) = v;
    else memcpy(to, &v, n * sizeof(float));
}

INLINE float horizontal_sum(vec v) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float dot(const float *a, const float *b, size n) {
    vec sum = {0};
    for (size i = 0; i < n; i += LANES) sum += load(a + i, n - i, 0) * load(b + i, n - i, 0);
    return horizontal_sum(sum);
}

#define LOG2_E 1.44269504f
#define ROUND_TO_INTEGER 12582912.0f /* 1.5 * 2^23: adding it leaves the nearest integer in the low mantissa bits */
#define LN2_HIGH 0.693359375f        /* ln 2 = LN2_HIGH - LN2_LOW. This has 9 bits, so n * LN2_HIGH is exact */
#define LN2_LOW 2.12194440e-4f
enum { EXPONENT_BIAS = 127, MANTISSA_BITS = 23 }; /* of an IEEE 754 float */
enum { EXP_CUTOFF = 40 };

/* e^x for x below 88, where a float overflows.
 *
 * Cody-Waite range reduction, as in Cephes: x = n ln 2 + r with |r| <= ln 2 / 2, so e^x = 2^n e^r. e^r is its Taylor
 * polynomial of degree 6, and 2^n is written straight into a float's exponent.
 * The result is 0 below -EXP_CUTOFF, which keeps slow denormals out of the matmuls that follow.
 */
INLINE vec vec_exp(vec x) {
    vec shifted = x * LOG2_E + ROUND_TO_INTEGER;
    vec n = shifted - ROUND_TO_INTEGER;
    vec r = x - n * LN2_HIGH + n * LN2_LOW;
    vec series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    vec power = (vec)(((ivec)shifted + EXPONENT_BIAS) << MANTISSA_BITS);
    return where(x < -EXP_CUTOFF, (vec){0}, series * power);
}

/* The clamp keeps vec_exp's argument in its range. */
INLINE vec sigmoid(vec x) { return 1 / (1 + vec_exp(where(x < -EXP_CUTOFF, broadcast(EXP_CUTOFF), -x))); }

INLINE void copy_scaled(float *to, const float *from, size n, float scale) {
    for (size i = 0; i < n; i += LANES) store(to + i, n - i, load(from + i, n - i, 0) * scale);
}

/* RoPE on one head, times `scale`. Component i pairs with half + i. A `direction` of -1 rotates back. */
INLINE void apply_rope(float *to, const float *from, const float *cosines, const float *sines, size half,
                       float direction, float scale) {
    for (size i = 0; i < half; i += LANES) {
        size n = half - i;
        vec cos = load(cosines + i, n, 0) * scale;
        vec sin = load(sines + i, n, 0) * (direction * scale);
        vec x1 = load(from + i, n, 0);
        vec x2 = load(from + half + i, n, 0);
        store(to + i, n, x1 * cos - x2 * sin);
        store(to + half + i, n, x2 * cos + x1 * sin);
    }
}
