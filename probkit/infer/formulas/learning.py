"""Learning a recipe from the table that is to be fitted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probkit.infer.data.columns import Rows
from probkit.infer.data.reading import Column, beyond_floats
from probkit.infer.data.tall import has_tall_shape
from probkit.infer.formulas.columns import FLAGS, Covariate, Recipe, combined, joint_codes, role
from probkit.infer.formulas.design import Design
from probkit.infer.formulas.factors import Expected, FormulaFactor
from probkit.infer.formulas.families import FAMILIES
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.indicators import CodedDesign, widest_indicators
from probkit.infer.formulas.loose import LooseDesign
from probkit.infer.formulas.matrices import ColumnBlock, code_terms, read_terms
from probkit.infer.formulas.nodes import Apply, Frozen, Read, is_single, walk
from probkit.infer.formulas.operations import GAP_TESTS
from probkit.infer.formulas.series import NEVER, TimeIndex, cell_keys
from probkit.infer.formulas.smooths import learn_smooths, read_smooth
from probkit.infer.formulas.syntax import Parts
from probkit.infer.formulas.terms import Term, expand
from probkit.infer.messages import listed, suggestion, warn

# Each level of a response adds a cut, or a whole predictor. One with more is a measurement.
_MOST_OUTCOMES = 500


@dataclass
class Reading:
    """A formula's factors, by the parts that they play. `labels` are values that have levels."""

    terms: dict[str, dict[Term, list[FormulaFactor]]]
    grouping: dict[str, FormulaFactor]
    groups: list[tuple[str, ...]]
    labels: list[FormulaFactor]
    smooths: list[Any]
    times: list[FormulaFactor]

    def crossings(self, frame: Frame) -> list[list[FormulaFactor]]:
        """The sets of factors of which each combination of levels may get a coefficient."""
        found = frame.found
        has_levels = lambda x: found[x].column.levels or found[x].categories
        is_flag = lambda x: (
            found[x].column.values.dtype == bool and found[x].column.values.ndim == 1
        )
        terms = [factors for terms in self.terms.values() for factors in terms.values()]
        sets = [[x for x in factors if has_levels(x) or is_flag(x)] for factors in terms]
        sets += [[self.grouping[name] for name in names] for names in self.groups]
        sets += [[x] for x in found if has_levels(x) or x in self.labels]
        return [list(x) for x in dict.fromkeys(map(tuple, sets)) if x]


def read_factors(
    recipe: Recipe, frame: Frame, parts: Parts, others: Mapping[str, str], values: Mapping[str, Any]
) -> Reading:
    """Evaluate all that a new recipe needs, on the whole table.

    `others` has the terms of designs beside the formula's, and `values` what the user gave for the
    recipe's values.
    """
    labelled = []
    outcome = FAMILIES[recipe.family].outcome
    for key, given in values.items():
        labels = role(key) == "strata" or (key == "y" and outcome in ("ordered", "levels"))
        if isinstance(given, str):
            flag = key in FLAGS or (key == "y" and outcome == "two")
            recipe.values[key] = frame.expression(given, as_levels=labels, flag=flag)
        else:
            recipe.values[key] = frame.given(f"{role(key)}=", given)
        labelled += [recipe.values[key]] * labels
    groups = [term.groups for term in parts.random] + [term.groups for term in parts.series]
    grouping = {name: frame.column(name, as_levels=True) for names in groups for name in names}
    smooths = [read_smooth(term, frame) for term in parts.smooths]
    times = [frame.expression(term.time) for term in parts.series]
    taken = {frame.table.find(name) for name in frame.columns}
    rest = [name for name in frame.table.names if isinstance(name, str) and name not in taken]
    texts = {"x": parts.fixed + " + 1" * (outcome in ("ordered", "time"))}
    texts |= {f"z{i}": term.terms for i, term in enumerate(parts.random)} | dict(others)
    terms = {key: read_terms(expand(text, rest), frame) for key, text in texts.items()}
    frame.finish()
    return Reading(terms, grouping, groups, labelled, smooths, times)


def learn(
    recipe: Recipe, frame: Frame, parts: Parts, reading: Reading, missing: str
) -> dict[str, np.ndarray]:
    """Fill in the rest of the recipe. Gives the arrays that it makes for the rows to be fitted."""
    outcome = FAMILIES[recipe.family].outcome
    frame.drop_incomplete(missing)
    _learn_outcome(recipe, frame, outcome)
    blocks = {key: code_terms(factors, frame) for key, factors in reading.terms.items()}
    for smooth in [smooth for own in reading.smooths for smooth in learn_smooths(own, frame)]:
        recipe.smooths[f"smooth{len(recipe.smooths)}"] = smooth
        blocks["x"].append(smooth.free)
    every = frame.found.items()
    coded = {x: x.coded(f.column) for x, f in every if x.levels or f.column.levels is None}
    arrays = recipe.plain_arrays(recipe.values, coded, frame.length, frame.rows)
    if outcome == "time":
        _check_times(arrays, frame)
    table = coded, frame.length, frame.rows
    layers = [
        frame.found[x].column.as_categories()
        for k, x in recipe.values.items()
        if role(k) == "strata"
    ]
    for key, own in blocks.items():
        strata = joint_codes(layers) if layers and key == "x" else None
        # In version 1, another form would have other coordinates.
        compact = key == "x" and strata is None and not frame.version1
        found = _compact_design(own, outcome, parts, *table) if compact else None
        recipe.designs[key], held = found or Design.from_table(key, own, *table, strata)
        arrays |= held
        if twice := [x for x, count in Counter(recipe.designs[key].names).items() if count > 1]:
            raise ValueError(
                f"two coefficients would be named {twice[0]!r}; rename the column or the level"
            )
    arrays |= _learn_groups(recipe, parts, reading.grouping, reading.times, frame)
    _describe_columns(recipe, frame)
    return arrays


