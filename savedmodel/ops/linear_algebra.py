"""Matrix products, and ops on the last two axes."""

import functools
import math
import string

import numpy as np

from formats.dtypes import DType
from formats.errors import UnsupportedError
from savedmodel.ops.common import FLOAT32, Value, widened, zeros
from savedmodel.ops.native import kernels, threads_for
from savedmodel.ops.op import Kernel, plain, row

# In multiplications. OpenBLAS shares any product above the first among threads, and on a busy machine waiting
# for one takes milliseconds: many times what a product below the second takes on one thread.
_UNSHARED, _WORTH_SHARING = (1 << 19) - 1, 1 << 25
_QUICKER_IN_BLAS = 1 << 29  # such a wait then matters little, and its kernels beat ours by up to a third
_LEAST_ROWS = 16  # with fewer, packing `b` for each block would cost too much
_LEAST_NATIVE_SIZE = (
    4  # rows and columns; a product with a vector is bound by memory, and BLAS copies nothing
)


def multiplied_natively(out: Value, a: Value, b: Value) -> bool:
    """Have products.c fill `out`, if it can and that pays. The rows and depth of `a` may span many axes."""
    if kernels is None or not a.dtype == b.dtype == FLOAT32:
        return False
    rows, (depth, columns) = math.prod(out.shape[b.ndim - 2 : -1]), b.shape[-2:]
    if min(rows, columns) < _LEAST_NATIVE_SIZE or rows * depth * columns <= _UNSHARED // 8:
        return False
    # Some 32 multiplications take as long as one element of an elementwise op.
    return bool(kernels.multiply_matrices(threads_for(out.size * depth // 32), out, a, b))


def matrix_product(a: Value, b: Value, out: Value = None) -> Value:
    """`a @ b` for two matrices. BLAS gets a middling product in blocks, which stay on this thread."""
    count, work = len(a), len(a) * b.size
    is_vast = work >= _QUICKER_IN_BLAS and a.flags.forc and b.flags.forc
    if work <= _UNSHARED or is_vast or a.shape[1] != len(b):
        return np.matmul(a, b, out)
    out = np.empty((count, b.shape[1]), a.dtype) if out is None else out
    if multiplied_natively(out, a, b):
        return out
    if work < _WORTH_SHARING // 8 and count < _LEAST_NATIVE_SIZE:
        step = max(_UNSHARED // 2 // out.size, 1)
        return np.sum([a[:, k : k + step] @ b[k : k + step] for k in range(0, len(b), step)], 0, out=out)
    if work >= _WORTH_SHARING or b.size * _LEAST_ROWS > _UNSHARED:
        return np.matmul(a, b, out)
    rows = _UNSHARED // b.size // _LEAST_ROWS * _LEAST_ROWS
    whole = count - count % rows
    np.matmul(a[:whole].reshape(-1, rows, a.shape[1]), b, out[:whole].reshape(-1, rows, b.shape[1]))
    if whole < count:
        np.matmul(a[whole:], b, out[whole:])
    return out


def _matmul(*, transpose_a: bool = False, transpose_b: bool = False) -> Kernel:
    def run(a: Value, b: Value) -> Value:
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError(f"expected two matrices, found shapes {a.shape} and {b.shape}")
        return matrix_product(a.T if transpose_a else a, b.T if transpose_b else b)

    return widened(run)


def _for_blas(x: Value) -> Value:
    """NumPy leaves BLAS for a slow loop when neither axis of the matrices is contiguous."""
    return x if x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0 else np.ascontiguousarray(x)


def _batch_product(a: Value, b: Value) -> Value:
    if b.ndim == 2:  # one large product, where NumPy would make one for each batch
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return matrix_product(rows, b).reshape(*a.shape[:-1], b.shape[1])
    if a.shape[:-2] == b.shape[:-2]:
        out = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
        if multiplied_natively(out, a, b):
            return out
    return _for_blas(a) @ _for_blas(b)


def _batch_matmul(*, adj_x: bool = False, adj_y: bool = False) -> Kernel:
    def run(a: Value, b: Value) -> Value:
        if a.ndim < 2 or b.ndim < 2:
            raise ValueError(f"expected batches of matrices, found shapes {a.shape} and {b.shape}")
        return _batch_product(a.mT.conj() if adj_x else a, b.mT.conj() if adj_y else b)

    return widened(run)


def _batch_matmul_v3(*, Tout: DType, adj_x: bool = False, adj_y: bool = False) -> Kernel:
    product = _batch_matmul(adj_x=adj_x, adj_y=adj_y)
    return lambda a, b: product(a.astype(Tout, copy=False), b.astype(Tout, copy=False))


def spell_out(equation: str, ranks: tuple[int, ...]) -> tuple[list[str], str]:
    """The operands' and the result's labels, with a letter for each axis that an ellipsis stands for."""
    left, _, result = equation.partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "..." not in term) for term, count in zip(terms, counts, strict=True)):
        raise ValueError(f"equation {equation!r} does not fit operands of ranks {ranks}")
    most = max(counts)
    terms = [
        term.replace("...", spare[most - count : most]) for term, count in zip(terms, counts, strict=True)
    ]
    return terms, result.replace("...", spare[:most])


@functools.lru_cache(maxsize=1024)
def _contraction(equation: str, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Kernel:
    """An einsum of two operands as one batched matrix product, where it is one."""
    (a, b), result = spell_out(equation, (len(a_shape), len(b_shape)))
    a_sizes, b_sizes = dict(zip(a, a_shape, strict=True)), dict(zip(b, b_shape, strict=True))
    if any(a_sizes[label] != b_sizes[label] for label in a if label in b and label in equation):
        raise ValueError(f"equation {equation!r} does not fit shapes {a_shape} and {b_shape}")
    batch = [label for label in result if label in a and label in b]
    summed = [label for label in a if label in b and label not in result]
    rows = [label for label in a if label in result and label not in b]
    columns = [label for label in b if label in result and label not in a]
    if not summed or len(batch + rows + summed) != len(a) or len(batch + summed + columns) != len(b):
        return functools.partial(np.einsum, equation, optimize=bool(summed))
    if sorted(batch + rows + columns) != sorted(result) or len(set(summed)) < len(summed):
        return functools.partial(np.einsum, equation)

    def matrices(labels: str, sizes: dict[str, int], first: list[str], second: list[str]) -> Kernel:
        order = [labels.index(label) for label in batch + first + second]
        shape = [sizes[label] for label in batch] + [
            math.prod(map(sizes.__getitem__, g)) for g in (first, second)
        ]
        return lambda x: x.transpose(order).reshape(shape)

    left, right = matrices(a, a_sizes, rows, summed), matrices(b, b_sizes, summed, columns)
    free = tuple([a_sizes[label] for label in rows] + [b_sizes[label] for label in columns])
    order = [(batch + rows + columns).index(label) for label in result]

    def run(x: Value, y: Value) -> Value:
        product = _batch_product(left(x), right(y))
        return product.reshape(product.shape[:-2] + free).transpose(order)

    return run


def _einsum(*, equation: bytes) -> Kernel:
    text = equation.decode("ascii", "replace").replace(" ", "")
    if text.count("->") != 1 or set(text.replace("...", "").replace("->", "")) - set(
        string.ascii_letters + ","
    ):
        raise UnsupportedError(f"the einsum equation {text!r} is not of the form 'ab,bc->ac'.")

    def run(*operands: Value) -> Value:
        if len(operands) == 2:
            return _contraction(text, operands[0].shape, operands[1].shape)(*operands)
        return np.einsum(text, *operands)

    return widened(run)


def _band_part(x: Value, lower: Value, upper: Value) -> Value:
    if x.ndim < 2 or lower > x.shape[-2] or upper > x.shape[-1]:
        raise ValueError(f"a band of {lower} below and {upper} above does not fit shape {x.shape}")
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    inside = ((lower < 0) | (-above <= lower)) & ((upper < 0) | (above <= upper))
    return np.where(inside, x, zeros((), x.dtype))


def _one_diagonal(k: Value) -> int:
    if k.min() != k.max():
        raise UnsupportedError(f"a band of diagonals, {k.tolist()}, is not supported; take one at a time.")
    return int(k.min())


def _matrix_diag(diagonal: Value, k: Value, rows: Value, columns: Value, fill: Value) -> Value:
    offset, length = _one_diagonal(k), diagonal.shape[-1]
    top, left = max(-offset, 0), max(offset, 0)
    if rows < 0 and columns < 0:
        rows = columns = length + abs(offset)
    shape = (top + length if rows < 0 else int(rows), left + length if columns < 0 else int(columns))
    if min(shape[0] - top, shape[1] - left) != length:
        raise ValueError(f"diagonal {offset} of a matrix of shape {shape} does not have {length} elements")
    result = np.full(diagonal.shape[:-1] + shape, fill, diagonal.dtype)
    result[..., np.arange(length) + top, np.arange(length) + left] = diagonal
    return result


def _set_diagonal(x: Value, diagonal: Value, k: Value) -> Value:
    offset, result = _one_diagonal(k), x.copy()
    if diagonal.shape != x.diagonal(offset, -2, -1).shape:
        raise ValueError(f"shape {diagonal.shape} is not diagonal {offset} of shape {x.shape}")
    along = np.arange(diagonal.shape[-1])
    result[..., along + max(-offset, 0), along + max(offset, 0)] = diagonal
    return result


def _diagonal_part(x: Value) -> Value:
    half = x.shape[: x.ndim // 2]
    if not half or x.shape != half * 2:
        raise ValueError(f"the halves of shape {x.shape} differ")
    return x.reshape(math.prod(half), math.prod(half)).diagonal().reshape(half)


def _cross(a: Value, b: Value) -> Value:
    if a.shape != b.shape or a.shape[-1:] != (3,):
        raise ValueError(f"expected two equal batches of 3-vectors, found shapes {a.shape} and {b.shape}")
    return np.cross(a, b)


OPS = {
    "MatMul": row(_matmul, "product", "T grad_a grad_b"),
    "BatchMatMul": row(_batch_matmul, ignores="T grad_x grad_y"),
    "BatchMatMulV2": row(_batch_matmul, ignores="T grad_x grad_y"),
    "BatchMatMulV3": row(_batch_matmul_v3, ignores="Ta Tb grad_x grad_y"),
    "Einsum": row(_einsum, ignores="N T"),
    "MatrixBandPart": plain(_band_part, "band", "T Tindex"),
    "MatrixDiagV3": plain(_matrix_diag, ignores="T align"),
    "MatrixDiagPartV3": plain(lambda x, k, _: x.diagonal(_one_diagonal(k), -2, -1), "diagonal", "T align"),
    "MatrixSetDiagV3": plain(_set_diagonal, ignores="T align"),
    "Diag": plain(lambda x: np.diagflat(x).reshape(x.shape * 2)),
    "DiagPart": plain(_diagonal_part, "diagonal"),
    "Cross": plain(widened(_cross), "product"),
}
