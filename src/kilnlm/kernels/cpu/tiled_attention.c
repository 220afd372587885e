/* Causal grouped-query attention with RoPE, straight from and to the fused QKV projection.
 *
 * As in FlashAttention (Dao et al., arXiv 2205.14135; Dao, arXiv 2307.08691), the seq_len x seq_len matrix never
 * exists: queries are taken a tile at a time, the forward pass saves only each query's logsumexp, and the backward
 * pass recomputes the probabilities from it. Unlike there, the softmax is not online. A tile's scores against all its
 * keys are held at once, which needs no rescaling and takes only seq_len x TILE floats.
 *
 * Scores are held as [key][query], so each SIMD lane is one query and the softmax needs no horizontal reduction.
 * Keys that no query of a tile can see, in its future or in an earlier document, are skipped.
 *
 * A thread takes a head of a sequence. Where a small batch has fewer of those than there are threads, each is divided
 * into parts, which take its tiles in turn. Both passes return their number of tasks.
 */
#include "simd.h"

enum {
    TILE = 2 * LANES,                /* queries per tile, and columns of tile_matmul's accumulators */
    TILE_ROWS = LANES == 8 ? 4 : 8,  /* rows of those accumulators: AVX2 has 16 registers, AVX-512 and NEON 32 */
    KEY_BLOCK = 64,                  /* keys per matmul, so that its operands stay in the CPU cache */
};
enum { ROTATE = 1, ROTATE_BACK = -1 };

/* GCC would load them again for every row, and the loads would set the pace. */
#ifdef __AVX__
#define KEEP_IN_REGISTERS(a, b) __asm__("" : "+v"(a), "+v"(b))
#else
#define KEEP_IN_REGISTERS(a, b)
#endif

typedef struct {
    const float *qkv;          /* [batch][seq_len][heads + 2 kv_heads][head_dim] */
    const float *cos, *sin;    /* [batch or 1][seq_len][head_dim / 2] */
    const int32_t *first_keys; /* [batch][seq_len]: where each query's document begins; null without documents */
    float *out;                /* [batch][seq_len][heads][head_dim] */
    float *logsumexp;          /* [batch][heads][seq_len] */
    float *scratch;            /* attention_scratch_size() floats for each thread */
    size batch, seq_len, heads, kv_heads, head_dim;
    size rope_stride;          /* of cos and sin from one sequence to the next; 0 if all share them */
} Attention;

/* Enough for either pass: k, v and their gradients; the scores or two blocks of them; five tiles of queries. */
size attention_scratch_size(size seq_len, size head_dim) {
    size padded_len = round_up(seq_len, TILE);
    size padded_dim = round_up(head_dim, TILE);
    return 4 * padded_len * padded_dim + (padded_len + 2 * KEY_BLOCK) * TILE + 5 * TILE * padded_dim;
}

/* c = a b, or with `accumulate` c += a b, keeping TILE_ROWS x TILE of c in registers at a time.
 * b [depth][columns] and c [rows][columns] are row-major. a has strides, so it may be transposed.
 */
INLINE void tile_matmul(float *c, const float *a, size a_row_stride, size a_depth_stride, const float *b, size rows,
                        size depth, size columns, int accumulate) {
    for (size j = 0; j < columns; j += TILE)
        for (size i = 0; i < rows; i += TILE_ROWS) {
            vec left[TILE_ROWS], right[TILE_ROWS];
            for (int r = 0; r < TILE_ROWS; r++) {
                left[r] = accumulate ? VEC(c + (i + r) * columns + j) : (vec){0};
                right[r] = accumulate ? VEC(c + (i + r) * columns + j + LANES) : (vec){0};
            }
#ifndef __aarch64__ /* there, Clang would load four steps' factors at once, and spill the accumulators */
#pragma GCC unroll 4
#endif
            for (size k = 0; k < depth; k++) {
                vec b_left = VEC(b + k * columns + j);
                vec b_right = VEC(b + k * columns + j + LANES);
                KEEP_IN_REGISTERS(b_left, b_right);
                for (int r = 0; r < TILE_ROWS; r++) {
                    float factor = a[(i + r) * a_row_stride + k * a_depth_stride];
                    left[r] += factor * b_left;
                    right[r] += factor * b_right;
                }
            }
            for (int r = 0; r < TILE_ROWS; r++) {
                VEC(c + (i + r) * columns + j) = left[r];
                VEC(c + (i + r) * columns + j + LANES) = right[r];
            }
        }
}

