# The state of stochastic gradient descent, and the model that it stands for.
#
# Penalties are applied by dual averaging (Xiao 2010), so a row touches no column but its own. Each column has
# a record, which under the default rule is a scale and then a gradient sum for each output:
#
#     weight = soft(gradient_sum, threshold) / (scale + ridge).
#
# A scale of 0 is not known yet, and the weights then stand in place of the sums. A negative one is no
# scale but a tag: the column is in the head, a dense table of the common columns, which are also centred and
# averaged. The other columns are the tail. The last bits of their scales are notes: see SETTLED.
#
# Under the textbook rules a record is a sum for each output, and weight = shrink * soft(sum, threshold).
# With averaging a lag follows for each, which sums each change times the mass of the iterates before it.
#
# Needs glm/losses, matrix/storage, sgd/losses, simd/vectors.

from cpython.buffer cimport PyBUF_WRITABLE
from libc.float cimport DBL_EPSILON
from libc.math cimport copysign, exp, exp2, fabs, isfinite, log, pow, sqrt

cpdef enum:  # the lines of the head, each with a number for each of its columns
    COLUMN
    CENTRE
    VARIANCE        # the sum of squares about the centre, for each non-zero; 0 if not known
    SCALE
    RATE            # 1 / (scale + ridge); 0 if the scale is not known
    LIMIT           # a value farther from the centre is an outlier
    COUNT           # of the non-zeros
    SUM, SQUARES    # of x - centre, with outliers held to the limit
    SINCE           # the rows that were tallied before these three began
    LOUD_COUNT, LOUD_SQUARES  # those two, when values were last as far from the centre as is usual
    OUTLIERS        # runs ahead of the count while outliers come often
    TAIL_SCALE      # the scale that the column had in the tail
    MEAN_THRESHOLD  # of threshold * rate
    WEIGHTS         # a line for each output, before thresholding; then their means

cpdef enum:
    LONGEST_RUN = 16  # values far from a column's scale, in a row, that are believed however many came before
    SETTLED = 64      # a column with fewer values is young, and its scale may rest on outliers
    # In the tail, a scale's last bits are SETTLED * that run + (1 + the count while it is young, else 0).
    SCALE_NOTES = SETTLED * LONGEST_RUN - 1

cdef extern from *:
    """
    #define TAG -0x1p992  /* with a column's place in the head as its lowest 32 bits */
    """
    const double TAG

cdef extern from "simd.h" nogil:
    ctypedef uint64_t vec_bits
    vec_bits as_bits(vec)
    vec from_bits(vec_bits)
    void prefetch_to_write(const void*)


cdef struct Rule:
    Loss loss
    bint has_classes     # y is the index of a class
    bint has_intercept
    bint adaptive        # the default steps, else eta0 / t**power_t
    double l1, l2, eta0, power_t
    double average_from  # the first row whose iterate is averaged
    double half_life


cdef struct Counters:
    double rows, weight, step
    double threshold, ridge, shrink  # what the penalties have built up
    double mixing                    # the share of the last iterate in the model; the rest is the mean
    # The default rule alone:
    double n_head, is_wide           # the head takes every column until the table proves wide
    double next_tick, next_revision, last_revision, probe  # row numbers
    double tallied, nonzeros         # rows in the columns' statistics; non-zeros that no count holds
    double is_sampled                # those statistics stand for the rest of a shuffled epoch
    double breadth                   # 1 + the non-zeros of a mean row: its squared length, once scaled
    double curvature_sum, curvature_count, curvature  # over recent rows, and the typical value
    double tail_length_sum           # over the same rows, of x**2 / (scale + ridge) in the tail
    double intercept_rate, has_level
    double pace                      # multiplies the step
    double gain                      # grows with a half-life, so that old scales count for less
    double tail_unit                 # a tail column's first scale, over its first square
    double averaged, mixing_step     # rows in the mean; what each adds to the mixing
    # The textbook rules alone:
    double mass, intercept_mass      # of the iterates in the mean; the first counts each `shrink` times
    double threshold_lag
    double null_loss                 # the summed loss that z = 0 would have had


