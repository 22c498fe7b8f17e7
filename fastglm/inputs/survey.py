"""The first pass over a source, which finds its classes, levels and totals and keeps a sample of its rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastglm._typing import Array
from fastglm.design.batches import CHANGED, HELD_NUMBERS, BatchedRows, Source, concatenate
from fastglm.design.observations import RUN, Observations, counted_rows
from fastglm.design.schema import Categorical, FrameView, Recipe, Schema
from fastglm.design.schema.recoding import is_recodable, recoding
from fastglm.inputs.batch import Batch, naming_batch
from fastglm.inputs.tables import NamingBadValues, match_schema
from fastglm.inputs.targets import Numbers, class_codes, is_nonzero, read_labels, read_offset
from fastglm.solvers.least_squares.incremental import Scatter, SufficientStats, most_summed


class Piece(NamedTuple):
    """The rows of one batch that drew a ticket below `rate`, in the order of their tickets."""

    batch: Batch
    tickets: Array
    rate: float

    @classmethod
    def drawn(cls, batch: Batch, counted: Array | None, rate: float) -> "Piece":
        """Each short run of rows gets a ticket, in a sequence that no period in the data can match."""
        n_rows = batch.n_rows if counted is None else len(counted)
        tickets = np.arange(-(-n_rows // RUN)) * 0.6180339887498949 + batch.index * 0.4142135623730951
        tickets -= np.floor(tickets)
        runs = np.flatnonzero(tickets < rate)
        rows = (RUN * runs[tickets[runs].argsort(), None] + np.arange(RUN)).ravel()
        rows = rows[rows < n_rows]
        return cls(batch.take(rows if counted is None else counted[rows]), tickets[rows // RUN], rate)

    def thinned(self, rate: float, *, copy: bool) -> "Piece":
        count = int(self.tickets.searchsorted(rate))
        if count == len(self.tickets):
            return self._replace(rate=min(rate, self.rate))
        return Piece(self.batch.take(np.arange(count) if copy else slice(count)), self.tickets[:count], rate)


@dataclass(frozen=True)
class Sample:
    pieces: tuple[Piece, ...]
    n_kept: int
    n_counted: int  # the rows of positive weight that it was drawn from
    fewest: int  # to keep of a small source
    most: int

    def rate(self, n_rows: float) -> float:
        """The share to keep of this many rows. It never rises, so no dropped row is wanted later."""
        return min(n_rows, self.most, max(self.fewest, n_rows / 16)) / n_rows

    def thinned(self, *, copy: bool) -> "Sample":
        rate = self.rate(self.n_counted)
        pieces = tuple(piece.thinned(rate, copy=copy) for piece in self.pieces if piece.tickets[0] < rate)
        return replace(self, pieces=pieces, n_kept=sum(len(piece.tickets) for piece in pieces))

    def __add__(self, other: "Sample") -> "Sample":
        both = Sample(
            self.pieces + other.pieces,
            self.n_kept + other.n_kept,
            self.n_counted + other.n_counted,
            max(self.fewest, other.fewest),
            max(self.most, other.most),
        )
        return both.thinned(copy=True) if both.n_kept > 3 * both.most else both


class Classes(NamedTuple):
    labels: Array
    totals: Array  # of the weights

    @classmethod
    def of(cls, y: Array, weights: Array | None) -> "Classes":
        labels, codes = read_labels(y, len(y))
        return cls(labels, np.bincount(codes.astype(np.intp), weights).astype(np.float64))

    def joined(self, other: "Classes") -> "Classes":
        if isinstance(self.labels[0], str) != isinstance(other.labels[0], str):
            raise ValueError(f"y has labels of mixed types: {self.labels[0]!r} and {other.labels[0]!r}.")
        return Classes.of(*map(np.concatenate, zip(self, other, strict=True)))


class Squares(NamedTuple):
    """The sums of least squares, and the columns that they are in."""

    scatter: Scatter
    schema: Schema

    def in_schema(self, schema: Schema) -> Scatter:
        if schema == self.schema:
            return self.scatter
        return self.scatter.recoded(*recoding(self.schema, schema, self.scatter.n_targets))

    def sufficient_stats(self, schema: Schema, ridge: Array | float) -> SufficientStats | None:
        """Their square root in this schema, if they are accurate enough to solve from."""
        if (scatter := self.in_schema(schema)).is_safe(ridge):
            return scatter.digest()
        # A factor's levels sum to one, which a small ridge leaves ill-conditioned but is known exactly.
        terms = [t.with_base() if isinstance(t, Categorical) else t for t in schema.terms]
        if (fewer := replace(schema, terms=terms)) != schema and (sums := self.sufficient_stats(fewer, 0.0)):
            return sums.recoded(*recoding(fewer, schema, scatter.n_targets))
        return None


@dataclass(frozen=True)
class Encoder:
    """Turns a batch into observations. It travels to the workers of a cluster."""

    schema: Schema
    n_outputs: int
    numbers: Numbers | None  # `None` if y holds classes
    classes: Array | None = None
    class_weights: Array | None = None

    def __call__(self, batch: Batch) -> Observations:
        weights, counted = batch.weights, counted_rows(batch.weights)
        with naming_batch(batch.index):
            if self.numbers:
                y = self.numbers.read(batch.y, batch.n_rows, weights).y
            else:
                y = class_codes(batch.y, batch.n_rows, np.asarray(self.classes), counted, f" {CHANGED}")
            if self.class_weights is not None:
                weights = self.class_weights[y.astype(np.intp)] * (1 if weights is None else weights)
            design = match_schema(batch.table, self.schema, "The model", counted)
            offset = read_offset(batch.offset, batch.n_rows, self.n_outputs, design.offset)
        return Observations(design, y, weights, offset)


@dataclass(frozen=True)
class Survey:
    """What is known of some batches."""

    n_rows: int
    n_batches: int
    weight: float
    draft: Schema
    first_y: Array  # one row, which shows the shape
    classes: Classes | None
    sample: Sample
    squares: Squares | None  # if they were asked for, and the columns are few enough
    widest: float  # what few enough is
    has_weights: bool
    has_offset: bool  # other than 0

    def rows(self, source: Source, encode: Encoder) -> BatchedRows:
        def weighted(piece: Piece) -> Observations:
            block = encode(piece.batch)
            block.weights = block.weight_of_each() / piece.rate
            return block

        kept = concatenate([weighted(piece) for piece in self.sample.thinned(copy=False).pieces])
        if not (sampled := kept.total_weight()):  # class_weight gave nothing to each class in the sample
            kept.weights, sampled = np.ones(kept.n_rows), kept.n_rows
        assert kept.weights is not None
        kept.weights *= self.weight / sampled
        return BatchedRows(source, encode, kept, self.n_rows, self.n_batches)


@dataclass(frozen=True)
class Surveyor:
    """Surveys a batch, and joins surveys. It travels to the workers of a cluster."""

    numbers: Numbers | None  # `None` if y holds classes
    recipe: Recipe
    wants_squares: bool
    known: Schema | None = None  # a fitted model's, which needs no learning

    def __call__(self, batch: Batch) -> Survey:
        counted = counted_rows(batch.weights)
        weight = batch.n_rows if batch.weights is None else float(batch.weights.sum())
        with naming_batch(batch.index):
            draft = self.known or self.recipe.learn(batch.table, counted)
            y = self.numbers.read(batch.y, batch.n_rows, batch.weights).y if self.numbers else batch.y
            classes = None if self.numbers else Classes.of(y, batch.weights)
        width, squares, widest = draft.width, None, most_summed(_numbers_a_row(batch.table))
        if self.wants_squares and weight and width <= widest and is_recodable(draft):
            block = Encoder(draft, y[0].size, self.numbers)(batch)
            with naming_batch(batch.index), NamingBadValues(draft, block):
                squares = Squares(Scatter.of(block), draft)
        sample = self._sample(batch, counted, width, is_needed=squares is None)
        has = batch.weights is not None, is_nonzero(batch.offset)
        return Survey(batch.n_rows, 1, weight, draft, y[:1].copy(), classes, sample, squares, widest, *has)

    def _sample(self, batch: Batch, counted: Array | None, width: int, is_needed: bool) -> Sample:
        """Enough rows for a start and a Hessian, or else for the centre and the costs."""
        most = max(int(HELD_NUMBERS / _numbers_a_row(batch.table)), 64)
        most = min(most, max(600 * width, 20_000) if is_needed else 1000)
        n_counted = batch.n_rows if counted is None else len(counted)
        sample = Sample((), 0, n_counted, max(100 * width, 5000), most)
        if not n_counted:
            return sample
        rate = max(sample.rate(batch.n_known * n_counted / batch.n_rows), min(4 * RUN / n_counted, 1))
        piece = Piece.drawn(batch, counted, rate)
        return replace(sample, pieces=(piece,), n_kept=len(piece.tickets))

    def join(self, a: Survey, b: Survey) -> Survey:
        if a.first_y.shape != b.first_y.shape:
            raise ValueError(
                f"A row of y has the shape {a.first_y.shape[1:]} in some batches but not in all."
            )
        draft, squares = self.known or a.draft.merge(b.draft), None
        if not (a.weight and b.weight):
            squares = a.squares or b.squares
        elif a.squares and b.squares and draft.width <= a.widest:
            squares = Squares(a.squares.in_schema(draft) + b.squares.in_schema(draft), draft)
        return Survey(
            a.n_rows + b.n_rows,
            a.n_batches + b.n_batches,
            a.weight + b.weight,
            draft,
            a.first_y,
            a.classes and b.classes and a.classes.joined(b.classes),
            a.sample + b.sample,
            squares,
            a.widest,
            a.has_weights or b.has_weights,
            a.has_offset or b.has_offset,
        )


def _numbers_a_row(table: Any) -> Any:
    """With four for y, the weight, the offset and the ticket."""
    is_frame = isinstance(table, FrameView)
    return 4 + (len(table.labels) if is_frame else table.n_dense + 2 * table.nonzeros_a_row)
