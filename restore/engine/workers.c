/* The native workers: one restore's queue of steps, and the loop that runs them without the GIL.
 *
 * step_queue.py describes the queue's methods, and tables.py the records. The threads are the pool's own,
 * which stay inside `run` until the plan is done or the pool wants them back.
 *
 * There is no error handling for reads here. A step whose read fails is handed to the Python runner, which
 * tries again and words the error.
 */
#include "module.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#endif

#include "core.h"
#include "gathering.h"
#include "system_calls.h"

#define CHUNK_BYTES (256 << 10) /* still in the L2 cache when it is checksummed and cast */
#define AHEAD_BYTES (32 << 20)
#define NO_CHECKSUM (-1)
#define NO_STEP (-1)
#define NO_UNIT (-1)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#if defined(__linux__) && !defined(MADV_POPULATE_READ)
#define MADV_POPULATE_READ 22
#endif
#if defined(__linux__) && !defined(SYS_cachestat) && (defined(__x86_64__) || defined(__aarch64__))
#define SYS_cachestat 451
#endif

enum { FRESH, COPY, CHECK, MAPPED };

typedef struct {
    int64_t offset, length, address, expected;
    int64_t pattern, skipped;
    int32_t file;
    int8_t mode, cast;
    int16_t float_type;
    int64_t start;
    int32_t position, piece;
    int64_t done;
    uint32_t checksum, overflows, nans, infinities;
} Row;

typedef struct {
    int64_t next_row, end_row, needs_python, python_bytes, thread;
    double started, ended;
} Step;

typedef struct {
    int64_t next;        /* none of its steps before this one is free */
    int64_t running;     /* how many are taken */
    int64_t next_urgent; /* in the ring of urgent units */
    bool is_added, is_dropped, is_urgent, is_in_ring;
} Unit;

typedef struct {
    PyObject_HEAD
    Py_buffer rows, steps, first_steps, descriptors;
    PyObject *capsules;        /* which own the chains */
    const PatchChain **chains; /* by file; NULL for a plain one */
    int algorithm;
    int64_t unit_count, step_count;
    atomic_llong epoch;    /* a change ends every run */
    atomic_llong arrivals; /* of urgent units; a change makes each worker choose its step again */

    pthread_mutex_t lock; /* guards the rest */
    Unit *units;
    bool *is_taken; /* by step, and also once it is finished */
    int64_t cursor; /* no added unit before this one has a free step */
    int64_t first_urgent, last_urgent;
    int64_t *finished, finished_count, collected_count; /* each unit finishes once */
} Queue;

/* ---- Waking the collector, which is the Python thread that settles the finished units' futures ---- */

/* Unless a reader waits for one, units are gathered for this long: waking for each would cost 5% of a restore. */
#define GATHERING_NANOSECONDS 8000000

static pthread_mutex_t bell_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;
static enum { SILENT, RUNG, RUNG_URGENTLY } bell_state;

/* For this long after a unit is added, or an urgent one finishes, workers offer their cores between chunks.
 * Otherwise the reader, and the collector, may each wait out a worker's whole time slice. */
#define YIELDING_SECONDS 0.001
static _Atomic double yielding_until;

static void ring_bell(bool is_urgent) {
    if (is_urgent) yielding_until = now() + YIELDING_SECONDS;
    pthread_mutex_lock(&bell_lock);
    bool is_news = bell_state < (is_urgent ? RUNG_URGENTLY : RUNG);
    if (is_news) bell_state = is_urgent ? RUNG_URGENTLY : RUNG;
    pthread_mutex_unlock(&bell_lock);
    if (is_news) pthread_cond_signal(&bell);
}

static void reset_bell_in_child(void) {
    pthread_mutex_init(&bell_lock, NULL);
    pthread_cond_init(&bell, NULL);
}

static PyObject *wait_for_finished_units(PyObject *module, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&bell_lock);
    while (bell_state == SILENT) pthread_cond_wait(&bell, &bell_lock);
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += GATHERING_NANOSECONDS;
    end.tv_sec += end.tv_nsec / 1000000000, end.tv_nsec %= 1000000000;
    if (bell_state == RUNG) pthread_cond_timedwait(&bell, &bell_lock, &end);
    bell_state = SILENT;
    pthread_mutex_unlock(&bell_lock);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* ---- The order of the steps. These need the queue's lock. ---- */

