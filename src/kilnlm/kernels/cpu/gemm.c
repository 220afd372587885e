/* Single-precision GEMM, for the processors on which torch's own reaches little more than half of the peak.
 *
 * It follows Goto and van de Geijn ("Anatomy of High-Performance Matrix Multiplication", 2008) and BLIS, and uses
 * their names. Blocks of A and B that fit the CPU caches are packed into panels, in the order in which a micro-kernel
 * reads them. The micro-kernel keeps an MR x NR tile of C in registers while it runs along the depth.
 *
 * The threads share one packed block of B, and take blocks of C as they fall idle, so a slow core holds no other
 * up. The depth is never divided among threads, so their number changes no bit of the result.
 */
#include "simd.h"

#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>

enum {
    MR = 6,                    /* with NR, 12 accumulators; two vectors of B and one of A make 15 of 16 registers */
    NR = 2 * LANES,
    KC = 256,                  /* the depth of a panel: one of A stays in the L1 cache */
    MC = 16 * MR,              /* rows of A that are packed at a time */
    L2_FLOATS = 48 * 1024,     /* of packed B, which stay in the L2 cache while A's panels pass over them */
    L3_FLOATS = 512 * 1024,    /* of packed B in all, which stay in the L3 cache */
    CACHE_LINE = 16,           /* in floats */
    PADDED_MR = 8,             /* so that MR values of a column-major A are packed by one vector copy */
    A_PANEL = PADDED_MR * KC + CACHE_LINE, /* the extra line keeps the panels off the same cache sets */
    UNROLL = 4,                /* of the micro-kernel's loop; packed depths are padded with zeros to a multiple */
    PREFETCH_COLUMNS = 8,      /* how far ahead of its packing a column-major A is fetched */
    MAX_PACKING_COLUMNS = 256, /* of B, in one thread's task */
    TASKS_PER_THREAD = 8,      /* blocks of rows, so that the threads finish at about the same time */
    MIN_TASKS_PER_THREAD = 2,  /* where the rows give fewer, the columns are divided too */
};

/* A batch of matrices. Either row_stride or column_stride is 1. */
typedef struct {
    float *data;
    size batch_stride, row_stride, column_stride;
} Operand;

/* c = alpha a b + beta addend, where a is m x k and b is k x n. c and addend are row-major; addend may be c, or null. */
typedef struct {
    Operand a, b, c, addend;
    size batch, m, n, k;
    double alpha, beta;
} Gemm;

static _Thread_local _Alignas(64) float packed_b_buffer[L3_FLOATS];

/* Transposes 8 x 8 floats into rows that are NR apart. */
INLINE void transpose_8x8(float *to, const float *from, size stride) {
    for (int half = 0; half < 8; half += 4) {
        __m256 in[4];
        for (int i = 0; i < 4; i++) {
            __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * stride + half));
            in[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * stride + half), 1);
        }
        __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]), low23 = _mm256_unpacklo_ps(in[2], in[3]);
        __m256 high01 = _mm256_unpackhi_ps(in[0], in[1]), high23 = _mm256_unpackhi_ps(in[2], in[3]);
        _mm256_storeu_ps(to + half * NR, _mm256_shuffle_ps(low01, low23, _MM_SHUFFLE(1, 0, 1, 0)));
        _mm256_storeu_ps(to + (half + 1) * NR, _mm256_shuffle_ps(low01, low23, _MM_SHUFFLE(3, 2, 3, 2)));
        _mm256_storeu_ps(to + (half + 2) * NR, _mm256_shuffle_ps(high01, high23, _MM_SHUFFLE(1, 0, 1, 0)));
        _mm256_storeu_ps(to + (half + 3) * NR, _mm256_shuffle_ps(high01, high23, _MM_SHUFFLE(3, 2, 3, 2)));
    }
}

