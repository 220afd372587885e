/* One Llama block for one new token, where torch would spend its time on 45 small calls. */
#include "vectors.h"

void swiglu_forward(const float *both, float *y, size rows, size width);

/* y (+)= w x */
static void project(float *y, const float *w, const float *x, size rows, size columns, int add) {
#pragma omp parallel for if (rows * columns > 1 << 17)
    for (size row = 0; row < rows; row++) y[row] = (add ? y[row] : 0) + dot(w + row * columns, x, columns);
}

INLINE void normalise(float *y, const float *x, const float *gain, size n, double eps) {
    float scale = 1 / sqrtf(dot(x, x, n) / n + (float)eps);
    for (size i = 0; i < n; i++) y[i] = x[i] * scale * gain[i];
}

static void attend_to_cache(float *q, const float *keys, const float *values, float *scores, size seen, size stride,
                            size dim) {
    float top = -INFINITY, sum = 0;
    for (size t = 0; t < seen; t++) top = fmaxf(top, scores[t] = dot(q, keys + t * stride, dim));
    memset(q, 0, dim * sizeof(float));
    for (size t = 0; t < seen; t++) {
        float share = expf(scores[t] - top);
        sum += share;
        for (size i = 0; i < dim; i++) q[i] += share * values[t * stride + i];
    }
    copy(q, q, dim, 1 / sum);
}

/* Updates x, and fills the last of the `seen` keys and values. The norms of queries and keys may be null.
 * `scratch` holds width + 2 inner + heads (dim + seen) floats.
 */
void decode_block(float *x, const float *cos, const float *sin, float *keys, float *values, float *scratch,
                  const float *first_norm, const float *wq, const float *wk, const float *wv, const float *wo,
                  const float *q_norm, const float *k_norm, const float *second_norm, const float *gate,
                  const float *up, const float *down, size width, size inner, size heads, size kv_heads, size dim,
                  size seen, double eps) {
    size stride = kv_heads * dim;
    float *normed = scratch, *both = normed + width, *q = both + 2 * inner, *scores = q + heads * dim;
    float *k = keys + (seen - 1) * stride;
    normalise(normed, x, first_norm, width, eps);
    project(q, wq, normed, heads * dim, width, 0);
    project(k, wk, normed, stride, width, 0);
    project(values + (seen - 1) * stride, wv, normed, stride, width, 0);
    for (size head = 0; head < heads + kv_heads; head++) {
        float *one = head < heads ? q + head * dim : k + (head - heads) * dim;
        if (q_norm) normalise(one, one, head < heads ? q_norm : k_norm, dim, eps);
        turn_pairs(one, one, cos, sin, dim / 2, 1, head < heads ? 1 / sqrtf(dim) : 1);
    }
#pragma omp parallel for if (heads * dim * seen > 1 << 16)
    for (size head = 0; head < heads; head++) {
        size at = head / (heads / kv_heads) * dim;
        attend_to_cache(q + head * dim, keys + at, values + at, scores + head * seen, seen, stride, dim);
    }
    project(x, wo, q, width, heads * dim, 1);
    normalise(normed, x, second_norm, width, eps);
    project(both, gate, normed, inner, width, 0);
    project(both + inner, up, normed, inner, width, 0);
    swiglu_forward(both, both, 1, inner);
    project(x, down, both, width, inner, 1);
}
