/* Cross-entropy and its gradient in one, for the fused loss (see fused_loss.py).
 *
 * A token's logits are overwritten by their gradient, softmax(logits) - one_hot(target), while they are in the CPU
 * cache. The maximum is subtracted before the exponential, so that it cannot overflow.
 */
#include "simd.h"

enum { TOKENS_PER_TASK = 16 };

/* A negative target is not counted. One past the vocabulary gives a NaN loss. */
void cross_entropy(float *logits, const int64_t *targets, float *losses, size tokens, size vocab_size) {
#pragma omp parallel for schedule(dynamic, TOKENS_PER_TASK)
    for (size token = 0; token < tokens; token++) {
        float *x = logits + token * vocab_size;
        if (targets[token] < 0 || targets[token] >= vocab_size) {
            losses[token] = targets[token] < 0 ? 0 : NAN;
            memset(x, 0, vocab_size * sizeof(float));
            continue;
        }

        /* The maximum. Four vectors at a time, so that each comparison need not wait for the one before. */
        vec maxima = broadcast(-INFINITY);
        size done = 0;
        for (const vec *v = (vec *)x; done + 4 * LANES <= vocab_size; done += 4 * LANES, v += 4)
            maxima = vec_max(vec_max(vec_max(v[0], v[1]), vec_max(v[2], v[3])), maxima);
        for (size i = done; i < vocab_size; i += LANES)
            maxima = vec_max(load(x + i, vocab_size - i, -INFINITY), maxima);
        float max = maxima[0];
        float target_logit = x[targets[token]];
        for (int i = 1; i < LANES; i++) max = maxima[i] > max ? maxima[i] : max;

        /* The softmax. */
        vec sums = {0};
        for (size i = 0; i < vocab_size; i += LANES) {
            vec e = vec_exp(load(x + i, vocab_size - i, -INFINITY) - max);
            store(x + i, vocab_size - i, e);
            sums += e;
            __builtin_prefetch(x + vocab_size + i, 1, 2); /* the next token's logits */
        }
        float sum = horizontal_sum(sums);
        float inverse_sum = 1 / sum;
#pragma omp simd
        for (size i = 0; i < vocab_size; i++) x[i] *= inverse_sum;

        x[targets[token]] -= 1;
        losses[token] = logf(sum) + (max - target_logit);
    }
}