static int64_t first_step(Queue *queue, int64_t unit) { return ((int64_t *)queue->first_steps.buf)[unit]; }

static bool has_step(Queue *queue, int64_t number) {
    Unit *unit = &queue->units[number];
    int64_t end = first_step(queue, number + 1);
    while (unit->next < end && queue->is_taken[unit->next]) unit->next++;
    return unit->is_added && !unit->is_dropped && unit->next < end;
}

static void offer(Queue *queue, int64_t number) {
    Unit *unit = &queue->units[number];
    queue->cursor = LEAST(queue->cursor, number);
    if (!unit->is_urgent || unit->is_in_ring) return;
    unit->is_in_ring = true;
    unit->next_urgent = NO_UNIT;
    if (queue->first_urgent == NO_UNIT) queue->first_urgent = number;
    else queue->units[queue->last_urgent].next_urgent = number;
    queue->last_urgent = number;
}

static void leave_ring(Queue *queue) {
    Unit *unit = &queue->units[queue->first_urgent];
    unit->is_in_ring = false;
    queue->first_urgent = unit->next_urgent;
}

static int64_t next_unit(Queue *queue, bool only_urgent) {
    while (queue->first_urgent != NO_UNIT && !has_step(queue, queue->first_urgent)) leave_ring(queue);
    if (queue->first_urgent != NO_UNIT || only_urgent) return queue->first_urgent;
    while (queue->cursor < queue->unit_count && !has_step(queue, queue->cursor)) queue->cursor++;
    return queue->cursor < queue->unit_count ? queue->cursor : NO_UNIT;
}

static int64_t take_step(Queue *queue, int64_t number) {
    Unit *unit = &queue->units[number];
    if (number == queue->first_urgent) {
        leave_ring(queue);
        offer(queue, number);
    }
    unit->running++;
    queue->is_taken[unit->next] = true;
    return unit->next;
}

/* Returns whether that finished the unit. */
static bool end_step(Queue *queue, int64_t number, int64_t step, bool is_finished) {
    Unit *unit = &queue->units[number];
    unit->running--;
    if (!is_finished) {
        queue->is_taken[step] = false;
        unit->next = LEAST(unit->next, step);
        offer(queue, number);
    }
    if (unit->running || has_step(queue, number)) return false;
    queue->finished[queue->finished_count++] = number;
    return true;
}

/* ---- Running a step. Its rows belong to the worker that took it. ---- */

static void *unwritable; /* AHEAD_BYTES of address space */

typedef struct {
    Queue *queue;
    long long epoch, arrivals, budget, spent, thread;
    char *scratch; /* two chunks long */
    enum { CACHED, ON_DISK, ELSEWHERE } source; /* of its reads, as far as it has seen */
    Rebuilding rebuilding;
} Worker;

typedef enum { UNFINISHED, FINISHED, FOR_PYTHON } StepEnd;

static bool must_stop(Worker *worker) {
    return worker->spent >= worker->budget || atomic_load(&worker->queue->epoch) != worker->epoch;
}

static int descriptor_of(Worker *worker, const Row *row) {
    return (int)((int64_t *)worker->queue->descriptors.buf)[row->file];
}

/* Reads a chunk of a long row, and keeps a cold disk's queue full.
 *
 * Linux reads ahead by the size of the request, and 256 KiB lets a fast disk run dry. Advice does not help:
 * SEQUENTIAL only doubles that, and WILLNEED fills the cache in small pages, which is slow. So once a read has
 * missed the cache, each asks for more than it wants, into memory that cannot be written. The kernel reads
 * ahead for all of it, and stops copying where that begins. Only a block device is sure to work that way. */
static bool read_streaming(Worker *worker, int descriptor, char *buffer, int64_t length, int64_t offset) {
    ssize_t count = 0;
#ifdef RWF_NOWAIT
    struct iovec parts[] = {{buffer, (size_t)length}, {unwritable, AHEAD_BYTES}};
    struct stat status;
    if (worker->source == CACHED && (count = preadv2(descriptor, parts, 1, offset, RWF_NOWAIT)) != length)
        worker->source = !fstat(descriptor, &status) && major(status.st_dev) ? ON_DISK : ELSEWHERE;
    if (worker->source == ON_DISK) count = preadv(descriptor, parts, 2, offset);
#endif
    if (count < 0) count = 0;
    return read_all(descriptor, buffer + count, length - count, offset + count);
}