/* Packs a block of B as [columns / NR][padded_depth][NR], padded with zeros. */
static void pack_b(float *to, const float *b, size row_stride, size column_stride, size depth, size columns) {
    size padded_depth = round_up(depth, UNROLL);
    size whole_columns = columns / NR * NR;
    size whole_depth = column_stride == 1 ? depth : depth / 8 * 8;
    if (column_stride == 1)
        for (size k = 0; k < depth; k += 4) /* a few rows at a time, as the panels fall on the same cache sets */
            for (size j = 0; j < whole_columns; j += NR)
                for (size row = k; row < min_size(k + 4, depth); row++)
                    memcpy(to + j * padded_depth + row * NR, b + row * row_stride + j, NR * sizeof(float));
    else
        for (size j = 0; j < whole_columns; j += 8)
            for (size k = 0; k < whole_depth; k += 8)
                transpose_8x8(to + j / NR * NR * padded_depth + j % NR + k * NR, b + j * column_stride + k,
                              column_stride);
    /* The edges, and the padding. */
    for (size j = 0; j < columns; j += NR)
        for (size k = j < whole_columns ? whole_depth : 0; k < padded_depth; k++)
            for (size i = 0; i < NR; i++)
                to[j * padded_depth + k * NR + i] =
                    k < depth && j + i < columns ? b[k * row_stride + (j + i) * column_stride] : 0;
}

/* Packs a block of A into panels of MR rows: [MR][KC] if A is row-major, else [depth][PADDED_MR].
 * So A is never transposed. A short last panel repeats its last row. No more than `readable_rows` are read.
 */
static void pack_a(float *to, const float *a, size row_stride, size column_stride, size rows, size readable_rows,
                   size depth) {
    if (depth % UNROLL) memset(to, 0, round_up(rows, MR) / MR * A_PANEL * sizeof(float));
    if (column_stride == 1) {
        for (size i = 0; i < round_up(rows, MR); i++)
            memcpy(to + i / MR * A_PANEL + i % MR * KC, a + min_size(i, rows - 1) * row_stride, depth * sizeof(float));
        return;
    }
    for (size k = 0; k < depth; k++) {
        const float *column = a + k * column_stride;
        float *packed = to + k * PADDED_MR;
        size i = 0;
        for (size line = 0; line < rows; line += CACHE_LINE)
            __builtin_prefetch(column + PREFETCH_COLUMNS * column_stride + line);
        for (; i < rows && i + PADDED_MR <= readable_rows; i += MR, packed += A_PANEL)
            memcpy(packed, column + i, PADDED_MR * sizeof(float));
        for (; i < rows; i += MR, packed += A_PANEL)
            for (size r = 0; r < MR; r++) packed[r] = column[min_size(i + r, rows - 1)];
    }
}

/* Cache lines of A's next block. Each tile of C prefetches MR of them, so that they arrive before they are packed. */
typedef struct {
    const float *data; /* null for none */
    size line_stride, tile_stride;
} Prefetch;

INLINE Prefetch next_a_block(const Gemm *g, size first_row, size row, size column, size k) {
    if (k + KC >= g->k || column >= KC) return (Prefetch){0};
    const float *block = g->a.data + first_row * g->a.row_stride + (k + KC) * g->a.column_stride;
    if (g->a.column_stride == 1) return (Prefetch){block + row * g->a.row_stride + column, g->a.row_stride, NR};
    size tile = row / MR * (KC / NR) + column / NR;
    return (Prefetch){block + tile * g->a.column_stride, CACHE_LINE, g->a.column_stride};
}

/* Where the micro-kernel's tiles go, and what is added to them. */
typedef struct {
    float *c;
    const float *addend;
    size c_stride, plus_stride;
    float alpha, beta;
    Prefetch next_a;
} Epilogue;

#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < MR; r++)

/* The inner loop is assembly: compilers spill some of its 15 registers, and lose two thirds of the speed.
 * One step loads a row of B's panel, and for each of the MR rows broadcasts a value of A and makes two FMAs.
 */
#define FOR_ROWS(do, k) do(0, k) do(1, k) do(2, k) do(3, k) do(4, k) do(5, k)
#define ACCUMULATORS(r) [l##r] "=&x"(left[r]), [r_##r] "=&x"(right[r])
#define CLEAR(r, k) "vxorps %x[l" #r "], %x[l" #r "], %x[l" #r "]; vxorps %x[r_" #r "], %x[r_" #r "], %x[r_" #r "];"
#define FMA(r, k)                                              \
    "vbroadcastss " #r "*%c[row]+" #k "*%c[step](%[a]), %[f];" \
    "vfmadd231ps %[bl], %[f], %[l" #r "]; vfmadd231ps %[br], %[f], %[r_" #r "];"
