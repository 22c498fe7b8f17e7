"""The kernels' interface, which is the same for every instruction set."""

from typing import Any

from fastglm._typing import Array

# vectors.pxi
def widest_supported() -> int: ...

# storage.pxi
def first_aligned(numbers: Array) -> int: ...

class Matrix:
    has_plain_columns: bool
    def __init__(
        self, n_rows: int, dense: Array | list[Array] | None, csr: tuple[Any, ...] | None, picks: Array | None
    ) -> None: ...

# scans.pxi
def check_compressed(
    values: Array, indices: Array, starts: Array, n_major: int, n_minor: int, for_rows: Any = None
) -> None: ...
def merge_duplicates(indices: Array, starts: Array, values: Array | None) -> int: ...
def mark_levels(codes: Array, used: Array) -> None: ...
def narrowed(matrix: Matrix) -> tuple[Matrix, Array]: ...
def fingerprints(cells: Cells) -> Array: ...
def checksum(array: Array) -> int: ...
def rank_small_integers(labels: Array, ranks: Array) -> list[int] | None: ...

# pieces.pxi
def code_values(x: Array, values: Array, codes: Array) -> int: ...
def write_pieces(
    breaks: Array,
    origins: Array,
    scale: float,
    firsts: Array,
    powers: Array,
    x: Array,
    first_of_row: Array,
    values: Array,
    start: int,
    stop: int,
) -> None: ...

# losses.pxi
TWEEDIE: int
BINOMIAL: int
NEGATIVE_BINOMIAL: int
HUBER: int
SOFTMAX: int
IDENTITY: int
LOG: int
LOGIT: int
PROBIT: int
CLOGLOG: int
INVERSE: int
OBSERVED: int
EXPECTED: int
POSITIVE: int

# arithmetic.pxi
def inner(a: Array, b: Array) -> float: ...
def add_multiple(out: Array, factor: float, x: Array) -> None: ...
def all_finite(x: Array) -> bool: ...
def add_then_inner(out: Array, scale: float, factor: float, x: Array, other: Array) -> float: ...
def add_ridge(sums: Array, ridge: Array, theta: Array) -> float: ...
def invert_diagonal(
    sums: Array, squares: Array, ridge: Array, fit_intercept: bool, tolerance: float
) -> None: ...
def solve_diagonal(means: Array, inverse: Array, x: Array) -> None: ...

# tiles.pxi
class Cholesky:
    size: int
    rank: int
    def __init__(
        self, H: Array, ridge: Array, tolerance: float, for_rows: Any = ..., floors: Array = ...
    ) -> None: ...
    def solve(self, right: Array) -> Array: ...
    def write_upper(self, out: Array) -> None: ...

# effects
def mark_clashes(matrix: Matrix, clashes: Array, start: int, stop: int) -> None: ...
def write_levels(matrix: Matrix, owners: Array, out: Array, start: int, stop: int) -> None: ...
def add_border_products(matrix: Matrix, centre: Array, places: Array, n_border: int, *rest: Any) -> None: ...
def add_cell_weights(cells: Array, weights: Array | None, out: Array) -> None: ...
def group_cells(levels: Array, n_others: int, starts: Array, codes: Array, cells: Array) -> None: ...
def eliminate_groups(
    cells: tuple[Array, ...], visits: Array, inverses: Array, n_others: int, width: int, *rest: Any
) -> None: ...
def label_islands(firsts: Array, seconds: Array, size: int) -> Array: ...

class LaplacianFactor:
    rank: int
    def __init__(
        self,
        cells: tuple[Array, ...],
        visits: Array,
        inverses: Array,
        own_ridge: Array,
        ridge: Array,
        order: Array,
    ) -> None: ...
    def solve(self, right: Array) -> Array: ...

# panels.pxi
def mirror_gram(gram: Array, size: int, n_dense: int) -> None: ...

# columns.pxi
def write_dense(matrix: Matrix, centre: Array | None, start: int, out: Array) -> None: ...
def write_extents(matrix: Matrix, low: Array, high: Array, start: int, stop: int) -> None: ...
def write_ninther(matrix: Matrix, out: Array) -> None: ...

