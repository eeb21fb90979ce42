/* Runs several elementwise ops in one pass over memory.
 *
 * The output is cut into tiles that fit in the first-level cache. Each input's share of a tile is found, with
 * NumPy's broadcasting, and then each term of the expression is one short loop.
 */
#include "float_functions.h"

#define TILE 512      /* floats */
#define TASK_TILES 32
#define MOST_VALUES 32 /* inputs and terms together */
#define MOST_AXES 8

/* In the order of `_OPCODES` in fused.py. */
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, NEGATE, SQUARE, RELU, RELU6, SIGMOID, TANH, ERF, ERFC, OPCODE_COUNT };

/* `first` and `second` number the values: the inputs, and then the terms. */
typedef struct {
    uint8_t opcode, first, second;
} Term;

typedef struct {
    const float *data;
    Py_ssize_t strides[MOST_AXES]; /* in floats, and 0 along an axis that is broadcast */
    bool is_flat;                  /* it lies as the output does */
    bool repeats;                  /* every tile sees the same floats */
} Input;

typedef struct {
    const Term *terms;
    int term_count, input_count, axes;
    Input inputs[MOST_VALUES];
    Py_ssize_t shape[MOST_AXES];
    Py_ssize_t row_count, tile_rows, tiles_across, tile_count;
    float *out;
} Expression;

#define EACH(value)                                  \
    _Pragma("GCC ivdep") for (int i = 0; i < count; i++) { \
        float x = xs[i], y = ys[i];                  \
        (void)y;                                     \
        out[i] = (value);                            \
    }                                                \
    break

/* `out` may be the very same floats as `xs` or `ys`. */
INLINE void apply(int opcode, float *out, const float *xs, const float *ys, int count) {
    switch (opcode) {
    case ADD: EACH(x + y);
    case SUBTRACT: EACH(x - y);
    case MULTIPLY: EACH(x * y);
    case DIVIDE: EACH(x / y);
    case MAXIMUM: EACH((x > y) | (x != x) ? x : y);
    case MINIMUM: EACH((x < y) | (x != x) ? x : y);
    case SQUARED_DIFFERENCE: EACH((x - y) * (x - y));
    case NEGATE: EACH(-x);
    case SQUARE: EACH(x * x);
    case RELU: EACH(x < 0 ? 0 : x);
    case RELU6: EACH(x < 0 ? 0 : x > 6 ? 6 : x);
    case SIGMOID: EACH(sigmoid(x));
    case TANH: EACH(hyperbolic_tangent(x));
    case ERF: EACH(error_function(x));
    case ERFC: EACH(complementary_error(x));
    }
}

/* Where a row of the output starts in an input. A row runs along the last axis. */
INLINE const float *row_of(const Expression *e, const Input *input, Py_ssize_t row) {
    const float *start = input->data;
    for (int axis = e->axes - 2; axis > 0; row /= e->shape[axis--]) start += row % e->shape[axis] * input->strides[axis];
    return start + row * input->strides[0];
}

/* An input's floats for `rows` rows of `width`, from `row` and `column` on: in place, or else copied to `scratch`. */
INLINE const float *gather(const Expression *e, const Input *input, Py_ssize_t row, Py_ssize_t column, int rows, int width, float *scratch) {
    Py_ssize_t step = input->strides[e->axes - 1];
    if (rows == 1 && step == 1) return row_of(e, input, row) + column;
    for (float *to = scratch; rows--; to += width) {
        const float *from = row_of(e, input, row++) + column * step, first = *from;
        if (step == 0) for (int i = 0; i < width; i++) to[i] = first;
        else if (step == 1) memcpy(to, from, width * sizeof *to);
        else for (int i = 0; i < width; i++) to[i] = from[i * step];
    }
    return scratch;
}

/* A tile is some whole rows, or a piece of one long row. */
static void divide_into_tiles(Expression *e, Py_ssize_t size) {
    Py_ssize_t length = e->shape[e->axes - 1];
    e->row_count = size / length;
    e->tile_rows = Py_MIN(Py_MAX(TILE / length, 1), e->row_count);
    e->tiles_across = divide_up(length, TILE);
    e->tile_count = divide_up(e->row_count, e->tile_rows) * e->tiles_across;
}

INLINE void evaluate(const Expression *e, Py_ssize_t task) {
    _Alignas(64) float scratch[MOST_VALUES][TILE];
    const float *values[MOST_VALUES];
    Py_ssize_t length = e->shape[e->axes - 1];
    for (int n = 0; n < e->input_count; n++)
        if (e->inputs[n].repeats) values[n] = gather(e, &e->inputs[n], 0, 0, e->tile_rows, Py_MIN(TILE, length), scratch[n]);
    for (Py_ssize_t tile = task * TASK_TILES; tile < Py_MIN((task + 1) * TASK_TILES, e->tile_count); tile++) {
        Py_ssize_t row = tile / e->tiles_across * e->tile_rows, column = tile % e->tiles_across * TILE, offset = row * length + column;
        int rows = Py_MIN(e->tile_rows, e->row_count - row), width = Py_MIN(TILE, length - column);
        for (int n = 0; n < e->input_count; n++) {
            const Input *input = &e->inputs[n];
            if (input->is_flat) values[n] = input->data + offset;
            else if (!input->repeats) values[n] = gather(e, input, row, column, rows, width, scratch[n]);
        }
        for (int n = 0; n < e->term_count; n++) {
            Term term = e->terms[n];
            float *result = n == e->term_count - 1 ? e->out + offset : scratch[n + e->input_count];
            apply(term.opcode, result, values[term.first], values[term.second], rows * width);
            values[n + e->input_count] = result;
        }
    }
}