/* Whether every page is in the page cache. False also where Linux does not say: before 6.5, or of another's file. */
static bool is_cached(int descriptor, int64_t length, int64_t offset) {
#ifdef SYS_cachestat
    int64_t page = sysconf(_SC_PAGESIZE), range[] = {offset, length}, counts[5];
    return length && !syscall(SYS_cachestat, descriptor, range, counts, 0) &&
           counts[0] == (offset + length - 1) / page - offset / page + 1;
#else
    return false;
#endif
}

/* Faults a mapped step's pages in, with a call that reports a storage fault where a touch would be SIGBUS.
 * From a cold disk they are read first, since faults read ahead too little. Cached ones are quicker to touch. */
static bool populate(Worker *worker, int descriptor, const Row *first, const Row *last) {
#ifdef MADV_POPULATE_READ
    int64_t length = last->offset + last->length - first->offset, start = first->address & -sysconf(_SC_PAGESIZE);
    if (is_cached(descriptor, length, first->offset)) return true;
    if (length > CHUNK_BYTES && !read_streaming(worker, descriptor, worker->scratch, 1, first->offset)) return false;
    for (int64_t done = 0; worker->source == ON_DISK && length - done > CHUNK_BYTES; done += CHUNK_BYTES)
        if (!read_streaming(worker, descriptor, worker->scratch, CHUNK_BYTES, first->offset + done)) return false;
    return !madvise((void *)start, (size_t)(first->address + length - start), MADV_POPULATE_READ);
#else
    return false;
#endif
}

static char *place_of(const Row *row) { return (char *)row->address + as_result_bytes(row->cast, row->done); }

static const Pattern *pattern_of(const Row *row) { return (const Pattern *)row->pattern; }

/* `consume`, for a row of which a pattern picks some bytes. */
static void consume_some(Worker *worker, Row *row, const char *data, int64_t length) {
    if (row->expected != NO_CHECKSUM)
        row->checksum = core->checksum_update(worker->queue->algorithm, row->checksum, data, (size_t)length);
    Gathering chunk = {pattern_of(row), row->cast, data, length, worker->scratch + CHUNK_BYTES};
    gather(&chunk, 0, (char *)row->address, -(row->skipped + row->done));
    cast_packed(&chunk);
    row->overflows += (uint32_t)chunk.overflows;
    row->done += length;
    worker->spent += length;
}

/* Checksum the row's next `length` stored bytes, which are at `data`, and put them in their place. */
static void consume(Worker *worker, Row *row, const char *data, int64_t length) {
    int algorithm = row->expected == NO_CHECKSUM ? CHECKSUM_NONE : worker->queue->algorithm;
    uint32_t sum = row->checksum;
    size_t size = (size_t)length;
    char *out = place_of(row);
    if (row->mode == COPY && !row->cast) sum = core->checksum_copy(algorithm, sum, out, data, size);
    else if (algorithm) sum = core->checksum_update(algorithm, sum, data, size);
    size_t overflows = row->cast ? core->cast_elements(row->cast, out, data, size / cast_source_size(row->cast)) : 0;
    if (row->mode == FRESH && !row->cast && data != out) memcpy(out, data, size);
    if (row->float_type) { /* in the stored bytes, since the result has bypassed the cache */
        uint64_t nans = 0, infinities = overflows;
        core->count_non_finite(row->float_type, data, size / float_size(row->float_type), &nans, &infinities);
        row->nans += (uint32_t)nans, row->infinities += (uint32_t)infinities;
    }
    row->overflows += (uint32_t)overflows;
    row->checksum = sum;
    row->done += length;
    worker->spent += length;
}

/* Whether the row's gaps are long, and no checksum needs their bytes. */
static bool is_sparse(const Row *row) { return row->pattern && row->expected == NO_CHECKSUM && pattern_of(row)->sparse_rank; }

