"""Probabilistic modelling and optimisation on a compiled, differentiable tensor engine."""

import importlib as _importlib
import typing as _typing

from probkit.compiler import jit
from probkit.core import ops as _ops
from probkit.core.batching import vmap
from probkit.core.control import callback, cond, custom_vjp, scan, while_loop
from probkit.core.control.cumulative import cumulative_prod
from probkit.core.derivatives import grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp
from probkit.core.devices import devices
from probkit.core.dtypes import bool_ as bool
from probkit.core.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from probkit.core.ops import *  # noqa: F403
from probkit.core.sparse import IndexedSlices
from probkit.core.tape import GradientTape, implicit_grad, implicit_value_and_grad
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable

__version__ = "0.1.0"

# fmt: off
__all__ = [
    "Tensor", "Variable", "IndexedSlices", "devices",
    "GradientTape", "implicit_grad", "implicit_value_and_grad",
    "grad", "value_and_grad", "jvp", "vjp", "jacobian", "hessian", "hvp", "vmap", "custom_vjp",
    "jit", "cond", "while_loop", "scan", "callback", "cumulative_prod",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]
# fmt: on
__all__ += _ops.__all__

# The rest is imported on first use, so that `import probkit` stays quick.
_MODULES = ["fft", "linalg", "random", "special", "testing"]
_MODULES += ["cluster", "curvature", "distributions", "nn", "optim"]
_HOMES = {
    "profile": "compiler.profiling",
    "checkpoint": "nn.calling",
    "odeint": "core.ode",
    **dict.fromkeys(["save", "load"], "storage"),
    **dict.fromkeys(["Model", "Fit", "FitWarning", "regression", "fit_distribution"], "infer"),
    **dict.fromkeys(["compare", "likelihood_ratio_test"], "infer"),
    "Posterior": "infer.results.posterior",
    "SamplingWarning": "infer.sampling.findings",
}
__all__ += [*_HOMES, *_MODULES]
# What other libraries call things. NumPy's own functions take tensors.
_SPELLINGS = {"sigmoid": "pk.special.expit", "concatenate": "pk.concat", "power": "pk.pow"}
_SPELLINGS |= {"cumsum": "pk.cumulative_sum", "cumprod": "pk.cumulative_prod"}
_SPELLINGS |= {"array": "pk.asarray", "isin": "np.isin"}
_SPELLINGS |= {x: f"pk.special.{x}" for x in ["expit", "logit", "softmax", "logsumexp", "gammaln"]}

if _typing.TYPE_CHECKING:
    from probkit import (
        cluster,
        curvature,
        distributions,
        fft,
        linalg,
        nn,
        optim,
        random,
        special,
        testing,
    )
    from probkit.compiler.profiling import profile
    from probkit.core.ode import odeint
    from probkit.infer import (
        Fit,
        FitWarning,
        Model,
        compare,
        fit_distribution,
        likelihood_ratio_test,
        regression,
    )
    from probkit.infer.results.posterior import Posterior
    from probkit.infer.sampling.findings import SamplingWarning
    from probkit.nn.calling import checkpoint
    from probkit.storage import load, save
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _MODULES:
            return _importlib.import_module(f"probkit.{name}")
        if name not in _HOMES:
            hint = f"; use {_SPELLINGS[name]}" if name in _SPELLINGS else ""
            raise AttributeError(f"module 'probkit' has no attribute {name!r}{hint}")
        globals()[name] = getattr(_importlib.import_module(f"probkit.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
