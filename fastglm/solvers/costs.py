"""What work costs, in rough nanoseconds on one core. Costs choose among routes, and never set accuracy."""

from fastglm._kernels import kernels
from fastglm.design.observations import Observations

PYTHON_STEP = 15_000  # the interpreter's share of a step, besides its pass: batch.py, small logistic
CHEAP_PASS = 300_000  # one that there is no point in saving
VECTOR_WORK = 8  # of an L-BFGS step, for each coefficient
FEW_COLUMNS = 64  # whose Gram matrix costs nothing, however few the rows
SMALL_MATRIX, LARGEST_MATRIX, LAST_RESORT_MATRIX = 2**22, 2**25, 2**26  # entries

# Linear algebra (benchmarks in least_squares.py)
PROBES, PROBING_PASSES = 8, 60  # the outputs and passes of a typical search for dependent columns
LONG_ROW = 90  # a pass's work on one row, from which conjugate gradients on the duals beat L-BFGS: Routes
SPARSE_ENTRY = 0.1  # a pass's work for each entry of X, below which most of them are zeros: Routes
SMALLEST_FACTORED = 64  # the side of a matrix below which its eigenvectors cost next to nothing: LeaveOneOut
FACTORS_A_SPECTRUM = 12  # Cholesky factors, with their inverses, that cost as much as those: LeaveOneOut
QR_BUDGET = 30  # Gram matrices: the dearest QR that the choice among equal optima is worth
SPARSEST_SUMMED = 16  # columns for each number of a row, beyond which passes beat a Gram matrix a batch


def suits_dense_copy(rows: Observations) -> bool:
    """Whether X is dense enough, or small enough, to factor by QR."""
    n_stored = rows.design.n_dense + rows.design.nonzeros_a_row
    return n_stored > SPARSE_ENTRY * rows.n_columns or qr(rows.n_columns, rows.n_rows) < SMALL_ELIMINATION


