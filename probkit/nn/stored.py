"""How a module is saved: its variables by path, and its config if it has one. And its windows."""

from __future__ import annotations

import json
from typing import Any

from probkit.core.dtypes import float32, float64
from probkit.core.sliding import patch_matrix, slide_p, weigh_windows_p
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage
from probkit.core.windows import Windows, overlap_p, patches_p
from probkit.nn.config import _definitions, from_config
from probkit.nn.holders import places, warn_of_hidden_layers
from probkit.nn.module import Module
from probkit.storage.kinds import Fields, StoredType, register
from probkit.storage.restoring import Plan
from probkit.storage.signatures import declare, one_of, read_shape, several, whole


def _fields(module: Module) -> Fields:
    warn_of_hidden_layers(module)
    try:
        config = json.dumps(module.get_config(), separators=(",", ":"))
    except TypeError:  # It holds a function of the user's.
        config = None
    return {"variables": module.named_variables, "config": config}


def _restore(fields: Fields, module: Module, plan: Plan) -> None:
    live = module.named_variables
    plan.check_names(fields["variables"], live, "module's variables")
    for path, variable in live.items():
        plan.assign(variable, fields["variables"][path], path)


def _build(fields: Fields) -> Any:
    """The module if it is made of probkit's own layers alone, and else its variables by path."""
    config = json.loads(fields["config"] or "null")
    if config is None or any("." in part["class"] for part in _definitions(config)):
        return fields["variables"]
    shapes = {path: variable.shape for path, variable in fields["variables"].items()}
    if _shapes_made_by(config) != shapes:
        return fields["variables"]
    module, plan = from_config(config), Plan()
    _restore(fields, module, plan)
    plan.commit()
    # It takes the file's own variables, which other modules in the file may share.
    saved = {v: fields["variables"][path] for path, v in module.named_variables.items()}
    for place in list(places(module)):
        if type(saved[place.variable]) is type(place.variable):  # Not so for a generator's state.
            vars(place.holder)[place.key] = saved[place.variable]
    return module


def _shapes_made_by(config: Any) -> dict[str, Any] | None:
    """Found under a trace, so that a config that claims huge layers allocates nothing."""
    shapes: dict[str, Any] = {}

    def make() -> None:
        shapes.update({k: v.shape for k, v in from_config(config).named_variables.items()})

    try:
        stage(make, [], "a module's config")
    except ValueError:  # A layer was replaced after the module was made.
        return None
    return shapes


register(StoredType("nn.module", Module, _fields, _build, _restore))


def _read_windows(stored: Any) -> Windows:
    image, *steps, margins = stored
    sizes, positive = several(whole()), several(whole(1))
    windows = Windows(sizes(image), *map(positive, steps), several(sizes)(margins))  # type: ignore
    if {len(pair) for pair in (*windows, *windows.margins)} != {2} or min(windows.counts) < 1:
        raise ValueError(f"{windows} do not fit their image")
    read_shape([*windows.padded, *windows.size])
    return windows


def _are_patches(p: Tensor, *, windows: Windows) -> bool:
    return p.shape[-5:-1] == (*windows.counts, *windows.size)


def _can_slide(x: Tensor, matrix: Tensor, windows: Windows, rows: int) -> bool:
    alike = x.dtype == matrix.dtype and x.dtype in (float32, float64) and x.size * matrix.size > 0
    return alike and x.shape[-3:-1] == windows.image and matrix.shape[:-1] == (rows,)


_SLIDING = {"windows": _read_windows, "masked": one_of(None, 0, 1)}
declare(
    slide_p,
    lambda x, b, *, windows, masked: _can_slide(x, b, windows, patch_matrix(x, windows)[1]),
    **_SLIDING,
)
declare(
    weigh_windows_p,
    lambda x, b, *, windows, masked: _can_slide(x, b, windows, patch_matrix(x, windows)[0]),
    **_SLIDING,
)
declare(patches_p, lambda x, *, windows: x.shape[-3:-1] == windows.image, windows=_read_windows)
declare(overlap_p, _are_patches, windows=_read_windows)
