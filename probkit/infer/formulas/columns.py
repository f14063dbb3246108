"""From a table to the arrays that a regression computes with, for its own rows and for new ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probkit.infer.data.columns import Data, Rows, hold, refuse_infinite
from probkit.infer.data.reading import Column, is_lent
from probkit.infer.data.tables import Table
from probkit.infer.formulas.computing import complete
from probkit.infer.formulas.design import Design, is_random
from probkit.infer.formulas.factors import Expected, FormulaFactor, common_length, on_new_rows
from probkit.infer.formulas.families import FAMILIES, LINKS, Link
from probkit.infer.formulas.indicators import CodedDesign
from probkit.infer.formulas.loose import LooseDesign
from probkit.infer.formulas.matrices import design_matrix
from probkit.infer.formulas.nodes import Apply, Read, walk
from probkit.infer.formulas.series import NEVER, SPARE, TimeIndex, cell_keys
from probkit.infer.formulas.smooths import Smooth
from probkit.infer.messages import listed, warn

# Arrays that say how a response was observed. New rows do without them.
OBSERVED = ("y", "weights", "left", "right", "event", "entry", "strata")
FLAGS = ("left", "right", "event")
_ROLES = {"y": "response", "left": "left censored", "right": "censored"}
_ROLES |= {"precision": "precision_weights"}
_ROUNDING = 1e-6  # Of a combination of columns that was zero in the fit, beside its terms.


@dataclass
class Covariate:
    """A column that predicts, as the `factor` of that name: numbers, or else `levels`.

    `changes` names the move from the `baseline` to each other level. Numbers are `stepped` if a
    term cuts them into levels.
    """

    factor: str
    levels: tuple[Any, ...] | None = None
    baseline: int = 0
    changes: dict[int, str] = field(default_factory=dict)
    stepped: bool = False


@dataclass
class Recipe:
    """Makes a regression's arrays from any table, in the codings of the fitted one.

    `values` make "y", "offset0"..., "trials" and the like. `designs` make the matrices "x",
    "dispersion", "zero" and "z0"..., and `groups` name the columns behind codes such as "group0".
    `expected` describes the columns that Python reads. `members` has the levels of each grouping
    column, and `levels` those of each column of text.
    """

    family: str
    link: str
    values: dict[str, FormulaFactor] = field(default_factory=dict)
    designs: dict[str, Design | CodedDesign | LooseDesign] = field(default_factory=dict)
    smooths: dict[str, Smooth] = field(default_factory=dict)
    series: list[TimeIndex] = field(default_factory=list)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    expected: dict[str, Expected] = field(default_factory=dict)
    members: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    group_levels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    levels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    variables: dict[str, Covariate] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def link_functions(self) -> Link:
        """Those of its link."""
        return LINKS[self.link]

    @property
    def aliased(self) -> list[str]:
        """A sentence for each design that has lost columns."""
        return [
            f"Dropped the aliased columns {listed(np.delete(x.every_name, x.kept).tolist(), 40)}, "
            f"which {'the strata and ' * bool(x.absorbed)}the columns before them determine."
            for x in self.designs.values()
            if x.aliases.size
        ]

    @property
    def outcomes(self) -> tuple[Any, ...] | None:
        """The levels of an ordinal or categorical response, in the order of their codes."""
        labelled = FAMILIES[self.family].outcome in ("ordered", "levels")
        return self.values["y"].levels if labelled else None

    @property
    def prefixes(self) -> list[str]:
        """What starts the names in each linear predictor."""
        several = FAMILIES[self.family].outcome == "levels"
        return [f"{x}: " for x in (self.values["y"].levels or ())[1:]] if several else [""]

    @property
    def predictors(self) -> list[str]:
        """The variables that some term reads, and not only an offset or a way of grouping."""
        every = [node for x in self.factors([], effects=False) for node in walk(x.node)]
        keys = {id(x.args[0]) for x in every if isinstance(x, Apply) and x.function == "by_level"}
        return list({x.name: None for x in every if isinstance(x, Read) and id(x) not in keys})

    def crossed(self, names: Sequence[str]) -> list[list[str]]:
        """Some variables, in sets of which no term or offset reads two."""
        blocks = [block for design in self.designs.values() for block in design.blocks]
        sets = [[name] for name in names]
        for factors in [block.factors for block in blocks] + [(x,) for x in self.values.values()]:
            read = {name for factor in factors for name in factor.columns}
            joined = [name for own in sets if read.intersection(own) for name in own]
            sets = [own for own in sets if read.isdisjoint(own)] + [joined] * bool(joined)
        return sets

    @property
    def grouping(self) -> list[str]:
        """The names of the columns that form groups."""
        groups = [names for key, names in self.groups.items() if key.startswith("group")]
        groups += [series.groups for series in self.series]
        return list(dict.fromkeys(name for names in groups for name in names))

    def factors(self, keys: Iterable[str], *, effects: bool = True) -> list[FormulaFactor]:
        """The factors behind some of the values and the designs, and perhaps the `effects`."""
        designs = [x for key, x in self.designs.items() if effects or not is_random(key)]
        blocks = [block for design in designs for block in design.blocks]
        blocks += [smooth.penalised for smooth in self.smooths.values()]
        found = [self.values[key] for key in keys] + [x for block in blocks for x in block.factors]
        return list(dict.fromkeys(found + [series.time for series in self.series if effects]))

    def apply(
        self,
        table: Table,
        device: str | None,
        *,
        observed: bool = False,
        effects: bool = True,
        strata: bool = False,
        missing: str = "raise",
    ) -> Data:
        """The arrays for new rows. Unless `observed`, they need no response, and "y" is zero.

        Without `effects` they need no grouping column, and those of groups add nothing to them.
        """
        wanted = lambda key: self._predicts_with(key, table) or (strata and role(key) == "strata")
        keys = [key for key in self.values if observed or wanted(key)]
        arrays, levels, rows = self.arrays(table, keys, effects=effects, missing=missing)
        slack, main = arrays.pop("aliased"), self.designs["x"]
        count = main.aliases.shape[1]
        slack[:, count - main.absorbed : count] = 0  # A stratum's baseline makes up for those.
        if (lost := self.off_design(slack)).any():
            warn(
                f"{rows.name(int(lost.argmax()))} combines its predictors as no fitted row did, "
                "and needs a column that was dropped as aliased, so its prediction is arbitrary"
            )
        tensors = {key: hold(array, device, copy=False) for key, array in arrays.items()}
        return Data(tensors, levels, rows, len(arrays["y"]))

    @staticmethod
    def off_design(aliased: np.ndarray) -> np.ndarray:
        """Which rows of the array "aliased" are outside the span of the fitted rows."""
        return np.asarray((abs(aliased) > _ROUNDING).any(axis=1))

    def without_effects(self, length: int) -> dict[str, np.ndarray]:
        """The arrays with which groups add nothing to any row."""
        arrays: dict[str, np.ndarray] = {key: np.zeros(length, np.int64) for key in self.groups}
        for key in filter(is_random, self.designs):
            arrays[key] = np.zeros((length, len(self.designs[key].kept)))
        for i in range(len(self.series)):
            arrays[f"cells{i}"] = np.zeros((length, 2), np.int64)
            arrays[f"steps{i}"] = np.full((length, 2), NEVER)
        return arrays

    def arrays(
        self, table: Table, keys: Sequence[str], *, effects: bool = True, missing: str = "raise"
    ) -> tuple[dict[str, np.ndarray], dict[str, tuple[Any, ...]], Rows]:
        """As `apply`, in NumPy, for some of the values. "aliased" is for `off_design`."""
        factors = self.factors(keys, effects=effects)
        coded, read, length, rows = self._read(
            table, factors, self.grouping if effects else [], missing
        )
        arrays, levels = {"y": np.zeros(length)}, dict(self.group_levels)
        arrays |= {"precision": np.ones(length)} if "precision" in self.values else {}
        arrays |= self.plain_arrays(keys, coded, length, rows)
        slack = []
        for key, design in self.designs.items():
            if effects or not is_random(key):
                own, off = design.arrays(key, coded, length, rows)
                arrays |= own
                slack.append(off)
        arrays["aliased"] = np.hstack(slack)
        if not effects:
            return arrays | self.without_effects(length), levels, rows
        for key in filter(lambda key: key.startswith("group"), self.groups):
            column = self._codes(read, self.groups[key], levels[key])
            arrays[key], levels[key] = column.values, column.levels or ()
        for i, series in enumerate(self.series):
            times = Column(series.time.name, coded[series.time])
            groups = self._codes(read, series.groups, series.levels).values
            places = series.arrays(cell_keys(times, groups, rows))
            arrays |= {f"{key}{i}": x for key, x in places.items()}
            levels[f"unseen{i}"] = tuple(range(places["unseen"].max(initial=SPARE - 1) + 1))
        return arrays, levels, rows

    def _codes(
        self, read: Mapping[str, Column], names: Iterable[str], known: tuple[Any, ...]
    ) -> Column:
        members = [read[x].take(None).recode(self.members[x], extend=True) for x in names]
        return combined(members).take(None).recode(known, extend=True)

    def add_series(self, series: TimeIndex) -> None:
        """Take on an autoregression, with labels for its cells."""
        i, labels = len(self.series), [f"{series.levels[g]}:{at}" for g, at in zip(*series.cells)]
        self.series.append(series)
        for key, levels in [(f"unseen{i}", tuple(range(SPARE))), (f"cells{i}", tuple(labels))]:
            self.groups[key], self.group_levels[key] = (*series.groups, series.time.name), levels

    def with_cells_of(self, table: Table, missing: str) -> Recipe:
        """The recipe for a fit to other rows, whose own cells its autoregressions run over."""
        coded, read, _, rows = self._read(table, self.factors(self.values), self.grouping, missing)
        new = replace(self, series=[], groups={**self.groups}, group_levels={**self.group_levels})
        for series in self.series:
            groups = self._codes(read, series.groups, series.levels)
            keys = cell_keys(Column(series.time.name, coded[series.time]), groups.values, rows)
            new.add_series(replace(series, levels=groups.levels or (), keys=np.unique(keys)))
        return new

    def _predicts_with(self, key: str, table: Table) -> bool:
        if key == "precision":  # Rows that have none get a weight of 1.
            factor = self.values[key]
            return factor.digest is None and None not in map(table.find, factor.columns)
        return key.rstrip("0123456789") not in OBSERVED

    def _read(
        self,
        table: Table,
        factors: list[FormulaFactor],
        grouping: Sequence[str] = (),
        missing: str = "raise",
    ) -> tuple[dict[FormulaFactor, np.ndarray], dict[str, Column], int, Rows]:
        """Some factors, coded, on new rows; and the columns read, their length and their rows."""
        for factor in factors:
            if factor.digest == "":
                raise ValueError(
                    f"{factor.name} was given as an array, or as Python that was not saved, so new "
                    "rows have none; make the model again with a column's name there"
                )
        used = list(dict.fromkeys(name for factor in factors for name in factor.columns))
        for name in grouping:
            if name not in used and table.find(name) is None:
                raise ValueError(
                    f"predictions need the column {name!r}, which the new data lack; for a new, "
                    "typical group, fill it with a level that the fit has not seen"
                )
        read = table.read_rows([*used, *grouping])
        length = common_length(read)
        if length is None:  # No term reads a column, but a mapping's others show how many rows.
            lengths = (common_length(table.read_rows([name])) or 0 for name in table.names)
            length = table.length or max(lengths, default=0)
        columns = on_new_rows(factors, read, length, self.expected)
        needed = [*columns.values(), *[read[name] for name in grouping]]
        rows = complete(table, read.values(), needed, missing)
        if rows.dropped:
            length -= rows.dropped
            columns = {factor: rows.select(column) for factor, column in columns.items()}
            read = {name: rows.select(column) for name, column in read.items()}
        return {x: x.coded(column) for x, column in columns.items()}, read, length, rows

    def plain_arrays(
        self,
        keys: Iterable[str],
        coded: Mapping[FormulaFactor, np.ndarray],
        length: int,
        rows: Rows,
    ) -> dict[str, np.ndarray]:
        """The arrays of some of the values, and of the smooths."""
        values = {key: self.values[key] for key in keys}
        arrays = {key: _checked(key, x.name, coded[x], rows) for key, x in values.items()}
        if "event" in arrays:
            arrays["right"] = ~arrays.pop("event")
        for key, smooth in self.smooths.items():
            arrays[key] = design_matrix([smooth.penalised], coded, length, rows)
        return arrays


def role(key: str) -> str:
    """What messages call one of a recipe's values."""
    return _ROLES.get(key, key.rstrip("0123456789"))


