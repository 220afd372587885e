/* Matrix products, for the processors on which torch's own reach little more than half of the peak.
 *
 * Both factors are copied into panels in the order in which a tile of ROWS x TILE results reads them. The threads
 * share one span of b's panels, and take bands of a's rows as they fall idle, so a slow core holds no other up.
 */
#include "vectors.h"

#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>

enum {
    ROWS = 6,
    LINE = 16,           /* floats in a line of the cache */
    SLOT = 8,            /* floats that a panel keeps for its ROWS at each depth */
    DEPTH = 256,         /* a panel of a stays in the first cache */
    NEAR = 48 * 1024,    /* floats of b that stay in the second */
    SPAN = 512 * 1024,   /* and in the third */
    BAND = 16 * ROWS,
};

typedef struct {
    float *at;
    size next, row, column; /* strides; one of the last two is 1 */
} Matrices;

/* c = alpha a b + beta plus, for `count` of each. c and plus lie row by row; plus may be c, or null. */
typedef struct {
    Matrices a, b, c, plus;
    size count, rows, columns, depth;
    double alpha, beta;
} Product;

static _Thread_local _Alignas(64) float span[SPAN];

INLINE void turn_square(float *to, const float *from, size stride) {
    for (int half = 0; half < 8; half += 4) {
        __m256 in[4];
        for (int i = 0; i < 4; i++) {
            __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * stride + half));
            in[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * stride + half), 1);
        }
        __m256 p = _mm256_unpacklo_ps(in[0], in[1]), q = _mm256_unpacklo_ps(in[2], in[3]);
        __m256 r = _mm256_unpackhi_ps(in[0], in[1]), s = _mm256_unpackhi_ps(in[2], in[3]);
        _mm256_storeu_ps(to + half * TILE, _mm256_shuffle_ps(p, q, 0x44));
        _mm256_storeu_ps(to + (half + 1) * TILE, _mm256_shuffle_ps(p, q, 0xee));
        _mm256_storeu_ps(to + (half + 2) * TILE, _mm256_shuffle_ps(r, s, 0x44));
        _mm256_storeu_ps(to + (half + 3) * TILE, _mm256_shuffle_ps(r, s, 0xee));
    }
}

/* [columns / TILE][depth][TILE], filled up with zeros. */
static void pack_right(float *to, const float *b, size row, size column, size depth, size columns) {
    size padded = round_up(depth, 4), whole = columns / TILE * TILE, done = column == 1 ? depth : depth / 8 * 8;
    if (column == 1)
        for (size k = 0; k < depth; k += 4) /* a few at a time, as the panels fall on the same lines of the cache */
            for (size j = 0; j < whole; j += TILE)
                for (size at = k; at < least(k + 4, depth); at++)
                    memcpy(to + j * padded + at * TILE, b + at * row + j, TILE * sizeof(float));
    else
        for (size j = 0; j < whole; j += 8)
            for (size k = 0; k < done; k += 8)
                turn_square(to + j / TILE * TILE * padded + j % TILE + k * TILE, b + j * column + k, column);
    for (size j = 0; j < columns; j += TILE)
        for (size k = j < whole ? done : 0; k < padded; k++)
            for (size i = 0; i < TILE; i++)
                to[j * padded + k * TILE + i] = k < depth && j + i < columns ? b[k * row + (j + i) * column] : 0;
}

enum { PANEL = SLOT * DEPTH + LINE }; /* the LINE keeps the panels off the same lines of the cache */

