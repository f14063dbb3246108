"""How an optimiser is saved: the variables that it trains, and its state."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial

from probkit.core import ops
from probkit.core.context import user_frame
from probkit.optim.first_order.groups import Paced
from probkit.optim.first_order.optimizer import Optimizer
from probkit.storage.kinds import Fields, StoredType, register
from probkit.storage.restoring import Plan


def _fields(optimizer: Optimizer) -> Fields:
    return {
        "class": type(optimizer).__name__,
        "scheduled": optimizer.schedule is not None,
        "groups": [
            {"own_rate": group.has_own_rate, "scheduled": group.schedule is not None}
            for group in optimizer.groups
        ],
        "variables": optimizer.named_variables,
        "state": optimizer.state,
    }


def _restore(fields: Fields, optimizer: Optimizer, plan: Plan) -> None:
    if fields["class"] != type(optimizer).__name__:
        raise plan.refusal(f"the optimiser is {fields['class']}, not {type(optimizer).__name__}")
    variables, names = optimizer.named_variables, list(fields["variables"])
    order = plan.match(_given(names), _given(variables))
    renamed = {names[i]: name for i, name in zip(order, variables)}
    for old, name in renamed.items():
        plan.assign(variables[name], fields["variables"][old], name)

    saved, live = {}, optimizer.state
    for key, value in fields["state"].items():
        owner, _, slot = key.rpartition("/")
        saved[f"{renamed[owner]}/{slot}" if owner in renamed else key] = value
    if hasattr(optimizer, "prepare"):
        # State that depends on the model's layers is made at the first step, which fills it anew
        # or takes over what was loaded.
        if int(saved["step_count"]) == 0:
            live = {key: value for key, value in live.items() if key in saved or "/" not in key}
        for key in [key for key in saved if key not in live and "/" in key]:
            if optimizer.step_count == 0:
                value = ops.asarray(saved.pop(key), device=optimizer.variables[0].device)
                plan.then(partial(optimizer.add_state, key, value))
    saved = optimizer._upgraded(saved)
    plan.check_names(saved, live, "entries of the optimiser's state")
    if fields["scheduled"]:  # A schedule is code, so the live optimiser keeps its own rate.
        del live["learning_rate"]
        _expect_schedule(optimizer, "optimiser")
    for i, (was, group) in enumerate(zip(fields.get("groups", ()), optimizer.groups)):
        if was["own_rate"] and not was["scheduled"]:
            plan.then(partial(setattr, group, "has_own_rate", True))
        else:  # The file's entry is no rate.
            del live[f"group {i}/learning_rate"]
        if was["scheduled"]:
            _expect_schedule(group, f"optimiser's group {i}")
    for key, variable in live.items():
        plan.assign(variable, saved[key], key)


def _expect_schedule(live: Paced, what: str) -> None:
    if live.schedule is None:
        message = (
            f"the saved {what} followed a schedule, which a file cannot hold, and this one "
            f"goes on at a fixed {live.learning_rate:g}; assign it to .learning_rate"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])


def _given(names: Iterable[str]) -> list[str | None]:
    """Without the positions that stand in for missing names."""
    return [None if name == str(i) else name for i, name in enumerate(names)]


register(StoredType("optim.optimizer", Optimizer, _fields, dict, _restore))
