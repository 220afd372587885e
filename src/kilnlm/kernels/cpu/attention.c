/* Causal attention with RoPE, straight from and to the fused q, k, v projection.
 *
 * Queries are taken TILE at a time and scores are held as [key][query], so the softmax runs down vectors,
 * and keys that no query of the tile can see are never touched.
 */
#include "vectors.h"

enum { TILE_ROWS = LANES == 8 ? 4 : 8, KEY_BLOCK = 64 };

/* GCC would load them again for every row, and the loads would set the pace. */
#ifdef __AVX__
#define IN_REGISTERS(a, b) __asm__("" : "+v"(a), "+v"(b))
#else
#define IN_REGISTERS(a, b)
#endif

typedef struct {
    const float *qkv;       /* [batch][length][heads + 2 kv_heads][dim] */
    const float *cos, *sin; /* [batch or 1][length][dim / 2] */
    const int32_t *first;   /* [batch][length]: the first key that each query sees; may be null */
    float *out, *log_sums;  /* [batch][length][heads][dim], [batch][heads][length] */
    float *scratch;         /* attention_scratch() floats for each thread */
    size batch, length, heads, kv_heads, dim, rope_stride;
} Attention;

size attention_scratch(size length, size dim) {
    size keys = round_up(length, TILE), wide = round_up(dim, TILE);
    return 4 * keys * wide + (keys + 2 * KEY_BLOCK) * TILE + 5 * TILE * wide;
}

/* c[rows][columns] (+)= a b, where a(i, k) = a[i * a_row + k * a_step], and b and c are `columns` wide. */
INLINE void product(float *c, const float *a, size a_row, size a_step, const float *b, size rows, size depth,
                    size columns, int add) {
    for (size j = 0; j < columns; j += TILE)
        for (size i = 0; i < rows; i += TILE_ROWS) {
            vec left[TILE_ROWS], right[TILE_ROWS];
            for (int r = 0; r < TILE_ROWS; r++) {
                left[r] = add ? AT(c + (i + r) * columns + j) : (vec){0};
                right[r] = add ? AT(c + (i + r) * columns + j + LANES) : (vec){0};
            }
#pragma GCC unroll 4
            for (size k = 0; k < depth; k++) {
                vec b_left = AT(b + k * columns + j), b_right = AT(b + k * columns + j + LANES);
                IN_REGISTERS(b_left, b_right);
                for (int r = 0; r < TILE_ROWS; r++) {
                    float factor = a[(i + r) * a_row + k * a_step];
                    left[r] += factor * b_left;
                    right[r] += factor * b_right;
                }
            }
            for (int r = 0; r < TILE_ROWS; r++) {
                AT(c + (i + r) * columns + j) = left[r];
                AT(c + (i + r) * columns + j + LANES) = right[r];
            }
        }
}

/* Turns one head's vector by its position's angles (back, where turn is -1) and scales it. */
INLINE void rotate(float *to, const float *from, const Attention *a, size b, size t, float turn, float scale) {
    size half = a->dim / 2, at = b * a->rope_stride + t * half;
    turn_pairs(to, from, a->cos + at, a->sin + at, half, turn, scale);
}

INLINE void transpose(float *to, const float *from, size dim, size wide) {
    for (size i = 0; i < dim; i++)
        for (int q = 0; q < TILE; q++) to[i * TILE + q] = from[q * wide + i];
}

INLINE size in_qkv(const Attention *a, size b, size t, size head) {
    return ((b * a->length + t) * (a->heads + 2 * a->kv_heads) + head) * a->dim;
}

INLINE size in_out(const Attention *a, size b, size t, size head) {
    return ((b * a->length + t) * a->heads + head) * a->dim;
}

static void gather_keys(const Attention *a, size b, size kv, float *k, float *v, size keys, size wide) {
    size filled = wide == a->dim ? a->length : 0;
    memset(k + filled * wide, 0, (keys - filled) * wide * sizeof(float));
    memset(v + filled * wide, 0, (keys - filled) * wide * sizeof(float));
    for (size t = 0; t < a->length; t++) {
        rotate(k + t * wide, a->qkv + in_qkv(a, b, t, a->heads + kv), a, b, t, 1, 1);
        copy(v + t * wide, a->qkv + in_qkv(a, b, t, a->heads + a->kv_heads + kv), a->dim, 1);
    }
}

/* Each query of a tile sees the keys from `first` to `last`. All of them see those from `open` to its start. */
typedef struct {
    int32_t first[TILE], last[TILE];
    size start, count, begin, open;
} Tile;

static Tile gather_queries(const Attention *a, size b, size head, size start, float *q, float *q_turned, size wide) {
    Tile tile = {.start = start, .count = least(TILE, a->length - start), .begin = start};
    memset(q, 0, TILE * wide * sizeof(float));
    for (size i = 0; i < TILE; i++) {
        size t = start + least(i, tile.count - 1), first = a->first ? a->first[b * a->length + t] : 0;
        tile.first[i] = first = first < 0 ? 0 : least(first, t);
        tile.last[i] = t;
        tile.begin = least(tile.begin, first / TILE_ROWS * TILE_ROWS);
        tile.open = first > tile.open ? first : tile.open;
        if (i < tile.count) rotate(q + i * wide, a->qkv + in_qkv(a, b, t, head), a, b, t, 1, 1 / sqrtf(a->dim));
    }
    transpose(q_turned, q, a->dim, wide);
    return tile;
}