def _learn_outcome(recipe: Recipe, frame: Frame, outcome: str) -> None:
    response = recipe.values["y"]
    found = frame.found[response]
    for key, factor in recipe.values.items():
        text = frame.found[factor].column.levels
        if role(key) == "strata":
            recipe.values[key] = strata = replace(factor)  # A term may use the column as numbers.
            frame.found[strata] = frame.found[factor]
            strata.levels = frame.found[factor].column.as_categories().levels
        elif text is not None and (key != "y" or outcome in ("number", "successes", "time")):
            raise ValueError(
                f"the {role(key)} {factor.name!r} holds text, such as {text[0]!r}; it must hold "
                "numbers"
            )
    if found.column.levels is None and outcome not in ("ordered", "levels"):
        return
    given = found.categories and found.categories.levels
    seen = found.column.as_categories().levels or ()
    codes = np.unique(found.column.recode(given).values) if given else ()
    response.levels = levels = tuple(given[i] for i in codes) if given else seen
    if outcome == "two" and len(levels) != 2:
        raise ValueError(f"the response needs two levels, but has {listed(levels)}")
    if not 2 <= len(levels) <= _MOST_OUTCOMES:
        raise ValueError(
            f"the response needs from 2 to {_MOST_OUTCOMES} levels, but has {listed(levels)}"
        )
    order = " < ".join(map(repr, levels))
    if outcome == "ordered" and found.column.levels and not (found.column.declared or given):
        warn(
            f"the response is text, so its order is the alphabet's: {order}; to state its order, "
            f"give it an ordered categorical dtype, or write C({response.name}, levels=[...])"
        )
    notes = {
        "two": f"The modelled outcome is {levels[1]!r}.",
        "ordered": f"The outcomes are {order}.",
        "levels": f"The outcomes are {listed(levels, 40)}, each against the first.",
    }
    recipe.notes.append(notes[outcome])


def _check_times(arrays: Mapping[str, np.ndarray], frame: Frame) -> None:
    if "right" in arrays and arrays["right"].all():
        raise ValueError(
            "a Cox model needs events, but every row is censored; is the flag reversed?"
        )
    if "entry" in arrays and (late := arrays["entry"] >= arrays["y"]).any():
        row = int(late.argmax())
        raise ValueError(
            f"{frame.rows.name(row)} enters at {arrays['entry'][row]:g} and leaves at "
            f"{arrays['y'][row]:g}, so it is never at risk; correct or remove it"
        )


def _compact_design(
    blocks: list[ColumnBlock], outcome: str, parts: Parts, values: Any, length: int, rows: Rows
) -> tuple[Design, dict[str, np.ndarray]] | None:
    """The main design and its arrays, if some form of it takes less room than a matrix."""
    # Cuts and baselines centre the columns, which would fill indicators in.
    place = None if outcome in ("ordered", "time") else widest_indicators(blocks, length)
    if place is not None:
        return CodedDesign.learn("x", blocks, place, values, length, rows)
    has_effects = parts.random or parts.smooths or parts.series  # Their algebra wants a matrix.
    if has_tall_shape(length, sum(block.width for block in blocks)) and not has_effects:
        return LooseDesign.learn("x", blocks, values, length, rows)
    return None


def _learn_groups(
    recipe: Recipe,
    parts: Parts,
    grouping: Mapping[str, FormulaFactor],
    times: list[FormulaFactor],
    frame: Frame,
) -> dict[str, np.ndarray]:
    members = {name: frame.found[x].column.as_categories() for name, x in grouping.items()}
    recipe.members = {name: column.levels or () for name, column in members.items()}
    arrays = {}
    for i, random in enumerate(parts.random):
        key, column = f"group{i}", combined([members[name] for name in random.groups])
        if len(column.levels or ()) < 2:
            raise ValueError(f"a random effect needs several groups, but {column.name!r} has one")
        recipe.groups[key], recipe.group_levels[key] = random.groups, column.levels or ()
        arrays[key] = column.values
    for i, (term, time) in enumerate(zip(parts.series, times)):
        column = combined([members[name] for name in term.groups])
        keys = cell_keys(frame.found[time].column, column.values, frame.rows)
        series = TimeIndex(time, term.groups, column.levels or (), np.unique(keys))
        if series.gaps.min() == NEVER:
            raise ValueError(
                f"ar1 needs several times in a group, but each {column.name!r} has one"
            )
        recipe.add_series(series)
        arrays |= {f"{key}{i}": x for key, x in series.arrays(keys).items()}
    return arrays