cdef struct Model:
    Rule rule
    Counters* counters
    double* intercepts  # of the centred columns: one for each output, then their means or lags
    double* records
    double* head
    Py_ssize_t n_columns, n_outputs
    Py_ssize_t record_size, column_stride, field_stride  # the default rule's records are contiguous
    Py_ssize_t capacity                                  # of a line of the head


cdef double NO_SCALE = 1e-300  # a smaller one says only that the column has had values whose squares vanish

N_COUNTERS, FIRST_TAG, SMALLEST_SCALE = sizeof(Counters) // sizeof(double), TAG, NO_SCALE


cdef Rule rule_from(tuple r) except *:
    return Rule(loss_from(r[0]), r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9])


@cython.final
cdef class StateView:
    """Pointers into the arrays of a state, taken once so that a call on one row is cheap."""

    cdef Model model
    cdef object arrays

    def __cinit__(self, rule, Py_ssize_t n_columns, totals, records, head):
        cdef Vector numbers = vector_of(totals)
        cdef Layout table = layout_of(records), lines = layout_of(head)
        self.arrays, self.model = (totals, records, head), Model(
            rule_from(rule), <Counters*>numbers.data, numbers.data + sizeof(Counters) // 8,
            <double*>table.strip.data, <double*>lines.strip.data, n_columns, (lines.length - WEIGHTS) // 2,
            table.width, table.strip.stride // 8, table.width_stride // 8, lines.width,
        )


cdef inline Model open_model(state) except *:
    return (<StateView?>state.view).model


def read_counters(totals):
    """The counters by name, in their order."""
    return (<Counters*>vector_of(totals).data)[0]


cdef inline double* line(const Model* model, Py_ssize_t which) noexcept nogil:
    return model.head + which * model.capacity


cdef inline double* record_of(const Model* model, Py_ssize_t j) noexcept nogil:
    return model.records + j * model.column_stride


cdef inline Py_ssize_t head_size(const Model* model) noexcept nogil:
    return <Py_ssize_t>model.counters.n_head


cdef inline uint64_t bits_of(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, sizeof(bits))
    return bits


cdef inline double noted(double scale, uint64_t notes) noexcept nogil:
    return first_lane(from_bits(as_bits(splat(scale)) & ~SCALE_NOTES | notes & SCALE_NOTES))


cdef inline double tag_of(Py_ssize_t h) noexcept nogil:
    return TAG * (1 + h * DBL_EPSILON)


cdef inline bint is_in_head(const double* record) noexcept nogil:
    return record[0] < 0


cdef inline Py_ssize_t place_in_head(const double* record) noexcept nogil:
    return <uint32_t>bits_of(record[0])


cdef inline Py_ssize_t count_aligned(const Model* model, Py_ssize_t n_dense) noexcept nogil:
    """How many of the first dense columns are the head's first, in the same order."""
    cdef Py_ssize_t j = 0, most = min(n_dense, head_size(model))
    while j < most and line(model, COLUMN)[j] == j:
        j += 1
    return j


cdef inline double soft(double x, double threshold) noexcept nogil:
    return x - max(min(x, threshold), -threshold)


cdef inline vec vec_soft(vec x, vec threshold) noexcept nogil:
    return x - clamped(x, threshold)


cdef inline vec thresholded(vec x, double threshold) noexcept nogil:
    return vec_soft(x, splat(threshold)) if bits_of(threshold) else x  # a test of bits costs less


cdef inline double unsoft(double x, double threshold, double old) noexcept nogil:
    """What `soft` turns into x. For an x of zero, it is as near to waking as `old`."""
    return x + copysign(threshold, x) if x else old - soft(old, threshold)