static void evaluate_plain(const void *expression, Py_ssize_t task) { evaluate(expression, task); }
FOR_AVX2 static void evaluate_avx2(const void *expression, Py_ssize_t task) { evaluate(expression, task); }

/* Whether an input broadcasts to the output's shape. If so, this sets its strides. */
static bool broadcast(Input *input, const Py_buffer *view, const Py_buffer *out) {
    if (view->ndim > out->ndim) return false;
    *input = (Input){.data = view->buf};
    for (int axis = 0, missing = out->ndim - view->ndim; axis < view->ndim; axis++) {
        if (view->shape[axis] == 1) continue;
        if (view->shape[axis] != out->shape[missing + axis]) return false;
        input->strides[missing + axis] = view->strides[axis] / (Py_ssize_t)sizeof(float);
    }
    return true;
}

/* Joins neighbouring axes that every input steps through as one, so that rows are long. At least two remain. */
static void join_axes(Expression *e, const Py_buffer *out) {
    Py_ssize_t strides[MOST_VALUES][MOST_AXES];
    for (int n = 0; n < e->input_count; n++) {
        memcpy(strides[n], e->inputs[n].strides, sizeof strides[n]);
        memset(e->inputs[n].strides, 0, sizeof strides[n]);
    }
    int last = 1;
    e->shape[0] = e->shape[1] = 1;
    for (int axis = 0; axis < out->ndim; axis++) {
        if (out->shape[axis] == 1) continue;
        bool joins = true;
        for (int n = 0; n < e->input_count; n++) joins &= e->inputs[n].strides[last] == strides[n][axis] * out->shape[axis];
        if (!joins && e->shape[last] > 1) e->shape[++last] = 1;
        e->shape[last] *= out->shape[axis];
        for (int n = 0; n < e->input_count; n++) e->inputs[n].strides[last] = strides[n][axis];
    }
    e->axes = last + 1;
}

static void classify(const Expression *e, Input *input) {
    int last = e->axes - 1;
    input->is_flat = true;
    input->repeats = e->shape[last] <= TILE || input->strides[last] == 0;
    Py_ssize_t flat_stride = 1;
    for (int axis = last; axis > 0; flat_stride *= e->shape[axis--]) {
        input->is_flat &= input->strides[axis] == flat_stride;
        input->repeats &= axis == last || input->strides[axis] == 0;
    }
}

static bool has_valid_terms(const Expression *e) {
    for (int n = 0; n < e->term_count; n++) {
        Term term = e->terms[n];
        if (term.opcode >= OPCODE_COUNT || Py_MAX(term.first, term.second) >= e->input_count + n) return false;
    }
    return e->term_count > 0 && e->input_count + e->term_count <= MOST_VALUES;
}

/* Evaluates into views[0]. False, with nothing written, if the inputs that follow it do not suit this kernel. */
static bool run(Expression *e, const Py_buffer *views, int threads) {
    if (!hold_floats(views, e->input_count + 1) || views->ndim >= MOST_AXES) return false;
    for (int n = 0; n < e->input_count; n++)
        if (!broadcast(&e->inputs[n], &views[n + 1], views)) return false;
    e->out = views->buf;
    join_axes(e, views);
    for (int n = 0; n < e->input_count; n++) classify(e, &e->inputs[n]);
    divide_into_tiles(e, views->len / sizeof(float));
    run_tasks(uses_avx2() ? evaluate_avx2 : evaluate_plain, e, divide_up(e->tile_count, TASK_TILES), threads);
    return true;
}

PyObject *run_elementwise(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 4 || count > MOST_VALUES || !PyBytes_Check(args[1]) || PyBytes_GET_SIZE(args[1]) > MOST_VALUES * (int)sizeof(Term))
        return PyErr_Format(PyExc_TypeError, "expected a number of threads, terms, an output and inputs");
    Expression e;
    e.terms = (const Term *)PyBytes_AS_STRING(args[1]);
    e.term_count = PyBytes_GET_SIZE(args[1]) / sizeof(Term);
    e.input_count = count - 3;
    if (!has_valid_terms(&e)) return PyErr_Format(PyExc_ValueError, "the terms are not valid");
    Py_buffer views[MOST_VALUES];
    int threads = PyLong_AsLong(args[0]);
    if (PyErr_Occurred() || !hold_buffers(args + 2, views, e.input_count + 1)) return NULL;
    bool is_done = run(&e, views, threads);
    release_buffers(views, e.input_count + 1);
    return PyBool_FromLong(is_done);
}