INLINE vec masked(vec score, const Tile *tile, size key, int lane) {
    if (key >= tile->open && key <= tile->start) return score;
    ivec seen = (*(ivec *)(tile->first + lane) <= (int32_t)key) & (*(ivec *)(tile->last + lane) >= (int32_t)key);
    return pick(seen, score, splat(-INFINITY));
}

void attention_forward(const Attention *a, size threads) {
    size keys = round_up(a->length, TILE), wide = round_up(a->dim, TILE);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (size b = 0; b < a->batch; b++)
        for (size head = 0; head < a->heads; head++) {
            float *k = a->scratch + omp_get_thread_num() * attention_scratch(a->length, a->dim);
            float *v = k + keys * wide, *q = v + keys * wide, *q_turned = q + TILE * wide;
            float *mixed = q_turned + TILE * wide, *scores = mixed + TILE * wide, sums[TILE], tops[TILE];
            gather_keys(a, b, head / (a->heads / a->kv_heads), k, v, keys, wide);
            for (size start = 0; start < a->length; start += TILE) {
                Tile tile = gather_queries(a, b, head, start, q, q_turned, wide);
                size seen = start + TILE - tile.begin;
                product(scores, k + tile.begin * wide, wide, 1, q_turned, seen, a->dim, TILE, 0);
                for (int lane = 0; lane < TILE; lane += LANES) {
                    vec top = splat(-INFINITY), sum = {0};
                    for (size s = 0; s < seen; s++) {
                        float *score = scores + s * TILE + lane;
                        top = larger(AT(score) = masked(AT(score), &tile, tile.begin + s, lane), top);
                    }
                    for (size s = 0; s < seen; s++)
                        sum += AT(scores + s * TILE + lane) = exponential(AT(scores + s * TILE + lane) - top);
                    AT(sums + lane) = sum, AT(tops + lane) = top;
                }
                for (size s = 0; s < seen; s += KEY_BLOCK)
                    product(mixed, scores + s * TILE, 1, TILE, v + (tile.begin + s) * wide, TILE,
                            least(KEY_BLOCK, seen - s), wide, s > 0);
                for (size i = 0; i < tile.count; i++) {
                    copy(a->out + in_out(a, b, start + i, head), mixed + i * wide, a->dim, 1 / sums[i]);
                    a->log_sums[(b * a->heads + head) * a->length + start + i] = tops[i] + logf(sums[i]);
                }
            }
        }
}

void attention_backward(const Attention *a, const float *dout, float *dqkv, size threads) {
    size keys = round_up(a->length, TILE), wide = round_up(a->dim, TILE), group = a->heads / a->kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (size b = 0; b < a->batch; b++)
        for (size kv = 0; kv < a->kv_heads; kv++) {
            float *k = a->scratch + omp_get_thread_num() * attention_scratch(a->length, a->dim);
            float *v = k + keys * wide, *dk = v + keys * wide, *dv = dk + keys * wide, *q = dv + keys * wide;
            float *q_turned = q + TILE * wide, *d = q_turned + TILE * wide, *d_turned = d + TILE * wide;
            float *dq = d_turned + TILE * wide, *p = dq + TILE * wide, *dp = p + KEY_BLOCK * TILE;
            gather_keys(a, b, kv, k, v, keys, wide);
            memset(dk, 0, 2 * keys * wide * sizeof(float));
            for (size head = kv * group; head < (kv + 1) * group; head++)
                for (size start = 0; start < a->length; start += TILE) {
                    Tile tile = gather_queries(a, b, head, start, q, q_turned, wide);
                    float log_sums[TILE] = {0}, means[TILE] = {0};
                    memset(d, 0, TILE * wide * sizeof(float));
                    for (size i = 0; i < tile.count; i++) {
                        size at = in_out(a, b, start + i, head);
                        copy(d + i * wide, dout + at, a->dim, 1);
                        means[i] = dot(dout + at, a->out + at, a->dim);
                        log_sums[i] = a->log_sums[(b * a->heads + head) * a->length + start + i];
                    }
                    transpose(d_turned, d, a->dim, wide);
                    for (size key = tile.begin; key < start + TILE; key += KEY_BLOCK) {
                        size n = least(KEY_BLOCK, start + TILE - key), at = key * wide;
                        product(p, k + at, wide, 1, q_turned, n, a->dim, TILE, 0);
                        product(dp, v + at, wide, 1, d_turned, n, a->dim, TILE, 0);
                        for (size s = 0; s < n; s++)
                            for (int lane = 0; lane < TILE; lane += LANES) {
                                size i = s * TILE + lane;
                                AT(p + i) = exponential(masked(AT(p + i), &tile, key + s, lane) - AT(log_sums + lane));
                                AT(dp + i) = AT(p + i) * (AT(dp + i) - AT(means + lane));
                            }
                        product(dv + at, p, TILE, 1, d, n, TILE, wide, 1);
                        product(dk + at, dp, TILE, 1, q, n, TILE, wide, 1);
                        product(dq, dp, 1, TILE, k + at, TILE, n, wide, key > tile.begin);
                    }
                    for (size i = 0; i < tile.count; i++)
                        rotate(dqkv + in_qkv(a, b, start + i, head), dq + i * wide, a, b, start + i, -1,
                               1 / sqrtf(a->dim));
                }
            for (size t = 0; t < a->length; t++) {
                rotate(dqkv + in_qkv(a, b, t, a->heads + kv), dk + t * wide, a, b, t, -1, 1);
                copy(dqkv + in_qkv(a, b, t, a->heads + a->kv_heads + kv), dv + t * wide, a->dim, 1);
            }
        }
}