#define STEP(k) "vmovups 2*" #k "*%c[vec](%[b]), %[bl]; vmovups (2*" #k "+1)*%c[vec](%[b]), %[br];" FOR_ROWS(FMA, k)

/* One panel of A against `columns` columns of packed B, an MR x NR tile at a time. A's strides must be constants. */
INLINE void micro_kernel(Epilogue e, const float *a, size a_row_stride, size a_depth_stride, const float *b, size rows,
                         size columns, size depth) {
    for (size j = 0; j < columns; j += NR) {
        EACH_ROW {
            __builtin_prefetch(e.c + r * e.c_stride + j + NR - 1, 1);
            if (e.addend) __builtin_prefetch(e.addend + r * e.plus_stride + j + NR - 1);
            if (e.next_a.data)
                __builtin_prefetch(e.next_a.data + r * e.next_a.line_stride + j / NR * e.next_a.tile_stride, 0, 2);
        }
        vec left[MR], right[MR], b_left, b_right, factor;
        const float *a_cursor = a;
        size iterations = round_up(depth, UNROLL) / UNROLL;
        __asm__(FOR_ROWS(CLEAR, ) ".p2align 5\n1:" STEP(0) STEP(1) STEP(2) STEP(3)
                "add $4*%c[step], %[a]; add $8*%c[vec], %[b]; dec %[n]; jnz 1b"
                : ACCUMULATORS(0), ACCUMULATORS(1), ACCUMULATORS(2), ACCUMULATORS(3), ACCUMULATORS(4), ACCUMULATORS(5),
                  [bl] "=&x"(b_left), [br] "=&x"(b_right), [f] "=&x"(factor),
                  [a] "+r"(a_cursor), [b] "+r"(b), [n] "+r"(iterations) /* b ends at its next panel */
                : [row] "i"(4 * a_row_stride), [step] "i"(4 * a_depth_stride), [vec] "i"(4 * LANES) /* in bytes */
                : "cc", "memory");
        if (rows >= MR && j + NR <= columns) {
            EACH_ROW {
                left[r] *= e.alpha;
                right[r] *= e.alpha;
                if (e.addend) {
                    left[r] += e.beta * VEC(e.addend + r * e.plus_stride + j);
                    right[r] += e.beta * VEC(e.addend + r * e.plus_stride + j + LANES);
                }
                VEC(e.c + r * e.c_stride + j) = left[r];
                VEC(e.c + r * e.c_stride + j + LANES) = right[r];
            }
            continue;
        }
        /* A tile that overhangs the edge of C is written a float at a time. */
        float edge[MR][NR];
        EACH_ROW {
            VEC(edge[r]) = left[r] * e.alpha;
            VEC(edge[r] + LANES) = right[r] * e.alpha;
        }
        for (size r = 0; r < min_size(rows, MR); r++)
            for (size i = 0; i < min_size(columns - j, NR); i++)
                e.c[r * e.c_stride + j + i] =
                    e.addend ? edge[r][i] + e.beta * e.addend[r * e.plus_stride + j + i] : edge[r][i];
    }
}

