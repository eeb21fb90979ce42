"""Inverses, solutions and factorizations of batches of matrices, by NumPy's LAPACK.

Where a factorization is unique only up to signs, the signs may differ from TensorFlow's.
"""

import numpy as np

from savedmodel.ops.common import Value, widened
from savedmodel.ops.op import Kernel, plain, row


def _adjoint(x: Value, wanted: bool = True) -> Value:
    return x.mT.conj() if wanted else x


def _inverse(*, adjoint: bool = False) -> Kernel:
    return widened(lambda x: np.linalg.inv(_adjoint(x, adjoint)))


def _solve(*, adjoint: bool = False) -> Kernel:
    return widened(lambda matrix, rhs: np.linalg.solve(_adjoint(matrix, adjoint), rhs))


def _triangular_solve(*, lower: bool = True, adjoint: bool = False) -> Kernel:
    solve, triangle = _solve(adjoint=adjoint), np.tril if lower else np.triu
    return lambda matrix, rhs: solve(triangle(matrix), rhs)


def _cholesky(x: Value) -> Value:
    """As in TensorFlow, a matrix that is not positive definite gives NaNs, and the others their factors."""
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise
    return np.stack(list(map(_cholesky, x))) if x.ndim > 2 else np.tril(np.full_like(x, np.nan))


def _log_determinant(x: Value) -> tuple[Value, Value]:
    sign, magnitude = np.linalg.slogdet(x)
    return sign, magnitude.astype(x.dtype)


def _qr(*, full_matrices: bool = False) -> Kernel:
    return lambda x: np.linalg.qr(x, "complete" if full_matrices else "reduced")


def _svd(*, compute_uv: bool = True, full_matrices: bool = False) -> Kernel:
    def run(x: Value) -> tuple[Value, ...]:
        if not compute_uv:
            return np.linalg.svdvals(x).astype(x.dtype), x.dtype.type(0), x.dtype.type(0)
        u, s, vh = np.linalg.svd(x, full_matrices)
        return s.astype(x.dtype), u, _adjoint(vh)

    return run


def _eigh(*, compute_v: bool = True) -> Kernel:
    def run(x: Value) -> tuple[Value, Value]:
        values, vectors = np.linalg.eigh(x) if compute_v else (np.linalg.eigvalsh(x), x.dtype.type(0))
        return values.astype(x.dtype), vectors

    return run


OPS = {
    "Cholesky": plain(widened(_cholesky)),
    "LogMatrixDeterminant": plain(_log_determinant, "sign log_abs_determinant"),
    "MatrixDeterminant": plain(widened(lambda x: np.linalg.det(x))),
    "MatrixInverse": row(_inverse),
    "MatrixSolve": row(_solve),
    "MatrixTriangularSolve": row(_triangular_solve),
    "Qr": row(_qr, "q r"),
    "SelfAdjointEigV2": row(_eigh, "e v"),
    "Svd": row(_svd, "s u v"),
}