# predictions.pxi
TWO_CLASSES: int
LIKELIEST_CLASS: int
LARGEST_SIZE: int
SOFTMAX_CLASSES: int
ONE_VS_REST_CLASSES: int

def predict(
    matrix: Matrix,
    coef: Array,
    intercept: Array,
    offset: Array | None,
    response: int,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
def add_transposed_product(
    matrix: Matrix, centre: Array | None, R: Array, start: int, stop: int, out: Array
) -> None: ...

# sums.pxi
GRADIENT: int
DIAGONAL: int
DIAGONALS: int
GRAM: int
CLASS_BLOCKS: int
FULL_HESSIAN: int
SINGLE: int

class Batch:
    def __init__(
        self,
        matrix: Matrix,
        y: Array,
        weights: Array | None,
        offset: Array | None,
        centre: Array | None,
        loss: tuple[int, int, float],
        width: int,
    ) -> None: ...
    def write_curvatures(self, theta: Array, kind: int, out: Array, start: int, stop: int) -> None: ...
    def add_sums(
        self,
        theta: Array,
        order: int,
        kind: int,
        start: int,
        stop: int,
        sums: Array,
        share: tuple[int, int] = ...,
        given: Array | None = ...,
        extents: Array | None = ...,
    ) -> float: ...
    def write_predictors(self, theta: Array, start: int, stop: int, out: Array) -> None: ...

class RowAction:
    def __init__(
        self, batch: Batch, ridge: float, squares: Array, duals: Array, theta: Array, gaps: Array
    ) -> None: ...
    def visit(self, order: Array, pull: float, start: int, stop: int, out: Array) -> None: ...

def add_row_products(
    matrix: Matrix, centre: Array, start: int, stop: int, out: Array, share: tuple[int, int] = ...
) -> None: ...
def mirror_lower(square: Array) -> None: ...
def add_deviations(
    y: Array, predictors: Array | None, shift: float, weights: Array | None, start: int, stop: int, out: Array
) -> None: ...
def response_width(response: int, n_outputs: int) -> int: ...
def write_row_squares(matrix: Matrix, out: Array, start: int, stop: int) -> None: ...
def gram_count(order: int, n_outputs: int) -> int: ...
def second_order_size(order: int, size: int, n_outputs: int) -> int: ...
def row_means(link: int, z: Array, out: Array, start: int, stop: int) -> None: ...
def row_terms(
    code: tuple[int, int, float], y: Array, z: Array, out: Array, start: int, stop: int
) -> None: ...

# online.pxi
HINGE: int
SQUARED_HINGE: int
MODIFIED_HUBER: int
INSENSITIVE: int
SQUARED_INSENSITIVE: int
N_COUNTERS: int
COLUMN: int
CENTRE: int
VARIANCE: int
SCALE: int
SCALE_NOTES: int
RATE: int
COUNT: int
LIMIT: int
SQUARES: int
TAIL_SCALE: int
MEAN_THRESHOLD: int
WEIGHTS: int
MANY_ROWS: int
FIRST_TAG: float
SMALLEST_SCALE: float
ONLY_VISIT: int
FIRST_VISIT: int
FIRST_SHUFFLED_VISIT: int
LATER_VISIT: int
LARGEST_GAIN: float

class StateView:
    def __init__(self, rule: Any, n_columns: int, totals: Array, records: Array, head: Array) -> None: ...

class Journal:
    def save(self, X: Matrix) -> None: ...
    def restore(self) -> None: ...

def read_counters(totals: Array) -> dict[str, float]: ...
def read_weights(state: Any, coef: Array, intercepts: Array) -> None: ...
def start_journal(state: Any, n_entries: int) -> Journal: ...
def learn_rows(state: Any, rows: Any, order: Array | None, start: int, stop: int, visit: int) -> float: ...
def learn_event(state: Any, X: Array | Matrix, y: float) -> float | None: ...
def predict_few(state: Any, X: Array | Matrix, offsets: Array | None, response: int) -> Array | None: ...
def summed_loss(rule: Any, y: Array, z: Array, weights: Array | None) -> float: ...
def shuffle_rows(order: Array, seed: int) -> None: ...

# filters.pxi
def apply_filter(samples: Array, signal: bool, weights: Array, output: Array) -> bool: ...
def adapt_lms(
    samples: Array,
    signal: bool,
    targets: Array,
    outputs: Array,
    errors: Array,
    weights: Array,
    record: Array,
    rule: tuple[float, float, bool, float, float],
) -> bool: ...
def adapt_rls(
    samples: Array,
    signal: bool,
    targets: Array,
    outputs: Array,
    errors: Array,
    weights: Array,
    record: Array,
    forgetting: float,
) -> bool: ...

# inference.pxi
def ridge_sums(eigenvalues: Array, squares: Array, ridge: float) -> tuple[float, float, float]: ...
def write_row_norms(matrix: Matrix, centre: Array, R: Array, out: Array, start: int, stop: int) -> None: ...
def add_group_scores(
    matrix: Matrix, centre: Array, slopes: Array, groups: Array, out: Array, start: int, stop: int
) -> None: ...

# penalties.pxi
def shrink(a: float, b: float, strength: float, power: float) -> float: ...

class PenaltyKernel:
    def __init__(self, spec: Any, n_columns: int, width: int) -> None: ...

# descent.pxi
MOST_CYCLES: int
MOST_SWEEPS: int

class Descent:
    enough: float
    budget: float
    value: float
    pace: float
    most_gain: float
    is_rough: bool
    n_steps: int
    gained: float
    left: float
    def __init__(self, enough: float, most_steps: int) -> None: ...
    def next_pace(self) -> float: ...

# coordinates.pxi
class Quadratic:
    intercept_gain: float
    squared_terms: float
    cost: float
    def expand(self, theta: Array, gradient: Array) -> None: ...
    def penalize(self, alpha: float, frozen: bool) -> None: ...
    def raise_diagonal(self, floor: Array) -> None: ...
    def minimise(self, run: Descent, checkpoint: Any) -> Array: ...

# sweeps.pxi
def write_packed(matrix: Matrix, means: Array, scales: Array, out: Array, start: int, stop: int) -> None: ...

class ColumnModel(Quadratic):
    def __init__(self, store: Any, h: Array, penalty: PenaltyKernel) -> None: ...
    def add_diagonal(self, values: Array) -> None: ...

# gram.pxi
class GramModel(Quadratic):
    lacks_rank: bool
    is_single: bool
    is_on_path: bool
    def __init__(self, H: Array, fit_intercept: bool, penalty: PenaltyKernel) -> None: ...
    def assess(self) -> tuple[float, float, float]: ...
    def follow(self, alphas: Array, run: Descent, loss: float, share: float) -> tuple[Array, Array]: ...
    def write_gradient(self, out: Array) -> None: ...

# coordinate/targets.pxi
OBJECTIVE: int
EXCESS: int
DUALITY_GAP: int
CYCLES: int
N_FINDINGS: int

def solve_targets(
    model: GramModel,
    pulls: Array,
    null_losses: Array,
    share: float,
    run: Descent,
    solutions: Array,
    findings: Array,
) -> None: ...

# leave_one_out.pxi
def write_leave_one_out(
    matrix: Matrix,
    centre: Array,
    factors: tuple[Array, Array, Array],
    y: Array,
    weights: Array | None,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
def add_inverse_forms(factor: Cholesky, vectors: Array, out: Array) -> None: ...

# targets.pxi
TARGET_BLOCK: int

def add_target_products(
    matrix: Matrix,
    centre: Array,
    y: Array,
    shift: Array,
    weights: Array | None,
    start: int,
    stop: int,
    out: Array,
    share: tuple[int, int] = ...,
) -> None: ...
def add_squared_residuals(
    U: Array,
    weights: Array,
    y: Array,
    shift: Array,
    gains: Array,
    C: Array,
    out: Array,
    start: int,
    stop: int,
) -> None: ...

# groups
UNSETTLED: int
CONVERGED: int
SEPARATED: int
MOST_GROUP_COLUMNS: int

def order_by_group(codes: Array, next_place: Array, order: Array) -> None: ...
def predict_by_group(
    matrix: Matrix, groups: Array, coef: Array, intercept: Array, out: Array, start: int, stop: int
) -> None: ...

class GroupRows:
    def __init__(self, batch: Batch, order: Array | None, most_rows: int, fit_intercept: bool) -> None: ...

class GroupNewton:
    def __init__(self, rows: GroupRows, cholesky: Cholesky, rule: dict[str, float]) -> None: ...
    def fit(
        self, ridge: Array, starts: Array, coef: Array, intercept: Array, n_iter: Array, outcomes: Array
    ) -> None: ...

class GroupSoftmax(GroupNewton): ...

class GroupProximal(GroupNewton):
    def penalize(self, penalty: PenaltyKernel, alpha: float) -> None: ...
    def duality_gap(self) -> float: ...

# attributes.pxi
class AttributeReader:
    def __init__(self, vocabulary: Any, learn: bool) -> None: ...
    def read(self, sequences: list[list[Any]]) -> tuple[Array | None, Array, Array]: ...

# crf.pxi
class Tokens:
    def __init__(self, values: Array | None, indices: Array, starts: Array, n_columns: int) -> None: ...

class Chain:
    def __init__(
        self,
        pairs: Any,
        weights: Array,
        bounds: Array,
        rare: Tokens,
        common: Tokens | None = None,
        common_attributes: Array | None = None,
    ) -> None: ...
    def best_paths(self, paths: Array, start: int, stop: int) -> None: ...
    def marginals(self, out: Array, start: int, stop: int) -> None: ...
    def add_sums(self, labels: Array, variances: bool, start: int, stop: int, sums: Array) -> None: ...

NO_COLUMN: int
UNSEEN: int
REFUSED: int
MOST_CROSSED: int

class Cells:
    n_rows: int
    kind: str
    is_coded: bool
    dtype: type
    @staticmethod
    def of_arrow(column: Any) -> Cells: ...
    @staticmethod
    def of_array(array: Array, missing: Array | None = None, *, as_words: bool = False) -> Cells: ...
    @staticmethod
    def of_codes(codes: Array, dictionary: Cells) -> Any: ...
    @staticmethod
    def of_lists(starts: Array, items: Cells, missing: Array) -> Cells: ...
    @staticmethod
    def of_strings(values: Any) -> Cells | None: ...
    def has_blanks(self) -> bool: ...
    def in_place(self) -> Array | None: ...
    def write_numbers(self, out: Array, blank: float, start: int, stop: int) -> None: ...

class Vocabulary:
    def __len__(self) -> int: ...
    def assign(self, cells: Cells, numbers: Array) -> None: ...
    def find(self, cells: Cells, limit: int, out: Array, start: int, stop: int) -> None: ...
    def add(self, cells: Cells, numbers: Array, first: int, start: int, stop: int) -> int: ...
    def items(self, limit: int, *, as_bytes: bool = False) -> tuple[list[Any], Array]: ...

class Placed:
    def place(self, first: int, reserved: int, later: int) -> None: ...

class Feature(Placed): ...

class CodedFeature(Feature):
    def __init__(
        self, width: int, codes: Array, table: Array | None, values: Array | None, scales: Array | None
    ) -> None: ...

class BlankFeature(Feature):
    def __init__(self, cells: Cells, column: int) -> None: ...

class HashedFeature(Feature):
    def __init__(self, bits: int, keys: tuple[Any, ...], columns: list[Cells]) -> None: ...

class RowWriter:
    is_ragged: bool
    is_weighted: bool
    def __init__(self, features: list[Feature], n_rows: int) -> None: ...
    def count(self, counts: Array, origin: int, start: int, stop: int) -> None: ...
    def write(
        self, values: Array, indices: Array, starts: Array, origin: int, start: int, stop: int
    ) -> None: ...

class Field(Placed): ...

class NumberField(Field):
    def __init__(self, key: Any, fills: bool) -> None: ...

class BlankField(Field):
    def __init__(self, key: Any, column: int) -> None: ...

class LevelField(Field):
    def __init__(
        self, key: Any, texts: Vocabulary, others: dict[Any, int], limit: int, allows_unseen: bool
    ) -> None: ...

class HashedField(Field):
    def __init__(self, bits: int, keys: tuple[Any, ...]) -> None: ...

class EventReader:
    def __init__(self, fields: list[Field], n_sparse: int) -> None: ...
    def read(self, event: dict[Any, Any]) -> Matrix | None: ...
