"""The primitives that are no loop nest, yet run without calling back into Python."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from probkit.compiler.llvm import blas, sliding, sorting, tall
from probkit.compiler.llvm.linalg import elimination, orthogonal
from probkit.compiler.llvm.steps import Routines, Writer
from probkit.compiler.loops.ir import External
from probkit.core.linalg.elimination import lu_p
from probkit.core.linalg.orthogonal import qr_p, svd_p
from probkit.core.linalg.spectral import eigh_p
from probkit.core.linalg.tall import cross_p
from probkit.core.linalg.triangular import cholesky_p, triangular_p
from probkit.core.ops.ordering import argsort_p
from probkit.core.ops.products import matmul_p
from probkit.core.sliding import slide_p, weigh_windows_p

_MOST_ELEMENTS = 1 << 28  # LAPACK counts its workspace, a few times this, in 32 bits.


def _over_stack(routine: Callable[..., None], writer: Writer, step: External) -> bool:
    """Write `routine` for each matrix of a stack, unless the step is one to leave to NumPy."""
    views = step.inputs + step.outputs
    batch = len(views[0].shape) - 2
    if not any(view.size for view in step.outputs):
        return True
    if views[0].dtype.kind != "f" or not views[0].size:
        return False
    if any(math.prod(view.shape[batch:]) > _MOST_ELEMENTS for view in views):
        return False
    writer.for_each(views, batch, partial(routine, writer, **step.params))
    return True


ROUTINES: Routines = {
    matmul_p: blas.matmul,
    slide_p: sliding.product,
    weigh_windows_p: sliding.product,
    cross_p: tall.cross_products,
    argsort_p: sorting.argsort,
    cholesky_p: partial(_over_stack, elimination.cholesky),
    lu_p: partial(_over_stack, elimination.lu),
    triangular_p: partial(_over_stack, elimination.solve_triangular),
    eigh_p: partial(_over_stack, orthogonal.eigh),
    qr_p: partial(_over_stack, orthogonal.qr),
    svd_p: partial(_over_stack, orthogonal.svd),
}