static bool read_chunk(Worker *worker, const Row *row, char *buffer, int64_t length, int64_t offset) {
    const PatchChain *chain = worker->queue->chains[row->file];
    int64_t until = Py_MAX(offset + length, row->offset + row->length);
    if (chain) return core->rebuild(&worker->rebuilding, chain, buffer, length, offset, until);
    bool is_long = row->length > CHUNK_BYTES && worker->budget > AHEAD_BYTES / 2; /* and not held to a rate */
    return is_long && !is_sparse(row) ? read_streaming(worker, descriptor_of(worker, row), buffer, length, offset)
                                      : read_all(descriptor_of(worker, row), buffer, length, offset);
}

/* Moves a sparse row on to its next wanted byte, and returns how many can be read from there. */
static int64_t skip_gap(Row *row) {
    int64_t block = next_block(pattern_of(row), 0, row->skipped + row->done) - row->skipped;
    row->done = LEAST(Py_MAX(row->done, block), row->length);
    return LEAST(block + pattern_of(row)->block_bytes, row->length) - row->done;
}

/* Runs a chunk of one row, or as many small rows as one read of a chunk spans. */
static bool run_chunk(Worker *worker, Step *step) {
    Row *rows = worker->queue->rows.buf, *row = rows + step->next_row, *last = row, *end = rows + step->end_row;
    int64_t most = is_sparse(row) ? skip_gap(row) : CHUNK_BYTES;
    int64_t offset = row->offset + row->done;
    while (!row->done && last + 1 < end && last[1].offset + last[1].length - offset <= CHUNK_BYTES) last++;
    int64_t length = last->offset + last->length - offset;
    if (last == row) {
        int64_t allowed = LEAST(worker->budget - worker->spent, CHUNK_BYTES);
        length = LEAST(LEAST(length, most), allowed + (-allowed & 63)); /* whole elements */
    }
    char *data = worker->scratch;
    if (row->mode == MAPPED || (row->mode == FRESH && !row->cast && !row->pattern && last == row)) data = place_of(row);
    if (row->mode != MAPPED && !read_chunk(worker, row, data, length, offset)) return false;
    for (Row *each = row; each <= last; each++) {
        const char *own = data + (each->offset + each->done - offset);
        (each->pattern ? consume_some : consume)(worker, each, own, last == row ? length : each->length);
        step->next_row += each->done == each->length;
    }
    return true;
}

static StepEnd run_step(Worker *worker, Step *step) {
    Row *rows = worker->queue->rows.buf, *row = rows + step->next_row, *last = rows + step->end_row - 1;
    if (step->needs_python || descriptor_of(worker, row) < 0) return FOR_PYTHON;
    if (!step->started) step->started = now();
    step->thread = worker->thread;
    if (row->mode == MAPPED && !row->done && !populate(worker, descriptor_of(worker, row), row, last)) return FOR_PYTHON;
    do {
        if (now() < yielding_until) sched_yield();
        if (!run_chunk(worker, step)) return FOR_PYTHON;
    } while (step->next_row < step->end_row && !must_stop(worker) &&
             atomic_load(&worker->queue->arrivals) == worker->arrivals);
    step->ended = now();
    return step->next_row < step->end_row ? UNFINISHED : FINISHED;
}

/* Returns a step that Python must run and give back, or NO_STEP. */
static int64_t work(Worker *worker) {
    Queue *queue = worker->queue;
    while (!must_stop(worker)) {
        pthread_mutex_lock(&queue->lock);
        worker->arrivals = atomic_load(&queue->arrivals);
        int64_t unit = next_unit(queue, false), step = unit == NO_UNIT ? NO_STEP : take_step(queue, unit);
        pthread_mutex_unlock(&queue->lock);
        if (step == NO_STEP) break;
        StepEnd end = run_step(worker, (Step *)queue->steps.buf + step);
        if (end == FOR_PYTHON) return step;
        pthread_mutex_lock(&queue->lock);
        bool has_finished = end_step(queue, unit, step, end == FINISHED), is_urgent = queue->units[unit].is_urgent;
        pthread_mutex_unlock(&queue->lock);
        if (has_finished) ring_bell(is_urgent);
    }
    return NO_STEP;
}

/* ---- The Python type ---- */

static bool is_in_range(long long number, int64_t count) {
    if (number < 0 || number >= count) PyErr_SetString(PyExc_IndexError, "the plan has no such unit or step");
    return number >= 0 && number < count;
}