def turning_pays(rows: Observations, n_outputs: int, n_fits: int) -> bool:
    """Whether fits of ten passes each cost less in the span of the rows: RowSpacePath."""
    design, n_rows = rows.design, rows.n_rows
    turning = n_rows**2 * (0.01 * (design.n_dense + n_rows) + design.nonzeros_a_row)
    saving = rows.pass_cost(n_outputs, kernels.GRADIENT) - 0.3 * n_rows**2 * (1 + n_outputs // 8)
    return n_rows <= min(4000, rows.n_columns / 2) and turning < 10 * n_fits * saving


# Factors of many levels (benchmarks in effects.py)
RIDGE_PASSES, UNPENALISED_PASSES = 30, 300  # the elimination that L-BFGS is worth, in passes
SMALL_ELIMINATION = 5e7  # is never worth avoiding


def elimination(n_rows: int, n_factors: int, n_levels: int, n_border: int) -> float:
    """To eliminate some factors' levels from a Hessian that has `n_border` other columns."""
    dense = n_levels * n_border * (3 + 0.01 * n_border) + cholesky(n_border)
    return dense + n_rows * (n_factors - 1) * (40 + 20 * -(-n_border // 8))


# Many models (benchmarks in many_models.py)
MANY_TARGETS = 16  # from which they fill vectors enough to be taken a block at a time
SHARED_SET_SAVING = 6  # the cost of wide lassos apart, over that on working sets that they share
TILED_PRODUCT = 0.03  # one term of a product of matrices


def sparse_fit(pass_cost: float) -> float:
    """One lasso by working sets: a few passes and a few dozen steps."""
    return 6 * pass_cost + 30 * PYTHON_STEP


def descent_on_gram(size: int) -> float:
    """One elastic net from a Gram matrix of this side."""
    return 1000 + 3 * size**2


def row_of_a_group(size: int) -> float:
    """To fit a small group with `size` coefficients, for each of its rows."""
    return 20 + size * (1 + size / 8)


def iteration(pass_cost: float, size: int) -> float:
    """One step of L-BFGS on `size` coefficients."""
    return pass_cost + PYTHON_STEP + VECTOR_WORK * size


def cholesky(size: int) -> float:
    """To fill, mirror and factor a matrix of this side."""
    return size**2 * (3 + size / 200)


def qr(n_rows: int, n_columns: int) -> float:
    return 0.1 * n_rows * n_columns**2


def is_qr_cheap(n_rows: int, n_columns: int, is_convex: bool) -> bool:
    """Beside a fit, which takes many more steps under a loss that is not convex."""
    return qr(n_rows, n_columns) < (CHEAP_PASS if is_convex else SMALL_ELIMINATION)


def hessian_fits(n_entries: int, pass_cost: float) -> bool:
    """Whether a matrix is small, outright or beside the data."""
    return n_entries <= SMALL_MATRIX or n_entries <= min(pass_cost, LARGEST_MATRIX)


def least_squares_by_iterating(pass_cost: float, n_targets: int) -> float:
    """A few hundred passes for each target, and the set-up."""
    return 300 * pass_cost * n_targets + 1e6


def is_small_table(n_rows: int, n_columns: int, is_smooth: bool) -> bool:
    """Whether Newton's method in one kernel beats passes from Python (batch.py, small logistic)."""
    return n_rows * (20 + n_columns) ** 2 < (3e6 if is_smooth else 1e7)


def is_worth_polishing(pass_cost: float) -> bool:
    """Whether steps cost so little that a fit goes on for digits beyond those that the check asks for."""
    return pass_cost < CHEAP_PASS


# Proximal Newton (benchmarks in paths.py)
PASSES_A_SWEPT_FIT = 40  # that cost as much as a fit's sweeps, on columns that are little correlated: Wide
PASSES_TO_PACK = 5  # to copy the columns as float32: Wide
PACKING_OVERHEAD = 3_000_000  # of the Python around sweeps, beyond that around a Gram matrix: Path
PASSES_A_SCREENED_FIT, PASSES_A_SCREENED_ALPHA = 8, 0.5  # of least squares by working sets: Path
PASSES_A_RIDGE_PATH_GRAM = 60  # the dearest Gram matrix that the fits of a ridge path repay: CrossValidation
GRAM_ENTRY_A_ROW, GRAM_ENTRY = 0.01, 10  # to sum one entry of a Gram matrix, and to keep it: Path


def ridge_fit(pass_cost: float) -> float:
    """One fit of a ridge path, from the one before: CrossValidation."""
    return 5 * pass_cost + 2e5


def face_factor(size: float) -> float:
    """To set up a Gram matrix for coordinate descent, and to follow its faces with a factor: Wide."""
    return size**2 * (6 + size / 150)


def block_sweeps(size: float) -> float:
    """The sweeps of one fit of groups over a Gram matrix: Constraints."""
    return 6 * size**2


def curved_faces(size: float) -> float:
    """The factors of one fit under a penalty whose curvature changes: Powers."""
    return size**3 / 20


def row_factors(n_rows: int, n_outputs: int, pass_cost: float) -> float:
    """To sum and factor a weighted X X' for each output, and for several to invert them: WeakPenalty."""
    return cholesky(n_rows) * (1 if n_outputs == 1 else 5 * n_outputs) + 0.03 * n_rows * pass_cost


def before_interior_point(factors: float, pass_cost: float, size: int) -> float:
    """The descent that is worth trying first: about a third of that method's steps: WeakPenalty."""
    return 1e8 + 8 * (factors + 20 * pass_cost + 150 * size)


# Stochastic gradient descent (benchmarks in sgd.py)
SGD_PIECE = 1_000_000  # the learning that repays encoding its rows apart, and handing them to another core
SHUFFLED_IN_PLACE = 8, 100  # the most columns of a table that lies by columns, with few rows and with many
LARGEST_SHUFFLED_COPY = 2**27  # numbers


def sgd_row(n_entries: float, n_outputs: int) -> float:
    """To learn a row."""
    return 30 + n_entries * (1.5 + n_outputs / 2)
