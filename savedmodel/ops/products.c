/* Float32 matrix products whose left side is any strided view, such as the windows of a convolution.
 *
 * BLAS needs those windows copied into a matrix first, and its threads wait for each other by spinning, which
 * is many times slower on a busy machine. Here each task owns a part of the output, and waits for no other.
 */
#include "op_kernels.h"

/* A block's part of `b` stays in the second-level cache, and one tile's rows of `a` in the first. */
#define BLOCK_ROWS 288 /* a multiple of each ROWS */
#define BLOCK_DEPTH 256
#define BLOCK_COLUMNS 64
/* Packing a `b` that is in the cache does not pay for a few rows, as in a recurrent layer's step. */
#define FEW_ROWS 32
#define CACHED_FLOATS (1 << 18)

typedef struct {
    const float *rows[BLOCK_ROWS];   /* where each row of `a` starts; the last one is repeated to the end */
    Py_ssize_t offsets[BLOCK_DEPTH]; /* where each element lies in a row of `a` */
    const float *b;
    float *out;
    Py_ssize_t b_row_step, b_column_step, out_step;
    int row_count, depth, columns;
    bool adds; /* the output holds the sums of earlier blocks */
    bool packs; /* or else `b` is read where it lies */
} Block;

typedef void MultiplyBlock(const Block *block);

#ifdef __x86_64__
#define TARGET FOR_AVX2
#define NAMED(name) name##_avx2
#define LANES 8
#define ROWS 6
#include "product_tiles.h"

#define TARGET __attribute__((target("avx512f")))
#define NAMED(name) name##_avx512
#define LANES 16
#define ROWS 8
#include "product_tiles.h"

static MultiplyBlock *choose_kernel(void) {
    if (!uses_avx2()) return NULL;
    return strcmp(core->kernels_in_use(), "AVX-512") ? multiply_block_avx2 : multiply_block_avx512;
}
#else
static MultiplyBlock *choose_kernel(void) { return NULL; }
#endif

/* Neighbouring axes of an array, counted through as one. */
typedef struct {
    const Py_ssize_t *shape, *strides;
    int count;
    Py_ssize_t size;
} Axes;

static Axes axes_of(const Py_buffer *view, int first, int end) {
    Axes axes = {view->shape + first, view->strides + first, end - first, 1};
    for (int n = 0; n < axes.count; n++) axes.size *= axes.shape[n];
    return axes;
}

/* The offsets, in floats, of `count` elements from number `first` on. */
static void find_offsets(const Axes *axes, Py_ssize_t first, int count, Py_ssize_t *offsets) {
    int last = axes->count - 1;
    for (int n = 0; n < count;) {
        Py_ssize_t offset = 0, rest = first + n;
        for (int axis = last; axis >= 0; rest /= axes->shape[axis--]) offset += rest % axes->shape[axis] * axes->strides[axis];
        Py_ssize_t run = last < 0 ? 1 : axes->shape[last] - (first + n) % axes->shape[last], step = last < 0 ? 0 : axes->strides[last];
        for (; run-- && n < count; offset += step) offsets[n++] = offset / (Py_ssize_t)sizeof(float);
    }
}

typedef struct {
    MultiplyBlock *multiply_block;
    const float *a, *b;
    float *out;
    Axes a_batch, b_batch, rows, depth;
    Py_ssize_t columns, b_row_step, b_column_step;
    Py_ssize_t task_rows, task_columns, tasks_down, tasks_across;
} Product;

