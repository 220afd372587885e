/* What the float32 CPU kernels share.
 *
 * They use the vector extensions of GCC and Clang, so one source serves AVX-512, AVX2 and NEON.
 * Results do not depend on the number of threads, and a NaN in gives a NaN out.
 */
#pragma once

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
enum { TILE = 2 * LANES };

typedef int64_t size;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(vec *)(pointer))

INLINE size least(size a, size b) { return a < b ? a : b; }
INLINE size round_up(size n, size unit) { return (n + unit - 1) / unit * unit; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }

/* The first n floats, or a whole vector where there are that many. */
INLINE vec load(const float *from, size n, float filler) {
    if (n >= LANES) return AT(from);
    vec v = splat(filler);
    memcpy(&v, from, n * sizeof(float));
    return v;
}

INLINE void store(float *to, size n, vec v) {
    if (n >= LANES) AT(to) = v;
    else memcpy(to, &v, n * sizeof(float));
}

INLINE float total(vec v) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float dot(const float *a, const float *b, size n) {
    vec sum = {0};
    for (size i = 0; i < n; i += LANES) sum += load(a + i, n - i, 0) * load(b + i, n - i, 0);
    return total(sum);
}

/* e^x for x below 88. It is 0 below -40, which keeps slow denormals out of the products that follow. */
INLINE vec exponential(vec x) {
    vec shifted = x * 1.44269504f + 12582912.0f; /* adding 1.5 * 2^23 rounds to an integer */
    vec n = shifted - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    vec series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    vec power = (vec)(((ivec)shifted + 127) << 23);
    return pick(x < -40, (vec){0}, series * power);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(pick(x < -40, splat(40), -x))); }

INLINE void copy(float *to, const float *from, size n, float scale) {
    for (size i = 0; i < n; i += LANES) store(to + i, n - i, load(from + i, n - i, 0) * scale);
}

/* RoPE: each float of the first half pairs with the same one of the second. */
INLINE void turn_pairs(float *to, const float *from, const float *cosines, const float *sines, size half, float turn,
                       float scale) {
    for (size i = 0; i < half; i += LANES) {
        size n = half - i;
        vec cos = load(cosines + i, n, 0) * scale, sin = load(sines + i, n, 0) * (turn * scale);
        vec x = load(from + i, n, 0), y = load(from + half + i, n, 0);
        store(to + i, n, x * cos - y * sin);
        store(to + half + i, n, y * cos + x * sin);
    }
}