/* RoPE on one head at position t of sequence b. Its backward pass is the rotation back. */
INLINE void rotate(float *to, const float *from, const Attention *a, size b, size t, float direction, float scale) {
    size half = a->head_dim / 2;
    size offset = b * a->rope_stride + t * half;
    apply_rope(to, from, a->cos + offset, a->sin + offset, half, direction, scale);
}

/* From [TILE][padded_dim] to [head_dim][TILE]. */
INLINE void transpose(float *to, const float *from, size head_dim, size padded_dim) {
    for (size i = 0; i < head_dim; i++)
        for (int q = 0; q < TILE; q++) to[i * TILE + q] = from[q * padded_dim + i];
}

INLINE size qkv_offset(const Attention *a, size b, size t, size head) {
    return ((b * a->seq_len + t) * (a->heads + 2 * a->kv_heads) + head) * a->head_dim;
}

INLINE size out_offset(const Attention *a, size b, size t, size head) {
    return ((b * a->seq_len + t) * a->heads + head) * a->head_dim;
}

/* Copies one KV head's rotated keys and its values into [padded_len][padded_dim] each, padded with zeros. */
static void pack_keys_and_values(const Attention *a, size b, size kv_head, float *k, float *v, size padded_len,
                                 size padded_dim) {
    size full_rows = padded_dim == a->head_dim ? a->seq_len : 0;
    memset(k + full_rows * padded_dim, 0, (padded_len - full_rows) * padded_dim * sizeof(float));
    memset(v + full_rows * padded_dim, 0, (padded_len - full_rows) * padded_dim * sizeof(float));
    for (size t = 0; t < a->seq_len; t++) {
        rotate(k + t * padded_dim, a->qkv + qkv_offset(a, b, t, a->heads + kv_head), a, b, t, ROTATE, 1);
        copy_scaled(v + t * padded_dim, a->qkv + qkv_offset(a, b, t, a->heads + a->kv_heads + kv_head), a->head_dim, 1);
    }
}

typedef struct {
    int32_t first_key[TILE], last_key[TILE]; /* each query sees these keys and those between */
    size start, count;                       /* the position of the first query, and the number that are not padding */
    size keys_from;                          /* no query sees a key before this one */
    size unmasked_from;                      /* every query sees the keys from this one to `start` */
} Tile;

/* Copies a tile's rotated queries, scaled by 1 / sqrt(head_dim), into q and q_transposed, and finds its mask. */
static Tile pack_queries(const Attention *a, size b, size head, size start, float *q, float *q_transposed,
                         size padded_dim) {
    Tile tile = {.start = start, .count = min_size(TILE, a->seq_len - start), .keys_from = start};
    memset(q, 0, TILE * padded_dim * sizeof(float));
    for (size i = 0; i < TILE; i++) {
        size t = start + min_size(i, tile.count - 1); /* padding takes the last query's mask */
        size first = a->first_keys ? a->first_keys[b * a->seq_len + t] : 0;
        first = first < 0 ? 0 : min_size(first, t);
        tile.first_key[i] = first;
        tile.last_key[i] = t;
        tile.keys_from = min_size(tile.keys_from, first / TILE_ROWS * TILE_ROWS);
        tile.unmasked_from = first > tile.unmasked_from ? first : tile.unmasked_from;
        if (i < tile.count)
            rotate(q + i * padded_dim, a->qkv + qkv_offset(a, b, t, head), a, b, t, ROTATE, 1 / sqrtf(a->head_dim));
    }
    transpose(q_transposed, q, a->head_dim, padded_dim);
    return tile;
}

/* One key's scores for the queries from `lane` on, with -inf for those that do not see it. */
INLINE vec apply_mask(vec scores, const Tile *tile, size key, int lane) {
    if (key >= tile->unmasked_from && key <= tile->start) return scores;
    ivec visible = (*(ivec *)(tile->first_key + lane) <= (int32_t)key) &
                   (*(ivec *)(tile->last_key + lane) >= (int32_t)key);
    return where(visible, scores, broadcast(-INFINITY));
}

