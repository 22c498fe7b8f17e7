# The state of stochastic gradient descent, in the form of dual averaging. The weight of a column is
#
#     shrink * soft(pull, threshold) / (stiffness + ridge),
#
# where `pull` sums the column's steps, and `shrink`, `threshold` and `ridge` are common to all columns.
# Penalties change only those three numbers, so a row touches no column but its own.
#
# The running average of a quantity is its value less `lag / mass`, where `mass` is the total weight of the
# iterates so far and `lag` sums each change times the mass before it. So averaging is lazy too.
#
# Needs glm/losses, simd/vectors.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE
from libc.math cimport copysign, exp, fabs, isfinite, log, pow, sqrt

cpdef enum:  # a column's record: these fields, then a pull for each output, then a lag for each
    CENTRE, STIFFNESS
    COUNT, SUM, SQUARES  # of the non-zeros; of x - centre; of its square
    LIMIT                # the column is revised when SQUARES passes this
    PULLS

cdef extern from *:
    """
    #define FROZEN 1e100       /* the stiffness of a column whose scale is unknown: no penalty moves it */
    #define LEAST_SHRINK 1e-6  /* averages lose as many digits as shrink has leading zeros */
    """
    const double FROZEN, LEAST_SHRINK


cdef struct Rule:
    Loss loss
    bint adaptive       # the default steps, else eta0 / t**power_t
    bint has_intercept
    bint has_classes    # y is the index of a class, and each output's target is 1 or `negative`
    double negative, l1, l2, eta0, power_t
    double average_from  # the first row whose iterate is averaged


cdef struct Pressure:  # what the penalties have built up
    double shrink, threshold, ridge


cdef struct Clock:
    double rows, next_tick, n_centred
    double tallied                   # the rows in the columns' statistics, which leave out later epochs
    double step, intercept_rate
    double breadth                   # 1 + the non-zeros of a mean row: its squared length, once scaled
    Pressure now
    double threshold_lag, ridge_lag
    double mass, intercept_mass      # the first counts each iterate `shrink` times
    double nonzeros, weight          # sums over the tallied rows, and over all
    double bend, damping, recent     # sums of curvatures, of the shares of steps taken, and of 1; they fade
    double has_level                 # whether the intercept has been started at a target
    double null_loss                 # the summed loss that z = 0 would have had


cdef struct Model:
    Rule rule
    Clock* clock
    double* intercepts  # of the centred columns: one for each output, then their lags
    double* records
    int32_t* centred    # the columns whose centre is not zero
    Py_ssize_t n_columns, n_outputs, record_size
    bint tallies        # whether the rows are new, and so add to the columns' statistics


CLOCK_SIZE = sizeof(Clock) // sizeof(double)


