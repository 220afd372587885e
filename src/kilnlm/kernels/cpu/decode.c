/* One Llama decoder layer for one new token, with a KV cache. torch would spend its time on 45 small calls. */
#include "simd.h"

/* Multiplications up to which starting threads is not worth it. */
enum { MAX_SERIAL_MATVEC = 1 << 17, MAX_SERIAL_ATTENTION = 1 << 16 };

void swiglu_forward(const float *gate_up, float *y, size tokens, size width);

/* y = weight x, or with `accumulate` y += weight x. */
static void matvec(float *y, const float *weight, const float *x, size rows, size columns, int accumulate) {
#pragma omp parallel for if (rows * columns > MAX_SERIAL_MATVEC)
    for (size row = 0; row < rows; row++) y[row] = (accumulate ? y[row] : 0) + dot(weight + row * columns, x, columns);
}

INLINE void rms_norm(float *y, const float *x, const float *weight, size n, double eps) {
    float scale = 1 / sqrtf(dot(x, x, n) / n + (float)eps);
    for (size i = 0; i < n; i++) y[i] = x[i] * scale * weight[i];
}

/* Overwrites one head's query, which is scaled already, with softmax(q K^T) V. */
static void attend_to_cache(float *q, const float *keys, const float *values, float *scores, size kv_len,
                            size kv_stride, size head_dim) {
    float max = -INFINITY;
    float sum = 0;
    for (size t = 0; t < kv_len; t++) {
        scores[t] = dot(q, keys + t * kv_stride, head_dim);
        max = fmaxf(max, scores[t]);
    }
    memset(q, 0, head_dim * sizeof(float));
    for (size t = 0; t < kv_len; t++) {
        float weight = expf(scores[t] - max);
        sum += weight;
        for (size i = 0; i < head_dim; i++) q[i] += weight * values[t * kv_stride + i];
    }
    copy_scaled(q, q, head_dim, 1 / sum);
}

/* Updates `hidden`, and fills the last of the `kv_len` positions in `keys` and `values`.
 * q_norm and k_norm are null without QK-norm.
 * `scratch` holds hidden_size + 2 intermediate_size + heads (head_dim + kv_len) floats.
 */
void decode_layer(float *hidden, const float *cos, const float *sin, float *keys, float *values, float *scratch,
                  const float *input_norm, const float *q_proj, const float *k_proj, const float *v_proj,
                  const float *o_proj, const float *q_norm, const float *k_norm, const float *post_attention_norm,
                  const float *gate_proj, const float *up_proj, const float *down_proj, size hidden_size,
                  size intermediate_size, size heads, size kv_heads, size head_dim, size kv_len, double eps) {
    size kv_stride = kv_heads * head_dim;
    float *normed = scratch;
    float *gate_up = normed + hidden_size;
    float *q = gate_up + 2 * intermediate_size;
    float *scores = q + heads * head_dim;
    float *k = keys + (kv_len - 1) * kv_stride;

    rms_norm(normed, hidden, input_norm, hidden_size, eps);
    matvec(q, q_proj, normed, heads * head_dim, hidden_size, 0);
    matvec(k, k_proj, normed, kv_stride, hidden_size, 0);
    matvec(values + (kv_len - 1) * kv_stride, v_proj, normed, kv_stride, hidden_size, 0);
    for (size head = 0; head < heads + kv_heads; head++) { /* the query heads, then the key heads */
        float *x = head < heads ? q + head * head_dim : k + (head - heads) * head_dim;
        if (q_norm) rms_norm(x, x, head < heads ? q_norm : k_norm, head_dim, eps);
        apply_rope(x, x, cos, sin, head_dim / 2, 1, head < heads ? 1 / sqrtf(head_dim) : 1);
    }
#pragma omp parallel for if (heads * head_dim * kv_len > MAX_SERIAL_ATTENTION)
    for (size head = 0; head < heads; head++) {
        size kv_offset = head / (heads / kv_heads) * head_dim;
        attend_to_cache(q + head * head_dim, keys + kv_offset, values + kv_offset, scores + head * kv_len, kv_len,
                        kv_stride, head_dim);
    }
    matvec(hidden, o_proj, q, hidden_size, heads * head_dim, 1);

    rms_norm(normed, hidden, post_attention_norm, hidden_size, eps);
    matvec(gate_up, gate_proj, normed, intermediate_size, hidden_size, 0);
    matvec(gate_up + intermediate_size, up_proj, normed, intermediate_size, hidden_size, 0);
    swiglu_forward(gate_up, gate_up, 1, intermediate_size);
    matvec(hidden, down_proj, gate_up, hidden_size, intermediate_size, 1);
}