static PyObject *queue_add(Queue *queue, PyObject *args) {
    long long number;
    int is_urgent;
    if (!PyArg_ParseTuple(args, "Lp", &number, &is_urgent) || !is_in_range(number, queue->unit_count)) return NULL;
    yielding_until = now() + YIELDING_SECONDS;
    pthread_mutex_lock(&queue->lock);
    Unit *unit = &queue->units[number];
    if (is_urgent && !unit->is_urgent) atomic_fetch_add(&queue->arrivals, 1);
    unit->is_added = true;
    unit->is_urgent |= is_urgent;
    offer(queue, number);
    bool has_finished = !unit->running && !has_step(queue, number);
    pthread_mutex_unlock(&queue->lock);
    if (is_urgent && has_finished) ring_bell(true);
    Py_RETURN_NONE;
}

static PyObject *queue_drop(Queue *queue, PyObject *args) {
    long long number;
    if (!PyArg_ParseTuple(args, "L", &number) || !is_in_range(number, queue->unit_count)) return NULL;
    pthread_mutex_lock(&queue->lock);
    queue->units[number].is_dropped = true;
    long long running = queue->units[number].running;
    if (running) atomic_fetch_add(&queue->arrivals, 1);
    pthread_mutex_unlock(&queue->lock);
    return PyLong_FromLongLong(running);
}

static PyObject *queue_has_work(Queue *queue, PyObject *only_urgent) {
    pthread_mutex_lock(&queue->lock);
    bool found = next_unit(queue, only_urgent == Py_True) != NO_UNIT;
    pthread_mutex_unlock(&queue->lock);
    return PyBool_FromLong(found);
}

static PyObject *queue_epoch(Queue *queue, PyObject *unused) { return PyLong_FromLongLong(atomic_load(&queue->epoch)); }

static PyObject *queue_preempt(Queue *queue, PyObject *unused) {
    atomic_fetch_add(&queue->epoch, 1);
    Py_RETURN_NONE;
}

static PyObject *queue_run(Queue *queue, PyObject *args) {
    Worker worker = {.queue = queue};
    if (!PyArg_ParseTuple(args, "LLL", &worker.epoch, &worker.budget, &worker.thread)) return NULL;
    static _Thread_local char *scratch; /* the pool's threads never end */
    if (!scratch && !(scratch = aligned_alloc(4096, 2 * CHUNK_BYTES))) return PyErr_NoMemory();
    worker.scratch = scratch;
    long long step;
    Py_BEGIN_ALLOW_THREADS
    step = work(&worker);
    core->end_rebuilding(&worker.rebuilding);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("LL", worker.spent, step);
}

static PyObject *queue_give_back(Queue *queue, PyObject *args) {
    long long step;
    int is_finished;
    if (!PyArg_ParseTuple(args, "Lp", &step, &is_finished) || !is_in_range(step, queue->step_count)) return NULL;
    int64_t low = 0, high = queue->unit_count;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        *(first_step(queue, middle) <= step ? &low : &high) = middle;
    }
    pthread_mutex_lock(&queue->lock);
    bool is_running = queue->is_taken[step] && queue->units[low].running;
    if (is_running) end_step(queue, low, step, is_finished);
    pthread_mutex_unlock(&queue->lock);
    return is_running ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "step %lld is not running", step);
}