def _describe_columns(recipe: Recipe, frame: Frame) -> None:
    computed = [x for x in frame.found if isinstance(x.node, Apply)]
    for name in {name: None for factor in computed for name in factor.columns}:
        recipe.expected[name] = Expected.of(frame.columns[name], frame.shown.get(name))
        _check_digits(frame.columns[name], [x for x in computed if name in x.columns], frame)
    for factor in computed:
        _warn_of_absent_labels(factor, frame)
    as_levels = {x.node.name for x in frame.found if isinstance(x.node, Read)}
    for name, column in frame.columns.items():
        if column.levels and (name in as_levels or frame.version1 or not column.as_times()):
            recipe.levels[name] = frame.rows.select(column).levels or ()
    offsets = [key for key in recipe.values if role(key) == "offset"]
    for factor in replace(recipe, series=[]).factors(offsets):
        for name in factor.columns:
            new, old = _variable(recipe, name, factor, frame), recipe.variables.get(name)
            recipe.variables[name] = new if old is None or (new.levels and not old.levels) else old
            recipe.variables[name].stepped |= new.stepped


def _warn_of_absent_labels(factor: FormulaFactor, frame: Frame) -> None:
    """A slip in `status == 'dead'` would make it false in every row, without a word."""
    for node in walk(factor.node):
        match node:
            case Apply("eq" | "ne" | ".isin", (Read(name), Frozen(given))):
                column = frame.columns[name]
                labels = given if isinstance(given, list | tuple | set) else [given]
                if not column.levels or not isinstance(column.levels[0], str) or column.as_times():
                    continue
                if absent := [x for x in labels if is_single(x) and x not in column.levels]:
                    warn(
                        f"{factor.name!r} looks for {absent[0]!r}, which the column {name!r} "
                        f"never holds; {suggestion(absent[0], column.levels)}"
                    )


def _check_digits(column: Column, factors: list[FormulaFactor], frame: Frame) -> None:
    """Python gets numbers as floats, which will do for a long amount but not for a long ID."""
    if column.exact is None and column.values.dtype.kind != "i":
        return
    long = set(column.unrounded[beyond_floats(column.values)].tolist())
    if (rounded := set(map(float, long))) == long:
        return
    merging = [
        x for x in factors if len(rounded) < len(long) and _labels_rows(column.name, x, frame)
    ]
    fault = (
        f"{(merging or factors)[0].name!r} gets the column {column.name!r} rounded to 16 digits; "
        "give the column a categorical dtype if it holds IDs, and a float one if it holds amounts"
    )
    if merging:
        raise ValueError(f"distinct values would merge, since {fault}")
    warn(fault)


def _variable(recipe: Recipe, name: str, factor: FormulaFactor, frame: Frame) -> Covariate:
    """What a factor shows of one of the columns that it reads."""
    if isinstance(factor.node, Read) and factor.levels is not None:
        blocks = [block for design in recipe.designs.values() for block in design.blocks]
        codings = [
            c for block in blocks for x, c in zip(block.factors, block.codings) if x is factor
        ]
        for coding in codings:
            if coding.table.ndim == 1 and len(coding.table) == len(factor.levels) - 1:
                (baseline,) = set(range(len(factor.levels))) - set(coding.table.tolist())
                changes = dict(zip(coding.table.tolist(), coding.names))
                return Covariate(factor.name, factor.levels, baseline, changes)
        name, levels = factor.name, factor.levels
    elif frame.columns[name].values.dtype == bool:
        return Covariate(name, (False, True), 0, {1: name})
    elif frame.columns[name].levels is None and _labels_rows(name, factor, frame):
        levels = frame.rows.select(frame.columns[name]).as_categories().levels or ()
    elif (levels := recipe.levels.get(name)) is None:  # type: ignore[assignment]
        marks_gaps = getattr(factor.node, "function", None) in GAP_TESTS
        return Covariate(
            name, stepped=(factor.levels is not None or factor.boolean) and not marks_gaps
        )
    return Covariate(name, levels, 0, {j: f"{name}[T.{x}]" for j, x in enumerate(levels) if j})


def _labels_rows(name: str, factor: FormulaFactor, frame: Frame) -> bool:
    """Whether a factor takes a column's numbers as labels, so that none between them will do."""
    for node in walk(factor.node):
        match node:
            case Apply(function, (Read(read), Frozen(setting), *_)) if read == name:
                if function in ("by_level", "categories", ".map") and not callable(setting):
                    return True
                if function == "cast" and node is factor.node and factor.levels is not None:
                    merges = setting == "int" and np.any(frame.columns[name].values % 1 > 0)
                    return not merges and setting != "bool"
    return False