/* A panel is [ROWS][DEPTH] where a lies row by row, else [depth][SLOT]. */
static void pack_left(float *to, const float *a, size row, size column, size rows, size all_rows, size depth) {
    if (depth % 4) memset(to, 0, round_up(rows, ROWS) / ROWS * PANEL * sizeof(float));
    if (column == 1) {
        for (size i = 0; i < round_up(rows, ROWS); i++)
            memcpy(to + i / ROWS * PANEL + i % ROWS * DEPTH, a + least(i, rows - 1) * row, depth * sizeof(float));
        return;
    }
    for (size k = 0; k < depth; k++) {
        const float *from = a + k * column;
        float *slot = to + k * SLOT;
        size i = 0;
        for (size ahead = 0; ahead < rows; ahead += LINE) __builtin_prefetch(from + 8 * column + ahead);
        for (; i < rows && i + SLOT <= all_rows; i += ROWS, slot += PANEL) memcpy(slot, from + i, SLOT * sizeof(float));
        for (; i < rows; i += ROWS, slot += PANEL)
            for (size r = 0; r < ROWS; r++) slot[r] = from[least(i + r, rows - 1)];
    }
}

/* Lines of a's next block. Each tile asks for ROWS of them, so that they arrive before they are packed. */
typedef struct {
    const float *at;
    size line, tile; /* strides */
} Ahead;

INLINE Ahead ahead_of(const Product *p, size top, size row, size column, size k) {
    if (k + DEPTH >= p->depth || column >= DEPTH) return (Ahead){0};
    const float *block = p->a.at + top * p->a.row + (k + DEPTH) * p->a.column;
    if (p->a.column == 1) return (Ahead){block + row * p->a.row + column, p->a.row, TILE};
    return (Ahead){block + (row / ROWS * (DEPTH / TILE) + column / TILE) * p->a.column, LINE, p->a.column};
}

typedef struct {
    float *c;
    const float *plus;
    size c_row, plus_row;
    float alpha, beta;
    Ahead ahead;
} Target;

#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < ROWS; r++)

/* The inner loop needs 15 of 16 registers. Compilers spill some of them, and lose two thirds of the speed. */
#define FOR_ROWS(do, k) do(0, k) do(1, k) do(2, k) do(3, k) do(4, k) do(5, k)
#define SUMS(r) [l##r] "=&x"(left[r]), [r_##r] "=&x"(right[r])
#define CLEAR(r, k) "vxorps %x[l" #r "], %x[l" #r "], %x[l" #r "]; vxorps %x[r_" #r "], %x[r_" #r "], %x[r_" #r "];"
#define ADD(r, k)                                                    \
    "vbroadcastss " #r "*%c[row]+" #k "*%c[step](%[a]), %[f];"       \
    "vfmadd231ps %[bl], %[f], %[l" #r "]; vfmadd231ps %[br], %[f], %[r_" #r "];"
#define STEP(k) "vmovups 2*" #k "*%c[vec](%[b]), %[bl]; vmovups (2*" #k "+1)*%c[vec](%[b]), %[br];" FOR_ROWS(ADD, k)

/* One panel of a against `columns` columns of b. */
INLINE void strip(Target t, const float *a, size a_row, size a_step, const float *b, size rows, size columns, size depth) {
    for (size j = 0; j < columns; j += TILE) {
        EACH_ROW {
            __builtin_prefetch(t.c + r * t.c_row + j + TILE - 1, 1);
            if (t.plus) __builtin_prefetch(t.plus + r * t.plus_row + j + TILE - 1);
            if (t.ahead.at) __builtin_prefetch(t.ahead.at + r * t.ahead.line + j / TILE * t.ahead.tile, 0, 2);
        }
        vec left[ROWS], right[ROWS], b_left, b_right, factor;
        const float *factors = a;
        size steps = round_up(depth, 4) / 4;
        __asm__(FOR_ROWS(CLEAR, ) ".p2align 5\n1:" STEP(0) STEP(1) STEP(2) STEP(3)
                "add $4*%c[step], %[a]; add $8*%c[vec], %[b]; dec %[n]; jnz 1b"
                : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), [bl] "=&x"(b_left), [br] "=&x"(b_right),
                  [f] "=&x"(factor), [a] "+r"(factors), [b] "+r"(b), [n] "+r"(steps)
                : [row] "i"(4 * a_row), [step] "i"(4 * a_step), [vec] "i"(4 * LANES)
                : "cc", "memory");
        if (rows >= ROWS && j + TILE <= columns) {
            EACH_ROW {
                left[r] *= t.alpha, right[r] *= t.alpha;
                if (t.plus) {
                    left[r] += t.beta * AT(t.plus + r * t.plus_row + j);
                    right[r] += t.beta * AT(t.plus + r * t.plus_row + j + LANES);
                }
                AT(t.c + r * t.c_row + j) = left[r], AT(t.c + r * t.c_row + j + LANES) = right[r];
            }
            continue;
        }
        float edge[ROWS][TILE];
        EACH_ROW AT(edge[r]) = left[r] * t.alpha, AT(edge[r] + LANES) = right[r] * t.alpha;
        for (size r = 0; r < least(rows, ROWS); r++)
            for (size i = 0; i < least(columns - j, TILE); i++)
                t.c[r * t.c_row + j + i] = t.plus ? edge[r][i] + t.beta * t.plus[r * t.plus_row + j + i] : edge[r][i];
    }
}