cdef void* memory_of(array, Py_ssize_t* n_bytes, int flags) except NULL:
    """The start of a contiguous array, and its size. The caller keeps the array alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | flags)
    cdef void* start = view.buf
    n_bytes[0] = view.len
    PyBuffer_Release(&view)
    return start


cdef Model open_model(state, int flags) except *:
    """Pointers into the arrays of a state, and of its rule only what reading the model needs."""
    cdef Model model
    cdef Py_ssize_t n_bytes
    model.clock = <Clock*>memory_of(state.totals, &n_bytes, flags)
    model.intercepts = <double*>(model.clock + 1)
    model.n_outputs = (n_bytes - <Py_ssize_t>sizeof(Clock)) // 16
    model.record_size = PULLS + 2 * model.n_outputs
    model.centred = <int32_t*>memory_of(state.centred, &n_bytes, flags)
    model.n_columns = n_bytes // 4
    model.records = <double*>memory_of(state.records, &n_bytes, flags)
    if model.n_outputs < 1 or n_bytes != 8 * model.n_columns * model.record_size:
        raise ValueError("The arrays of this model do not belong together. Fit it again.")
    return model


cdef Rule rule_from(rule) except *:
    return Rule(
        loss_from(rule.loss), rule.adaptive, rule.has_intercept, rule.has_classes, rule.negative,
        rule.l1, rule.l2, rule.eta0, rule.power_t, rule.average_from,
    )


cdef inline double held(double x, double limit) noexcept nogil:
    x = x if x < limit else limit
    return x if x > -limit else -limit


cdef inline double soft(double x, double threshold) noexcept nogil:
    return x - held(x, threshold)


cdef inline vec vec_soft(vec x, vec threshold) noexcept nogil:
    return x - larger(smaller(x, threshold), -threshold)


cdef struct Average:  # how to read the model that users see: the average, or else the last iterate
    Pressure pressure
    double per_mass, per_intercept_mass


cdef inline Average average_of(const Clock* clock) noexcept nogil:
    if clock.mass == 0:
        return Average(clock.now, 0, 0)
    cdef double per_mass = 1 / clock.mass
    cdef Pressure mean = Pressure(
        clock.mass / clock.intercept_mass,
        clock.now.threshold - clock.threshold_lag * per_mass,
        clock.now.ridge - clock.ridge_lag * per_mass,
    )
    return Average(mean, per_mass, 1 / clock.intercept_mass)


cdef inline double weight_of(double pull, double stiffness, const Pressure* pressure) noexcept nogil:
    return pressure.shrink * soft(pull, pressure.threshold) / (stiffness + pressure.ridge)


cdef inline double pull_for(
    double weight, double old, double stiffness, const Pressure* pressure
) noexcept nogil:
    """The pull that gives `weight`. A weight of zero stays as near to waking as the `old` pull was."""
    if weight == 0:
        return held(old, pressure.threshold)
    return weight * (stiffness + pressure.ridge) / pressure.shrink + copysign(pressure.threshold, weight)


cdef inline double shown_weight(
    const Model* model, const Average* average, const double* record, Py_ssize_t k
) noexcept nogil:
    cdef double pull = record[PULLS + k] - record[PULLS + model.n_outputs + k] * average.per_mass
    return weight_of(pull, record[STIFFNESS], &average.pressure)


cdef void show_intercepts(const Model* model, const Average* average, double* out) noexcept nogil:
    """The intercepts for columns that are not centred."""
    cdef Py_ssize_t c, k
    cdef const double* record
    for k in range(model.n_outputs):
        out[k] = model.intercepts[k] - model.intercepts[model.n_outputs + k] * average.per_intercept_mass
        for c in range(<Py_ssize_t>model.clock.n_centred):
            record = model.records + model.centred[c] * model.record_size
            out[k] -= shown_weight(model, average, record, k) * record[CENTRE]


def read_intercepts(state, double[::1] out):
    cdef Model model = open_model(state, 0)
    cdef Average average = average_of(model.clock)
    show_intercepts(&model, &average, &out[0])


def read_coefficients(state, double[:, ::1] out):
    """Write a column of coefficients for each output."""
    cdef Model model = open_model(state, 0)
    cdef Average average = average_of(model.clock)
    cdef Py_ssize_t j, k
    for j in range(model.n_columns):
        for k in range(model.n_outputs):
            out[j, k] = shown_weight(&model, &average, model.records + j * model.record_size, k)


def is_sound(state):
    """Whether a state from a file is safe to follow: its list of centred columns, and its shape."""
    cdef Model model = open_model(state, 0)
    cdef Py_ssize_t j
    if state.records.shape != (model.n_columns, model.record_size):
        return False
    if not 0 <= model.clock.n_centred <= model.n_columns:
        return False
    for j in range(model.n_columns):
        if not 0 <= model.records[j * model.record_size + COUNT] < 1e15:  # a row is known by its adding one
            return False
    if model.n_outputs > 1 and not state.rule.has_classes:
        return False
    listed = sorted(state.centred[: int(model.clock.n_centred)].tolist())
    return listed == state.records[:, CENTRE].nonzero()[0].tolist()


def start_clock(state):
    """Prepare a state of zeros."""
    cdef Clock* clock = open_model(state, PyBUF_WRITABLE).clock
    clock.intercept_rate = clock.breadth = 1
    clock.now = Pressure(1, 0, 1e-300 if state.rule.adaptive else 1)


def write_weights(state, const double[:, ::1] coef, const double[::1] intercepts):
    """Go on from these weights, with the steps that the state has reached. The average starts again."""
    cdef Model model = open_model(state, PyBUF_WRITABLE)
    cdef Clock* clock = model.clock
    cdef bint adaptive = state.rule.adaptive
    cdef Py_ssize_t j, k, n_outputs = model.n_outputs
    cdef double* record
    clock.mass = clock.intercept_mass = clock.threshold_lag = clock.ridge_lag = 0
    clock.has_level, clock.next_tick = 1, clock.rows
    for k in range(n_outputs):
        model.intercepts[k], model.intercepts[n_outputs + k] = intercepts[k], 0
        for j in range(model.n_columns):
            record = model.records + j * model.record_size
            if adaptive and record[STIFFNESS] == 0:
                record[STIFFNESS] = FROZEN
            record[PULLS + k] = pull_for(coef[k, j], record[PULLS + k], record[STIFFNESS], &clock.now)
            record[PULLS + n_outputs + k] = 0
            model.intercepts[k] += coef[k, j] * record[CENTRE]


cdef inline double stiffening(const Clock* clock, double count) noexcept nogil:
    """Steps are steady for some sweeps' worth of rows, and then fall as 1 / sqrt(count)."""
    return sqrt(1 + count / (10 * clock.breadth))


