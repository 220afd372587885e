/* SwiGLU (Shazeer, arXiv 2002.05202): y = silu(gate) * up, in one pass and with no temporary tensors.
 *
 * Each token's row of `gate_up` holds its `width` gate values and then its `width` up values.
 */
#include "simd.h"

void swiglu_forward(const float *gate_up, float *y, size tokens, size width) {
#pragma omp parallel for if (tokens > MAX_SERIAL_TOKENS)
    for (size token = 0; token < tokens; token++)
        for (size i = 0; i < width; i += LANES) {
            const float *in = gate_up + 2 * token * width + i;
            vec gate = load(in, width - i, 0);
            vec up = load(in + width, width - i, 0);
            store(y + token * width + i, width - i, gate * sigmoid(gate) * up);
        }
}

/* Also overwrites `grad_y` with y, which down_proj's gradient needs and the forward pass therefore need not save. */
void swiglu_backward(float *grad_y, const float *gate_up, float *grad_gate_up, size tokens, size width) {
#pragma omp parallel for
    for (size token = 0; token < tokens; token++)
        for (size i = 0; i < width; i += LANES) {
            size offset = 2 * token * width + i;
            size n = width - i;
            vec gate = load(gate_up + offset, n, 0);
            vec up = load(gate_up + offset + width, n, 0);
            vec grad = load(grad_y + token * width + i, n, 0);
            vec sig = sigmoid(gate);
            vec silu = gate * sig;
            store(grad_gate_up + offset, n, grad * up * (sig + silu * (1 - sig))); /* silu' = sig + silu (1 - sig) */
            store(grad_gate_up + offset + width, n, grad * silu);
            store(grad_y + token * width + i, n, silu * up);
        }
}
