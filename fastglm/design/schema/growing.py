"""A factor to which a stream adds levels."""

from functools import cached_property
from typing import Any

import numpy as np

from fastglm._typing import Array
from fastglm.design.schema.categorical import Categorical, is_sorted
from fastglm.design.schema.frames import FrameView
from fastglm.design.schema.levels import NO_COLUMN, UNSEEN


class GrownCategorical(Categorical):
    """Its first levels keep their `reserved` columns. Later ones are appended to the design as they come.

    A level's number is its column among the reserved ones, or `reserved` plus its column among all that the
    schema has appended. Each growth makes a new term, which shares the index and sees more of it, so the old
    one stays valid. Users see the levels in order, which is only worked out when they look.
    """

    def __init__(self, levels: list[Any], numbers: Array, reserved: int, **own: Any) -> None:
        """The fields of `Categorical`, and the number of each level."""
        super().__init__(levels=levels, **own)
        if type(numbers) is not np.ndarray or numbers.dtype != np.int32 or numbers.shape != (len(levels),):
            raise ValueError("A grown factor needs a number for each level.")
        if type(reserved) is not int or not (
            0 <= reserved <= len(levels)
            and np.array_equal(np.sort(numbers[numbers < reserved]), np.arange(reserved))
        ):
            raise ValueError("A grown factor must fill the columns that it has reserved.")
        limit = int(numbers.max(initial=-1)) + 1
        vars(self).update(numbers=numbers, reserved=reserved, width=len(levels), limit=limit)

    def __eq__(self, other: object) -> bool:
        """Whether users see the same coefficients."""
        return isinstance(other, Categorical) and Categorical.fields(self) == Categorical.fields(other)

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"numbers": self.numbers, "reserved": self.reserved}

    @cached_property
    def _in_order(self) -> tuple[list[Any], Array]:
        """Sorted if the first levels were, with the missing one last."""
        levels, numbers = self.index.items(self.limit)
        order = [k for k in numbers.argsort().tolist() if levels[k] is not None]
        if is_sorted([levels[k] for k in order if numbers[k] < self.reserved]):
            order = _sorted(order, levels)
        order += [levels.index(None)] if len(order) < len(levels) else []
        return [levels[k] for k in order], numbers[order]

    @cached_property
    def levels(self) -> list[Any]:  # type: ignore[override]
        return self._in_order[0]

    @cached_property
    def numbers(self) -> Array:
        return self._in_order[1]

    def columns_of(self, view: FrameView, rows: Array | None) -> tuple[Array, Array]:
        codes, table = super().columns_of(view, rows)
        columns = np.full(self.limit + 1, NO_COLUMN, np.int32)
        columns[self.numbers] = np.arange(self.width)
        return codes, columns[table]


def grown(factor: Categorical, view: FrameView, rows: Array | None, n_appended: int) -> Categorical:
    """The factor with the levels that `rows` bring, which follow `n_appended` other columns."""
    codes, table = factor.look_up(view)
    are_new = (codes if table is None else table) == UNSEEN
    if table is not None and are_new.any():
        are_new &= view.used(factor.column, rows)
    if not are_new.any():
        return factor
    index, first = factor.index, factor.reserved + n_appended
    if len(index) > factor.width + len(factor.base) + (factor.missing == "error"):
        index = factor.new_index()  # a call that failed, or a copy of the model, has added other levels
    if table is None and rows is None and not factor.index.others:
        del view.found[factor.column, factor.index, factor.limit]
        limit = index.add_texts(view.column(factor.column).cells, codes, first)
        view.found[factor.column, index, limit] = codes, None
    elif new := factor.new_levels(view, rows):  # the slower way, level by level
        index.assign(new, np.arange(first, limit := first + len(new), dtype=np.int32))
    else:
        return factor
    term = object.__new__(GrownCategorical)
    kept = {name: vars(factor)[name] for name in ("column", "base", "missing", "unseen")}
    width = factor.width + limit - first
    vars(term).update(kept, index=index, limit=limit, reserved=factor.reserved, width=width)
    return term


def _sorted(order: list[int], levels: list[Any]) -> list[int]:
    try:
        return sorted(order, key=levels.__getitem__)
    except TypeError:  # levels of mixed types have no order
        return order