static size parts_per_head(const Attention *a, size heads, size threads) {
    if (a->batch == 0) return 1;
    return min_size(ceil_div(threads, a->batch * heads), ceil_div(a->seq_len, KEY_BLOCK));
}

size attention_forward(const Attention *a, size threads) {
    size padded_len = round_up(a->seq_len, TILE);
    size padded_dim = round_up(a->head_dim, TILE);
    size parts = parts_per_head(a, a->heads, threads);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (size b = 0; b < a->batch; b++)
        for (size task = 0; task < a->heads * parts; task++) {
            size head = task / parts, part = task % parts;
            float *k = a->scratch + omp_get_thread_num() * attention_scratch_size(a->seq_len, a->head_dim);
            float *v = k + padded_len * padded_dim;
            float *q = v + padded_len * padded_dim;
            float *q_transposed = q + TILE * padded_dim;
            float *attended = q_transposed + TILE * padded_dim;
            float *scores = attended + TILE * padded_dim;
            float sums[TILE], maxima[TILE];
            pack_keys_and_values(a, b, head / (a->heads / a->kv_heads), k, v, padded_len, padded_dim);
            for (size start = part * TILE; start < a->seq_len; start += parts * TILE) {
                Tile tile = pack_queries(a, b, head, start, q, q_transposed, padded_dim);
                size keys = start + TILE - tile.keys_from;

                /* S^T = K Q^T */
                tile_matmul(scores, k + tile.keys_from * padded_dim, padded_dim, 1, q_transposed, keys, a->head_dim,
                            TILE, 0);

                /* P = exp(S - max). The division by its sum is left to the result, which is smaller. */
                for (int lane = 0; lane < TILE; lane += LANES) {
                    vec max = broadcast(-INFINITY);
                    vec sum = {0};
                    for (size s = 0; s < keys; s++) {
                        float *score = scores + s * TILE + lane;
                        VEC(score) = apply_mask(VEC(score), &tile, tile.keys_from + s, lane);
                        max = vec_max(VEC(score), max);
                    }
                    for (size s = 0; s < keys; s++) {
                        float *score = scores + s * TILE + lane;
                        VEC(score) = vec_exp(VEC(score) - max);
                        sum += VEC(score);
                    }
                    VEC(sums + lane) = sum;
                    VEC(maxima + lane) = max;
                }

                /* O = P V / sum */
                for (size s = 0; s < keys; s += KEY_BLOCK)
                    tile_matmul(attended, scores + s * TILE, 1, TILE, v + (tile.keys_from + s) * padded_dim, TILE,
                                min_size(KEY_BLOCK, keys - s), padded_dim, s > 0);
                for (size i = 0; i < tile.count; i++) {
                    copy_scaled(a->out + out_offset(a, b, start + i, head), attended + i * padded_dim, a->head_dim,
                                1 / sums[i]);
                    a->logsumexp[(b * a->heads + head) * a->seq_len + start + i] = maxima[i] + logf(sums[i]);
                }
            }
        }
    return a->batch * a->heads * parts;
}

/* A task has a KV head with all its query heads. It finds dQ of its own tiles, and dK and dV of its own blocks of keys,
 * so each is summed in a fixed order, with no atomics. Two parts may thus compute the same probabilities.
 */