static void band(const Product *p, const float *b, size top, size rows, size start, size columns, size k) {
    _Alignas(64) float a[BAND / ROWS * PANEL];
    size depth = least(DEPTH, p->depth - k), near = NEAR / depth / TILE * TILE;
    Matrices plus = k ? p->c : p->plus;
    pack_left(a, p->a.at + top * p->a.row + k * p->a.column, p->a.row, p->a.column, rows, p->rows - top, depth);
    depth = round_up(depth, 4);
    for (size j = 0; j < columns; j += near)
        for (size i = 0; i < rows; i += ROWS) {
            Target t = {p->c.at + (top + i) * p->c.row + start + j, plus.at ? plus.at + (top + i) * plus.row + start + j : 0,
                        p->c.row, plus.row, p->alpha, k ? 1 : p->beta, ahead_of(p, top, i, j, k)};
            size some = least(near, columns - j);
            if (p->a.column == 1) strip(t, a + i / ROWS * PANEL, DEPTH, 1, b + j * depth, rows - i, some, depth);
            else strip(t, a + i / ROWS * PANEL, 1, SLOT, b + j * depth, rows - i, some, depth);
        }
}

static void one_product(Product one, size index, size threads) {
    float *packed = span;
    const Product *p = &one;
    one.a.at += index * one.a.next, one.b.at += index * one.b.next, one.c.at += index * one.c.next;
    if (one.plus.at) one.plus.at += index * one.plus.next;
    size wide = least(round_up(p->columns, TILE), SPAN / DEPTH), deep = SPAN / wide / DEPTH * DEPTH;
    size piece = least(256, round_up(wide / threads + 1, TILE));
    size tall = threads == 1 ? BAND : least(BAND, round_up(p->rows / (8 * threads) + 1, 2 * ROWS));
#pragma omp parallel num_threads(threads)
    for (size start = 0; start < p->columns; start += wide)
        for (size first = 0; first < p->depth; first += deep) {
            size columns = least(wide, p->columns - start), end = least(first + deep, p->depth);
#pragma omp for collapse(2)
            for (size k = first; k < end; k += DEPTH)
                for (size j = 0; j < columns; j += piece) {
                    size depth = least(DEPTH, end - k);
                    pack_right(packed + (k - first) * wide + j * round_up(depth, 4), p->b.at + k * p->b.row + (start + j) * p->b.column,
                               p->b.row, p->b.column, depth, least(piece, columns - j));
                }
#pragma omp for schedule(dynamic)
            for (size top = 0; top < p->rows; top += tall)
                for (size k = first; k < end; k += DEPTH)
                    band(p, packed + (k - first) * wide, top, least(tall, p->rows - top), start, columns, k);
        }
}

void products(const Product *all, size threads) {
    if (all->count < 2 * threads) {
        for (size i = 0; i < all->count; i++) one_product(*all, i, threads);
        return;
    }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size i = 0; i < all->count; i++) one_product(*all, i, 1);
}
#endif