cdef inline void reweigh(
    Model* model, const Average* average, double* record, Py_ssize_t stride, double stiffness, double keep,
    double shift,
) noexcept nogil:
    """Change a column's stiffness, keep a share of its weights, and move its centre by `shift`."""
    cdef Clock* clock = model.clock
    cdef Py_ssize_t k, n_outputs = model.n_outputs
    cdef double weight, mean_weight, mean_pull, old = record[STIFFNESS * stride]
    cdef double* pull
    cdef double* lag
    for k in range(n_outputs):
        pull, lag = record + (PULLS + k) * stride, record + (PULLS + n_outputs + k) * stride
        mean_pull = pull[0] - lag[0] * average.per_mass
        weight = keep * weight_of(pull[0], old, &clock.now)
        mean_weight = keep * weight_of(mean_pull, old, &average.pressure)
        pull[0] = pull_for(weight, pull[0], stiffness, &clock.now)
        lag[0] = (pull[0] - pull_for(mean_weight, mean_pull, stiffness, &average.pressure)) * clock.mass
        model.intercepts[k] += weight * shift
        model.intercepts[n_outputs + k] += (weight - mean_weight) * shift * clock.intercept_mass


cdef inline void revise(
    Model* model, const Average* average, double* record, Py_ssize_t stride, double* tallies, double* value
) noexcept nogil:
    """Fit a column's centre and stiffness to its values so far, and centre the latest `value` anew.

    It happens at the column's first non-zero, at an outlier, and otherwise ever more rarely. The fields of
    `record` lie `stride` apart. COUNT, SUM and SQUARES are those of `tallies`, which may be the same record.
    """
    cdef double rows = model.clock.tallied, count = tallies[COUNT * stride], old = record[STIFFNESS * stride]
    cdef double centre = record[CENTRE * stride], squares = tallies[SQUARES * stride]
    cdef double shift = 0, mean, scatter, stiffness = FROZEN, keep = 1
    cdef bint common = model.rule.has_intercept and count > rows / 2
    if not squares < 1e300:
        value[0] = NAN
        return
    if common or centre != 0:
        mean = tallies[SUM * stride] / rows
        scatter = squares - rows * mean * mean
        shift = mean if common else -centre
        squares = (scatter if scatter > 1e-12 * squares else 0) + rows * (mean - shift) * (mean - shift)
        centre += shift
        tallies[SUM * stride] = rows * (mean - shift)
    count = rows if common else count
    if squares > 0:  # a spread that is only rounding must not look like a signal
        stiffness = (squares / count + 1e-20 * centre * centre) * stiffening(model.clock, count)
    if old != 0:
        if squares > 0 and old != FROZEN:  # weights learned on far smaller values are noise at the new scale
            keep = min(1.0, sqrt(count * (old + model.clock.now.ridge) / (stiffness + model.clock.now.ridge)))
        reweigh(model, average, record, stride, stiffness, keep, shift)
    record[CENTRE * stride], record[STIFFNESS * stride] = centre, stiffness
    tallies[SQUARES * stride] = squares
    record[LIMIT * stride] = squares * (1.7183 + 8 / count)  # no round number, so that 0/1 columns never tie
    value[0] -= shift


cdef void absorb_shrink(Model* model, double* records, Py_ssize_t spacing, Py_ssize_t stride) noexcept nogil:
    """Move `shrink` into the pulls, before it underflows. Records lie `spacing` apart."""
    cdef Clock* clock = model.clock
    cdef Average average = average_of(clock)
    cdef Pressure fresh = Pressure(1, clock.now.threshold * clock.now.shrink, 1)
    cdef Py_ssize_t j, k
    cdef double mean_weight
    cdef double* pull
    cdef double* lag
    for j in range(model.n_columns):
        for k in range(model.n_outputs):
            pull = records + j * spacing + (PULLS + k) * stride
            lag = pull + model.n_outputs * stride
            mean_weight = weight_of(pull[0] - lag[0] * average.per_mass, 0, &average.pressure)
            pull[0] *= clock.now.shrink
            lag[0] = (pull[0] - pull_for(mean_weight, pull[0], 0, &fresh)) * clock.intercept_mass
    clock.now, clock.mass, clock.threshold_lag = fresh, clock.intercept_mass, 0
