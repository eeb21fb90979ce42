/* The fast path for formats/codecs/output.py: checksums and writes a batch of pieces without the GIL. */
#include "module.h"

#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "kernels.h"
#include "system_calls.h"

enum {
    /* What one system call writes, between multiples of it in the file. It is in cache after its checksum, and
     * Linux can keep it as one huge page, which a mapping takes with one fault. */
    CHUNK_BYTES = 2 << 20,
    CHUNK_PARTS = 512,
    DIRECT_CHUNK_BYTES = 4 << 20, /* each such write waits for the disk, so they are fewer */
    COPY_BYTES = 256 << 10,       /* stays in cache from its copy to its checksum */
    WRITEBACK_BYTES = 16 << 20,
    NO_FILE = -1, /* the pieces are only summed */
};
#define SECONDS_BETWEEN_SIGNAL_CHECKS 0.25

typedef struct {
    long long offset;
    Py_buffer data;
    size_t summed;
    uint32_t checksum;
} Piece;

/* Adjacent parts of pieces, summed and not yet written. */
typedef struct {
    off_t offset;
    struct iovec parts[CHUNK_PARTS];
    int first, end;
    int descriptor; /* to which it goes */
} Chunk;

typedef struct {
    int buffered;
    int direct;   /* the same file opened with O_DIRECT, or NO_FILE */
    char *bounce; /* aligned memory for one chunk, which a direct write needs */
} Target;

/* Adds the piece's next `size` bytes to its checksum, and to `copy` unless that is NULL. */
static void sum(Piece *piece, size_t size, char *copy) {
    for (size_t at = 0, length; at < size; at += length, piece->summed += length) {
        const char *data = (char *)piece->data.buf + piece->summed;
        length = Py_MIN(size - at, COPY_BYTES);
        if (copy) data = memcpy(copy + at, data, length);
        piece->checksum = checksum_update(CHECKSUM_CRC32C, piece->checksum, data, length);
    }
}

/* Fills an empty chunk from the pieces, and returns the first piece that has more to give. */
static Piece *gather(const Target *target, Chunk *chunk, Piece *piece, const Piece *end) {
    size_t size = 0, whole = target->bounce ? DIRECT_CHUNK_BYTES : CHUNK_BYTES;
    chunk->offset = piece->offset + (off_t)piece->summed;
    chunk->first = chunk->end = 0;
    size_t room = whole - (size_t)chunk->offset % whole;
    while (piece < end && size < room && chunk->end < CHUNK_PARTS &&
           piece->offset + (off_t)piece->summed == chunk->offset + (off_t)size) {
        struct iovec part = {(char *)piece->data.buf + piece->summed,
                             Py_MIN((size_t)piece->data.len - piece->summed, room - size)};
        sum(piece, part.iov_len, target->bounce ? target->bounce + size : NULL);
        if (part.iov_len && !target->bounce) chunk->parts[chunk->end++] = part;
        size += part.iov_len;
        if (piece->summed == (size_t)piece->data.len) piece++;
    }
    if (size && target->bounce) chunk->parts[chunk->end++] = (struct iovec){target->bounce, size};
    /* Only a whole chunk is aligned in the file, and so can go past the page cache. */
    chunk->descriptor = target->bounce && size == whole ? target->direct : target->buffered;
    if (chunk->descriptor == NO_FILE) chunk->end = 0;
    return piece;
}

static char *allocate_bounce(void) {
    void *memory;
    if (posix_memalign(&memory, CHUNK_BYTES, DIRECT_CHUNK_BYTES)) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, DIRECT_CHUNK_BYTES, MADV_HUGEPAGE);
#endif
    return memory;
}

/* On Linux this advice sends dirty pages to the disk, which leaves the final fsync little to do. */
static void start_writeback(int descriptor, off_t start, off_t end) {
#ifdef POSIX_FADV_DONTNEED
    start -= start % WRITEBACK_BYTES;
    end -= end % WRITEBACK_BYTES;
    if (start < end) posix_fadvise(descriptor, start, end - start, POSIX_FADV_DONTNEED);
#endif
}

/* One system call, which may leave some of the chunk for the next. Returns 0 or an `errno`. */
static int write_some(const Target *target, Chunk *chunk) {
    int descriptor = chunk->descriptor;
    ssize_t written = pwritev(descriptor, chunk->parts + chunk->first, chunk->end - chunk->first, chunk->offset);
    if (written < 0 && errno == EINVAL && descriptor == target->direct) {
        chunk->descriptor = target->buffered; /* the file system, or a short write, rules a direct one out */
        return 0;
    }
    if (written < 0) return errno;
    if (descriptor == target->buffered) start_writeback(descriptor, chunk->offset, chunk->offset + written);
    chunk->offset += written;
    while (written) {
        struct iovec *part = &chunk->parts[chunk->first];
        size_t taken = Py_MIN((size_t)written, part->iov_len);
        *part = (struct iovec){(char *)part->iov_base + taken, part->iov_len - taken};
        written -= (ssize_t)taken;
        if (!part->iov_len) chunk->first++;
    }
    return 0;
}

/* Takes the GIL back only now and then, so that Ctrl-C can stop a long save. False with an exception set. */
static bool write_all(const Target *target, Piece *piece, const Piece *end) {
    Chunk chunk = {0};
    while (piece < end || chunk.first < chunk.end) {
        int error = 0;
        PyThreadState *state = PyEval_SaveThread();
        double pause_at = now() + SECONDS_BETWEEN_SIGNAL_CHECKS;
        while (!error && now() < pause_at) {
            if (chunk.first < chunk.end) {
                error = write_some(target, &chunk);
                continue;
            }
            if (piece == end) break;
            piece = gather(target, &chunk, piece, end);
        }
        PyEval_RestoreThread(state);
        if (error && error != EINTR) {
            errno = error;
            PyErr_SetFromErrno(PyExc_OSError);
            return false;
        }
        if (PyErr_CheckSignals() < 0) return false;
    }
    return true;
}

static PyObject *list_checksums(const Piece *pieces, Py_ssize_t count) {
    PyObject *checksums = PyList_New(count);
    for (Py_ssize_t i = 0; checksums && i < count; i++) {
        PyObject *checksum = PyLong_FromUnsignedLong(pieces[i].checksum);
        if (checksum) PyList_SET_ITEM(checksums, i, checksum);
        else Py_CLEAR(checksums);
    }
    return checksums;
}

PyObject *write_pieces(PyObject *module, PyObject *args) {
    PyObject *file, *pairs;
    Target target = {.direct = NO_FILE};
    if (!PyArg_ParseTuple(args, "OO!|i", &file, &PyTuple_Type, &pairs, &target.direct)) return NULL;
    target.buffered = file == Py_None ? NO_FILE : PyObject_AsFileDescriptor(file);
    if (PyErr_Occurred()) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(pairs), held = 0;
    Piece *pieces = PyMem_Calloc((size_t)count, sizeof *pieces);
    if (!pieces) return PyErr_NoMemory();
    while (held < count &&
           PyArg_Parse(PyTuple_GET_ITEM(pairs, held), "(Ly*)", &pieces[held].offset, &pieces[held].data))
        held++;
    if (target.direct != NO_FILE) target.bounce = allocate_bounce();
    bool is_written = held == count && write_all(&target, pieces, pieces + count);
    free(target.bounce);
    PyObject *checksums = is_written ? list_checksums(pieces, count) : NULL;
    while (held--) PyBuffer_Release(&pieces[held].data);
    PyMem_Free(pieces);
    return checksums;
}