def _checked(key: str, name: str, values: np.ndarray, rows: Rows) -> np.ndarray:
    """An array that the model may keep, for one of the recipe's values."""
    if values.shape[1:] not in ((), (1,)) or values.dtype.kind == "c":
        raise ValueError(f"the {role(key)} {name!r} must give one real number a row")
    values = values if is_lent(values) else values.astype(float).ravel()
    refuse_infinite(name, values, rows)
    if key in FLAGS:
        # In R's tables of survival, 1 is censored and 2 is an event.
        meaning, option = ("seen", "event") if key == "event" else ("censored", "censored")
        odd = (values != 0) & (values != 1)
        rule = (
            f"true (or 1) where the outcome is {meaning} and false (or 0) elsewhere; write a "
            f"condition, such as {option}='status == {1 + (key == 'event')}'"
        )
    elif key == "trials":
        odd, rule = (values < 0) | (values != values.round()), "a whole number, 0 or more"
    elif key == "precision":
        odd, rule = values <= 0, "positive, so leave out rows that should not count"
    else:
        return values
    if odd.any():
        where = f"{values[odd][0]:g} in {rows.name(int(odd.argmax()))}"
        raise ValueError(f"the {role(key)} {name!r} is {where}; it must be {rule}")
    return values.astype(bool) if key in FLAGS else values


def joint_codes(columns: list[Column]) -> np.ndarray:
    """A number for each row's combination of levels."""
    counts = [len(column.levels or ()) for column in columns]
    return np.ravel_multi_index([column.values for column in columns], counts)


def combined(columns: list[Column]) -> Column:
    """A column of the combinations of some columns' levels that occur."""
    if len(columns) == 1:
        return columns[0]
    name, counts = ":".join(x.name for x in columns), [len(x.levels or ()) for x in columns]
    distinct, codes = np.unique(joint_codes(columns), return_inverse=True)
    places = np.unravel_index(distinct, counts)
    labels = [np.fromiter(x.levels or (), object)[at] for x, at in zip(columns, places)]
    levels = tuple(":".join(map(str, together)) for together in zip(*labels))
    if len(set(levels)) < len(levels):
        raise ValueError(
            f"two groups of {name!r} have one label; take the colons out of its levels"
        )
    return Column(name, codes, None, levels, declared=True)