static void multiply_part(const void *context, Py_ssize_t index) {
    const Product *p = context;
    Py_ssize_t left = index % p->tasks_across * p->task_columns, right = Py_MIN(left + p->task_columns, p->columns);
    Py_ssize_t top = index / p->tasks_across % p->tasks_down * p->task_rows, matrix = index / p->tasks_across / p->tasks_down;
    Block block = {.b_row_step = p->b_row_step, .b_column_step = p->b_column_step, .out_step = p->columns};
    block.row_count = Py_MIN(p->task_rows, p->rows.size - top);
    block.packs = p->b_column_step != 1 || p->rows.size > FEW_ROWS || p->depth.size * p->columns > CACHED_FLOATS;

    Py_ssize_t a_start, b_start, row_starts[BLOCK_ROWS];
    find_offsets(&p->a_batch, matrix, 1, &a_start);
    find_offsets(&p->b_batch, matrix, 1, &b_start);
    find_offsets(&p->rows, top, block.row_count, row_starts);
    for (int n = 0; n < BLOCK_ROWS; n++) block.rows[n] = p->a + a_start + row_starts[Py_MIN(n, block.row_count - 1)];

    for (Py_ssize_t k = 0; k < p->depth.size; k += BLOCK_DEPTH) {
        block.depth = Py_MIN(BLOCK_DEPTH, p->depth.size - k);
        block.adds = k > 0;
        find_offsets(&p->depth, k, block.depth, block.offsets);
        for (Py_ssize_t column = left; column < right; column += BLOCK_COLUMNS) {
            block.columns = Py_MIN(BLOCK_COLUMNS, right - column);
            block.b = p->b + b_start + k * p->b_row_step + column * p->b_column_step;
            block.out = p->out + (matrix * p->rows.size + top) * p->columns + column;
            p->multiply_block(&block);
        }
    }
}

/* Cuts the rows evenly, and then the columns, until each thread has a few tasks. */
static Py_ssize_t divide_into_tasks(Product *p, int threads) {
    p->task_rows = divide_up(divide_up(p->rows.size, divide_up(p->rows.size, BLOCK_ROWS)), 24) * 24;
    p->tasks_down = divide_up(p->rows.size, p->task_rows);
    Py_ssize_t wanted_across = divide_up(8 * Py_MAX(threads, 1), p->a_batch.size * p->tasks_down);
    p->task_columns = divide_up(p->columns, wanted_across * BLOCK_COLUMNS) * BLOCK_COLUMNS;
    p->tasks_across = divide_up(p->columns, p->task_columns);
    return p->a_batch.size * p->tasks_down * p->tasks_across;
}

static bool multiply(const Py_buffer *views, int threads) {
    const Py_buffer *out = &views[0], *a = &views[1], *b = &views[2];
    int batch_end = b->ndim - 2, rows_end = out->ndim - 1;
    if (!choose_kernel() || !hold_floats(views, 3) || batch_end < 0 || rows_end < batch_end || a->ndim < rows_end) return false;
    Product p = {
        .multiply_block = choose_kernel(), .a = a->buf, .b = b->buf, .out = out->buf,
        .a_batch = axes_of(a, 0, batch_end), .b_batch = axes_of(b, 0, batch_end),
        .rows = axes_of(a, batch_end, rows_end), .depth = axes_of(a, rows_end, a->ndim),
        .columns = b->shape[batch_end + 1],
        .b_row_step = b->strides[batch_end] / (Py_ssize_t)sizeof(float),
        .b_column_step = b->strides[batch_end + 1] / (Py_ssize_t)sizeof(float),
    };
    if (memcmp(a->shape, out->shape, rows_end * sizeof *a->shape) || memcmp(a->shape, b->shape, batch_end * sizeof *a->shape)) return false;
    if (p.depth.size != b->shape[batch_end] || p.columns != out->shape[rows_end]) return false;
    run_tasks(multiply_part, &p, divide_into_tasks(&p, threads), threads);
    return true;
}

PyObject *multiply_matrices(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    Py_buffer views[3];
    short threads;
    if (!PyArg_ParseTuple(args, "hOOO", &threads, &arrays[0], &arrays[1], &arrays[2]) || !hold_buffers(arrays, views, 3)) return NULL;
    bool is_done = multiply(views, threads);
    release_buffers(views, 3);
    return PyBool_FromLong(is_done);
}