/* Packs a block of A at depth k, and multiplies it by packed B. Past depth 0, it adds to what C holds. */
static void macro_kernel(const Gemm *g, const float *packed_b, size first_row, size rows, size first_column,
                         size columns, size k) {
    _Alignas(64) float packed_a[MC / MR * A_PANEL];
    size depth = min_size(KC, g->k - k);
    size l2_columns = L2_FLOATS / depth / NR * NR;
    Operand addend = k ? g->c : g->addend;
    pack_a(packed_a, g->a.data + first_row * g->a.row_stride + k * g->a.column_stride, g->a.row_stride,
           g->a.column_stride, rows, g->m - first_row, depth);
    depth = round_up(depth, UNROLL);
    for (size j = 0; j < columns; j += l2_columns)
        for (size i = 0; i < rows; i += MR) {
            Epilogue e = {
                .c = g->c.data + (first_row + i) * g->c.row_stride + first_column + j,
                .addend = addend.data ? addend.data + (first_row + i) * addend.row_stride + first_column + j : 0,
                .c_stride = g->c.row_stride,
                .plus_stride = addend.row_stride,
                .alpha = g->alpha,
                .beta = k ? 1 : g->beta,
                .next_a = next_a_block(g, first_row, i, j, k),
            };
            size count = min_size(l2_columns, columns - j);
            if (g->a.column_stride == 1)
                micro_kernel(e, packed_a + i / MR * A_PANEL, KC, 1, packed_b + j * depth, rows - i, count, depth);
            else
                micro_kernel(e, packed_a + i / MR * A_PANEL, 1, PADDED_MR, packed_b + j * depth, rows - i, count,
                             depth);
        }
}

/* The matrices at `index` in the batch. Returns the tasks into which a block of B is divided. */
static size single_gemm(Gemm gemm, size index, size threads) {
    float *packed_b = packed_b_buffer; /* the calling thread's, which its team shares */
    const Gemm *g = &gemm;
    gemm.a.data += index * gemm.a.batch_stride;
    gemm.b.data += index * gemm.b.batch_stride;
    gemm.c.data += index * gemm.c.batch_stride;
    if (gemm.addend.data) gemm.addend.data += index * gemm.addend.batch_stride;
    /* The block of B that is packed at a time. A narrow one is several KC deep, so the threads meet less often. */
    size nc = min_size(round_up(g->n, NR), L3_FLOATS / KC);
    size block_depth = L3_FLOATS / nc / KC * KC;
    size packing_columns = min_size(MAX_PACKING_COLUMNS, round_up(nc / threads + 1, NR));
    size task_rows = threads == 1 ? MC : min_size(MC, round_up(g->m / (TASKS_PER_THREAD * threads) + 1, 2 * MR));
    size row_tasks = ceil_div(g->m, task_rows);
    size column_tasks = threads == 1 ? 1 : ceil_div(MIN_TASKS_PER_THREAD * threads, row_tasks);
    size task_columns = round_up(ceil_div(nc, column_tasks), NR);
#pragma omp parallel num_threads(threads)
    for (size first_column = 0; first_column < g->n; first_column += nc)
        for (size first_k = 0; first_k < g->k; first_k += block_depth) {
            size columns = min_size(nc, g->n - first_column);
            size end_k = min_size(first_k + block_depth, g->k);
#pragma omp for collapse(2)
            for (size k = first_k; k < end_k; k += KC)
                for (size j = 0; j < columns; j += packing_columns) {
                    size depth = min_size(KC, end_k - k);
                    pack_b(packed_b + (k - first_k) * nc + j * round_up(depth, UNROLL),
                           g->b.data + k * g->b.row_stride + (first_column + j) * g->b.column_stride,
                           g->b.row_stride, g->b.column_stride, depth, min_size(packing_columns, columns - j));
                }
#pragma omp for collapse(2) schedule(dynamic)
            for (size row = 0; row < g->m; row += task_rows)
                for (size j = 0; j < columns; j += task_columns)
                    for (size k = first_k; k < end_k; k += KC) {
                        size padded_depth = round_up(min_size(KC, end_k - k), UNROLL);
                        macro_kernel(g, packed_b + (k - first_k) * nc + j * padded_depth, row,
                                     min_size(task_rows, g->m - row), first_column + j,
                                     min_size(task_columns, columns - j), k);
                    }
        }
    return row_tasks * ceil_div(nc, task_columns);
}

/* Where the batch divides well, each thread takes whole matrices, and so never waits for another.
 * Returns the tasks that can run at the same time.
 */
size batched_gemm(const Gemm *gemm, size threads) {
    if (gemm->batch < MIN_TASKS_PER_THREAD * threads && gemm->batch != threads) {
        size tasks = 0;
        for (size i = 0; i < gemm->batch; i++) tasks = single_gemm(*gemm, i, threads);
        return tasks;
    }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size i = 0; i < gemm->batch; i++) single_gemm(*gemm, i, 1);
    return gemm->batch;
}
#endif