static PyObject *queue_finished(Queue *queue, PyObject *unused) {
    PyObject *numbers = PyList_New(0);
    while (numbers) {
        pthread_mutex_lock(&queue->lock);
        long long unit = queue->collected_count < queue->finished_count ? queue->finished[queue->collected_count++]
                                                                         : NO_UNIT;
        pthread_mutex_unlock(&queue->lock);
        if (unit == NO_UNIT) break;
        PyObject *number = PyLong_FromLongLong(unit);
        if (!number || PyList_Append(numbers, number) < 0) Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
    return numbers;
}

static void queue_free(Queue *queue) {
    PyTypeObject *type = Py_TYPE(queue);
    Py_buffer *tables[] = {&queue->rows, &queue->steps, &queue->first_steps, &queue->descriptors};
    for (size_t n = 0; n < Py_ARRAY_LENGTH(tables); n++) PyBuffer_Release(tables[n]);
    free(queue->units), free(queue->is_taken), free(queue->finished), free(queue->chains);
    Py_XDECREF(queue->capsules);
    type->tp_free(queue);
    Py_DECREF(type);
}

static bool take_chains(Queue *queue, PyObject *capsules) {
    Py_ssize_t count = queue->descriptors.len / (Py_ssize_t)sizeof(int64_t);
    queue->capsules = Py_NewRef(capsules);
    if (!(queue->chains = calloc((size_t)count + 1, sizeof *queue->chains))) return PyErr_NoMemory();
    for (Py_ssize_t file = 0; file < Py_MIN(count, PyTuple_GET_SIZE(capsules)); file++) {
        PyObject *each = PyTuple_GET_ITEM(capsules, file);
        if (each != Py_None && !(queue->chains[file] = core->patch_chain_of(each))) return false;
    }
    return true;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Queue *queue = (Queue *)type->tp_alloc(type, 0);
    if (!queue) return NULL;
    PyObject *capsules;
    if (!PyArg_ParseTuple(args, "w*w*y*y*iO!", &queue->rows, &queue->steps, &queue->first_steps, &queue->descriptors,
                          &queue->algorithm, &PyTuple_Type, &capsules) ||
        !take_chains(queue, capsules)) {
        Py_DECREF(queue);
        return NULL;
    }
    queue->cursor = queue->unit_count = queue->first_steps.len / (Py_ssize_t)sizeof(int64_t) - 1;
    queue->step_count = queue->steps.len / (Py_ssize_t)sizeof(Step);
    if (queue->rows.itemsize != sizeof(Row) || queue->steps.itemsize != sizeof(Step) || queue->unit_count < 0 ||
        first_step(queue, queue->unit_count) != queue->step_count) {
        Py_DECREF(queue);
        return PyErr_Format(PyExc_ValueError, "the tables do not fit this build of the extension: install it again");
    }
    pthread_mutex_init(&queue->lock, NULL);
    queue->first_urgent = NO_UNIT;
    queue->units = calloc((size_t)queue->unit_count + 1, sizeof(Unit));
    queue->finished = calloc((size_t)queue->unit_count + 1, sizeof(int64_t));
    queue->is_taken = calloc((size_t)queue->step_count + 1, sizeof(bool));
    if (!queue->units || !queue->finished || !queue->is_taken) {
        Py_DECREF(queue);
        return PyErr_NoMemory();
    }
    for (int64_t unit = 0; unit < queue->unit_count; unit++) queue->units[unit].next = first_step(queue, unit);
    return (PyObject *)queue;
}

static PyMethodDef queue_methods[] = {
    {"add", (PyCFunction)queue_add, METH_VARARGS, NULL},
    {"drop", (PyCFunction)queue_drop, METH_VARARGS, NULL},
    {"has_work", (PyCFunction)queue_has_work, METH_O, NULL},
    {"epoch", (PyCFunction)queue_epoch, METH_NOARGS, NULL},
    {"preempt", (PyCFunction)queue_preempt, METH_NOARGS, NULL},
    {"run", (PyCFunction)queue_run, METH_VARARGS, NULL},
    {"give_back", (PyCFunction)queue_give_back, METH_VARARGS, NULL},
    {"finished", (PyCFunction)queue_finished, METH_NOARGS, NULL},
    {NULL},
};

static int add_workers(PyObject *module) {
    static PyMethodDef functions[] = {{"wait_for_finished_units", wait_for_finished_units, METH_NOARGS, NULL}, {NULL}};
    static PyType_Slot slots[] = {
        {Py_tp_new, queue_new}, {Py_tp_dealloc, queue_free}, {Py_tp_methods, queue_methods}, {0, NULL}};
    static PyType_Spec spec = {"restore.engine._workers.Queue", sizeof(Queue), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyModule_AddObjectRef(module, "Queue", type) : -1;
    Py_XDECREF(type);
    unwritable = mmap(NULL, AHEAD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (unwritable == MAP_FAILED) unwritable = NULL;
    pthread_atfork(NULL, NULL, reset_bell_in_child);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}

const Core *core;
static PyModuleDef_Slot slots[] = {{Py_mod_exec, import_core}, {Py_mod_exec, add_workers}, LAST_SLOTS};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "restore.engine._workers", .m_slots = slots};

PyMODINIT_FUNC PyInit__workers(void) { return PyModuleDef_Init(&definition); }
