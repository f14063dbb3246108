"""Linear algebra on stacks of matrices.

A primitive here gives NaN where it fails, and never raises. The public functions add the check;
derivative rules do without it.
"""

from probkit.core.linalg.determinants import det, slogdet
from probkit.core.linalg.elimination import inv, lu, matrix_power, solve
from probkit.core.linalg.functions import expm, logm, sqrtm
from probkit.core.linalg.norms import matrix_norm, norm, vector_norm
from probkit.core.linalg.orthogonal import matrix_rank, pinv, qr, svd, svdvals
from probkit.core.linalg.products import cross, diagonal, outer, trace
from probkit.core.linalg.spectral import eig, eigh, eigvals, eigvalsh
from probkit.core.linalg.triangular import cho_solve, cholesky, solve_triangular
from probkit.core.ops import matmul, matrix_transpose, tensordot, vecdot

__all__ = [
    "cho_solve",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "logm",
    "lu",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "sqrtm",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