cdef inline vec served_in_head(
    const Model* model, Py_ssize_t k, Py_ssize_t h, double mixing, double threshold
) noexcept nogil:
    """The model's weights of output k, for a vector of the head's columns from place h."""
    cdef const double* weights = line(model, WEIGHTS + k) + h
    cdef vec mean_threshold = load(line(model, MEAN_THRESHOLD) + h)
    return vec_soft(
        load(weights) * mixing + load(weights + model.n_outputs * model.capacity) * (1 - mixing),
        load(line(model, RATE) + h) * (threshold * mixing) + mean_threshold * (1 - mixing),
    )


cdef inline double served_intercept(const Model* model, Py_ssize_t k) noexcept nogil:
    """That of the centred columns."""
    cdef double mean = model.intercepts[model.n_outputs + k]
    return mean + model.counters.mixing * (model.intercepts[k] - mean)


cdef inline double tail_weight(const Counters* counters, const double* record, Py_ssize_t k) noexcept nogil:
    if record[0] == 0:
        return record[1 + k]
    return soft(record[1 + k], counters.threshold) / (record[0] + counters.ridge)


cdef inline void set_tail_weight(
    const Counters* counters, double* record, Py_ssize_t k, double weight
) noexcept nogil:
    if record[0]:
        weight = unsoft(weight * (record[0] + counters.ridge), counters.threshold, record[1 + k])
    record[1 + k] = weight


cdef struct PenaltyState:  # of a textbook rule's mean iterate
    double shrink, threshold, per_mass, per_intercept_mass


cdef inline PenaltyState mean_penalty(const Counters* counters) noexcept nogil:
    if counters.mass == 0:
        return PenaltyState(counters.shrink, counters.threshold, 0, 0)
    cdef double per_mass = 1 / counters.mass, per_intercept_mass = 1 / counters.intercept_mass
    cdef double threshold = counters.threshold - counters.threshold_lag * per_mass
    return PenaltyState(counters.mass * per_intercept_mass, threshold, per_mass, per_intercept_mass)


cdef inline double* lags_of(const Model* model, Py_ssize_t k) noexcept nogil:
    """A textbook rule's lags of output k. Without averaging it has none, and the sums stand in, times 0."""
    return model.records + (model.record_size - model.n_outputs + k) * model.field_stride


cdef struct Served:  # one output of the model that users see
    const Model* model
    Py_ssize_t k
    double* head  # its weights there
    PenaltyState penalty
    double intercept


cdef Served serve(const Model* model, Py_ssize_t k, double* room) noexcept nogil:
    """`room` holds a line of the head."""
    cdef Served served = Served(model, k, room, mean_penalty(model.counters), 0)
    cdef double last = model.intercepts[k], mean = model.intercepts[model.n_outputs + k]
    cdef double mixing = model.counters.mixing, threshold = model.counters.threshold
    cdef Py_ssize_t h, size = padded(head_size(model))
    if not model.rule.adaptive:
        served.intercept = last - mean * served.penalty.per_intercept_mass
        return served
    for h in range(size // LANES):
        store(room + h * LANES, served_in_head(model, k, h * LANES, mixing, threshold))
    served.intercept = served_intercept(model, k) - dot(room, line(model, CENTRE), size)
    return served


cdef inline double served_weight(const Served* served, Py_ssize_t j) noexcept nogil:
    cdef const Model* model = served.model
    cdef const double* record = record_of(model, j)
    cdef double mean
    if not model.rule.adaptive:
        mean = record[served.k * model.field_stride] - lags_of(model, served.k)[j] * served.penalty.per_mass
        return served.penalty.shrink * soft(mean, served.penalty.threshold)
    if is_in_head(record):
        return served.head[place_in_head(record)]
    return tail_weight(model.counters, record, served.k)


def read_weights(state, double[:, ::1] coef, double[::1] intercepts):
    """Write the intercepts, and as many rows of coefficients as `coef` has."""
    cdef Model model = open_model(state)
    cdef Scratch room = Scratch(model.capacity)
    cdef Served served
    cdef Py_ssize_t j, k
    for k in range(model.n_outputs):
        served = serve(&model, k, room.data)
        intercepts[k] = served.intercept
        for j in range(coef.shape[0]):
            coef[j, k] = served_weight(&served, j)