size attention_backward(const Attention *a, const float *grad_out, float *grad_qkv, size threads) {
    size padded_len = round_up(a->seq_len, TILE);
    size padded_dim = round_up(a->head_dim, TILE);
    size group_size = a->heads / a->kv_heads;
    size parts = parts_per_head(a, a->kv_heads, threads);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (size b = 0; b < a->batch; b++)
        for (size task = 0; task < a->kv_heads * parts; task++) {
            size kv_head = task / parts, part = task % parts;
            float *k = a->scratch + omp_get_thread_num() * attention_scratch_size(a->seq_len, a->head_dim);
            float *v = k + padded_len * padded_dim;
            float *dk = v + padded_len * padded_dim;
            float *dv = dk + padded_len * padded_dim;
            float *q = dv + padded_len * padded_dim;
            float *q_transposed = q + TILE * padded_dim;
            float *dout = q_transposed + TILE * padded_dim;
            float *dout_transposed = dout + TILE * padded_dim;
            float *dq = dout_transposed + TILE * padded_dim;
            float *p = dq + TILE * padded_dim;
            float *ds = p + KEY_BLOCK * TILE;
            pack_keys_and_values(a, b, kv_head, k, v, padded_len, padded_dim);
            memset(dk, 0, 2 * padded_len * padded_dim * sizeof(float)); /* and dv */
            for (size head = kv_head * group_size; head < (kv_head + 1) * group_size; head++)
                for (size start = 0; start < a->seq_len; start += TILE) {
                    Tile tile = pack_queries(a, b, head, start, q, q_transposed, padded_dim);

                    /* The softmax's gradient needs each query's sum of P dP, which equals delta = dO . O. */
                    float logsumexp[TILE] = {0}, delta[TILE] = {0};
                    memset(dout, 0, TILE * padded_dim * sizeof(float));
                    for (size i = 0; i < tile.count; i++) {
                        size offset = out_offset(a, b, start + i, head);
                        copy_scaled(dout + i * padded_dim, grad_out + offset, a->head_dim, 1);
                        delta[i] = dot(grad_out + offset, a->out + offset, a->head_dim);
                        logsumexp[i] = a->logsumexp[(b * a->heads + head) * a->seq_len + start + i];
                    }
                    transpose(dout_transposed, dout, a->head_dim, padded_dim);

                    int has_queries = start / TILE % parts == part;
                    for (size key = tile.keys_from; key < start + TILE; key = round_up(key + 1, KEY_BLOCK)) {
                        int has_keys = key / KEY_BLOCK % parts == part;
                        if (!has_queries && !has_keys) continue;
                        size keys = min_size(round_up(key + 1, KEY_BLOCK), start + TILE) - key;
                        size offset = key * padded_dim;
                        /* P = exp(Q K^T - logsumexp), dP = dO V^T, and dS = P (dP - delta) */
                        tile_matmul(p, k + offset, padded_dim, 1, q_transposed, keys, a->head_dim, TILE, 0);
                        tile_matmul(ds, v + offset, padded_dim, 1, dout_transposed, keys, a->head_dim, TILE, 0);
                        for (size s = 0; s < keys; s++)
                            for (int lane = 0; lane < TILE; lane += LANES) {
                                size i = s * TILE + lane;
                                vec scores = apply_mask(VEC(p + i), &tile, key + s, lane);
                                VEC(p + i) = vec_exp(scores - VEC(logsumexp + lane));
                                VEC(ds + i) = VEC(p + i) * (VEC(ds + i) - VEC(delta + lane));
                            }
                        /* dV += P^T dO, dK += dS^T Q, and dQ += dS K */
                        if (has_keys) {
                            tile_matmul(dv + offset, p, TILE, 1, dout, keys, TILE, padded_dim, 1);
                            tile_matmul(dk + offset, ds, TILE, 1, q, keys, TILE, padded_dim, 1);
                        }
                        if (has_queries)
                            tile_matmul(dq, ds, 1, TILE, k + offset, TILE, keys, padded_dim, key > tile.keys_from);
                    }
                    for (size i = 0; has_queries && i < tile.count; i++)
                        rotate(grad_qkv + qkv_offset(a, b, start + i, head), dq + i * padded_dim, a, b, start + i,
                               ROTATE_BACK, 1 / sqrtf(a->head_dim));
                }
            for (size t = 0; t < a->seq_len; t++) {
                if (t / KEY_BLOCK % parts != part) continue;
                rotate(grad_qkv + qkv_offset(a, b, t, a->heads + kv_head), dk + t * padded_dim, a, b, t,
                       ROTATE_BACK, 1);
                copy_scaled(grad_qkv + qkv_offset(a, b, t, a->heads + a->kv_heads + kv_head), dv + t * padded_dim,
                            a->head_dim, 1);
            }
        }
    return a->batch * a->kv_heads * parts;
}
