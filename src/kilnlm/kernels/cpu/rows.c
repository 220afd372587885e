/* The parts of a transformer step that take each row by itself. */
#include "vectors.h"

/* ---- RMSNorm ---- */

void norm_forward(const float *x, const float *gain, float *y, float *scales, size rows, size width, double eps) {
#pragma omp parallel for if (rows > 16)
    for (size row = 0; row < rows; row++) {
        const float *in = x + row * width;
        float scale = scales[row] = 1 / sqrtf(dot(in, in, width) / width + (float)eps);
#pragma omp simd
        for (size i = 0; i < width; i++) y[row * width + i] = in[i] * scale * gain[i];
    }
}

/* Turns d, the gradient of y, into that of x. Each run of `span` rows has its own row of dgain. */
void norm_backward(float *d, const float *x, const float *gain, const float *scales, float *dgain, size rows,
                   size width, size span) {
#pragma omp parallel for
    for (size start = 0; start < rows; start += span) {
        float *part = memset(dgain + start / span * width, 0, width * sizeof(float));
        for (size row = start; row < least(start + span, rows); row++) {
            const float *in = x + row * width;
            float *out = d + row * width, scale = scales[row];
#pragma omp simd
            for (size i = 0; i < width; i++) {
                part[i] += out[i] * in[i] * scale;
                out[i] *= gain[i];
            }
            float along = dot(out, in, width) * scale * scale / width;
#pragma omp simd
            for (size i = 0; i < width; i++) out[i] = scale * (out[i] - in[i] * along);
        }
    }
}

/* ---- SwiGLU: a row of `both` is the gate, then the value ---- */

void swiglu_forward(const float *both, float *y, size rows, size width) {
#pragma omp parallel for if (rows > 16)
    for (size row = 0; row < rows; row++)
        for (size i = 0; i < width; i += LANES) {
            const float *in = both + 2 * row * width + i;
            vec gate = load(in, width - i, 0), value = load(in + width, width - i, 0);
            store(y + row * width + i, width - i, gate * sigmoid(gate) * value);
        }
}

/* Replaces d, the gradient of y, by y itself, which the forward pass therefore need not keep. */
void swiglu_backward(float *d, const float *both, float *dboth, size rows, size width) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++)
        for (size i = 0; i < width; i += LANES) {
            size at = 2 * row * width + i, n = width - i;
            vec gate = load(both + at, n, 0), value = load(both + at + width, n, 0);
            vec dy = load(d + row * width + i, n, 0), open = sigmoid(gate), silu = gate * open;
            store(dboth + at, n, dy * value * (open + silu * (1 - open)));
            store(dboth + at + width, n, dy * silu);
            store(d + row * width + i, n, silu * value);
        }
}

/* ---- Cross-entropy: writes each row's loss, and replaces the logits by their gradient ---- */

void cross_entropy(float *logits, const int64_t *targets, float *losses, size rows, size width) {
#pragma omp parallel for schedule(dynamic, 16)
    for (size row = 0; row < rows; row++) {
        float *x = logits + row * width;
        if (targets[row] < 0 || targets[row] >= width) {
            losses[row] = targets[row] < 0 ? 0 : NAN;
            memset(x, 0, width * sizeof(float));
            continue;
        }
        vec tops = splat(-INFINITY), sums = {0};
        size done = 0;
        for (const vec *v = (vec *)x; done + 4 * LANES <= width; done += 4 * LANES, v += 4)
            tops = larger(larger(larger(v[0], v[1]), larger(v[2], v[3])), tops);
        for (size i = done; i < width; i += LANES) tops = larger(load(x + i, width - i, -INFINITY), tops);
        float top = tops[0], wanted = x[targets[row]];
        for (int i = 1; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
        for (size i = 0; i < width; i += LANES) {
            vec e = exponential(load(x + i, width - i, -INFINITY) - top);
            store(x + i, width - i, e);
            sums += e;
            __builtin_prefetch(x + width + i, 1, 2); /* the next row */
        }
        float sum = total(sums), share = 1 / sum;
#pragma omp simd
        for (size i = 0; i < width; i++) x[i] *= share;
        x[targets[row]] -= 1;
        losses[row] = logf(sum) + (top - wanted);
    }
}
