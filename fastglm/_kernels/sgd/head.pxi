# The head's columns under the default rule: which they are, their statistics, and the schedule of steps.
#
# Needs matrix/panels, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef enum:
    LONGEST_TICK = 128       # rows between changes of the step, the penalties and the mean
    LONGEST_REVISION = 1024  # rows between revisions of every column in the head
    LONGEST_PROBE = 65536    # rows between looks for columns that have become common
    ENOUGH_ROWS = 16         # to judge whether a column is common
    FIRST_VALUES = 4         # of a column, which count in full however large
    QUIET = 64               # times less than the variance: what values add if outliers have set it
    SAMPLE = 32768           # shuffled non-zeros that show a column's centre and scale
    OUTLIER = 8              # standard deviations
    OUTLIER_SPACING = 8      # non-zeros. Outliers that keep coming closer together are a change of scale
    NARROW = 64              # a table is wide once it has shown more columns than this,
    WIDE_RATIO = 6           # and this many more for each non-zero of a mean row
    STEADY_SWEEPS = 6        # the head's steps fall after about this many rows for each such non-zero
    STEADY_COUNT = 4         # the tail's, after this many non-zeros of their own column
    TAIL_UNIT = 8            # over breadth ** 0.75, since sparse columns seldom move together
    LEAST_INTERCEPT_PACE = 8  # times the step of a running mean
    # A stream's steps suit predicting the next row. To reach the optimum of rows that come again, the tail's
    # are so many times longer. A classifier's curvature falls as it fits them, so it bears more.
    EPOCH_PACE = 3, EPOCH_PACE_OF_CLASSES = 8

cdef double COMMON = 0.45           # the share of non-zeros that keeps a column in a wide table's head
cdef double INTERCEPT_SHARE = 0.03  # of the tail's part of a step, in later epochs
cdef double LEAST_CURVATURE = 0.02  # of a classifier, whose rows have next to none once they are all right


cdef inline double slowing(const Counters* counters, double count) noexcept nogil:
    """Averaged steps are steady for some sweeps' worth of rows, and then fall as 1 / sqrt(count)."""
    return sqrt(1 + count / (STEADY_SWEEPS * counters.breadth))


cdef inline bint admits(const Counters* counters) noexcept nogil:
    """Whether all the columns of the next row join the head."""
    return not counters.is_wide or counters.rows == counters.probe


cdef apart_void admit(Model* model, Py_ssize_t j) noexcept nogil:
    """Move column j into the head, which has room and is zero past its end."""
    cdef double* record = record_of(model, j)
    cdef Py_ssize_t k, h = head_size(model)
    cdef double rate = 1 / (record[0] + model.counters.ridge) if record[0] else 0
    line(model, COLUMN)[h], line(model, RATE)[h] = j, rate
    line(model, SCALE)[h] = line(model, TAIL_SCALE)[h] = record[0]
    line(model, MEAN_THRESHOLD)[h] = model.counters.threshold * rate
    if record[0]:  # else every row so far had a zero here
        line(model, SINCE)[h] = model.counters.tallied
        line(model, LIMIT)[h] = OUTLIER * sqrt(record[0] / model.counters.tail_unit)
    for k in range(model.n_outputs):
        line(model, WEIGHTS + k)[h] = record[1 + k] * (rate if record[0] else 1)
        line(model, WEIGHTS + model.n_outputs + k)[h] = line(model, WEIGHTS + k)[h]
    record[0] = tag_of(h)
    model.counters.n_head += 1


cdef void evict(Model* model, Py_ssize_t h) noexcept nogil:
    """Hand a column's mean weights to the tail."""
    cdef Counters* counters = model.counters
    cdef double* record = record_of(model, <Py_ssize_t>line(model, COLUMN)[h])
    cdef double weight, count = line(model, COUNT)[h], old = line(model, TAIL_SCALE)[h]
    cdef double scale = line(model, VARIANCE)[h] * counters.tail_unit * sqrt(1 + count / STEADY_COUNT)
    cdef Py_ssize_t k
    if count >= SETTLED - 1:
        record[0] = noted(scale if bits_of(old) % SETTLED else max(scale, old), 0)
    elif old or not line(model, SCALE)[h]:
        record[0] = old
    else:
        record[0] = noted(scale or line(model, SCALE)[h], 1 + <uint64_t>min(count, FIRST_VALUES))
    counters.nonzeros += count
    for k in range(model.n_outputs):
        weight = soft(line(model, WEIGHTS + model.n_outputs + k)[h], line(model, MEAN_THRESHOLD)[h])
        record[1 + k] = 0
        set_tail_weight(counters, record, k, weight)
        model.intercepts[k] -= weight * line(model, CENTRE)[h]
        model.intercepts[model.n_outputs + k] -= weight * line(model, CENTRE)[h]


cdef void evict_rare(Model* model) noexcept nogil:
    """Keep the columns that are non-zero in about half of the rows or more, in their order."""
    cdef Py_ssize_t h, field, kept = 0, size = head_size(model), n_fields = WEIGHTS + 2 * model.n_outputs
    cdef double rows
    for h in range(size):
        rows = model.counters.tallied - line(model, SINCE)[h]
        if rows >= min(ENOUGH_ROWS, model.rule.half_life) and line(model, COUNT)[h] < COMMON * rows:
            evict(model, h)
            continue
        for field in range(n_fields if kept < h else 0):
            line(model, field)[kept] = line(model, field)[h]
        kept += 1
        record_of(model, <Py_ssize_t>line(model, COLUMN)[h])[0] = tag_of(kept - 1)
    for field in range(n_fields):
        memset(line(model, field) + kept, 0, (size - kept) * sizeof(double))
    model.counters.n_head = kept


cdef inline void fade_statistics(Model* model, Py_ssize_t h, double share) noexcept nogil:
    """Keep a share of what a column's values have shown."""
    cdef Counters* counters = model.counters
    counters.nonzeros += (1 - share) * line(model, COUNT)[h]
    line(model, SINCE)[h] += (1 - share) * (counters.tallied - line(model, SINCE)[h])
    line(model, COUNT)[h] *= share
    line(model, SUM)[h] *= share
    line(model, SQUARES)[h] *= share
    line(model, LOUD_COUNT)[h] = line(model, LOUD_SQUARES)[h] = line(model, OUTLIERS)[h] = 0


cdef inline bint rests_on_outliers(Model* model, Py_ssize_t h) noexcept nogil:
    """Whether a long run of a column's values have added next to nothing to its variance."""
    cdef double count = line(model, LOUD_COUNT)[h], run = line(model, COUNT)[h] - count
    cdef double squares = line(model, LOUD_SQUARES)[h], added = line(model, SQUARES)[h] - squares
    if run and QUIET * added * count >= squares * run:
        line(model, LOUD_COUNT)[h], line(model, LOUD_SQUARES)[h] = count + run, line(model, SQUARES)[h]
        return False
    return run and run >= (min(count, FIRST_VALUES) if count < SETTLED else count)


cdef inline void rescale(Model* model, Py_ssize_t h, double scale, double keep, double shift) noexcept nogil:
    """Change a column's scale, keep a share of its weights, and move its centre by `shift`."""
    cdef double rate = 1 / (scale + model.counters.ridge) if scale else 0
    cdef double old = model.counters.threshold * line(model, RATE)[h], weight
    cdef double threshold = model.counters.threshold * rate
    cdef double* last
    cdef double* mean
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        last, mean = line(model, WEIGHTS + k) + h, line(model, WEIGHTS + model.n_outputs + k) + h
        weight = keep * soft(last[0], old)
        last[0] = unsoft(weight, threshold, last[0] * (threshold / old) if old else 0)
        mean[0] *= keep
        model.intercepts[k] += weight * shift
        model.intercepts[model.n_outputs + k] += soft(mean[0], keep * line(model, MEAN_THRESHOLD)[h]) * shift
    line(model, MEAN_THRESHOLD)[h] *= keep
    line(model, SCALE)[h], line(model, RATE)[h] = scale, rate
    line(model, CENTRE)[h] += shift


cdef inline double revise(Model* model, Py_ssize_t h, bint at_once) noexcept nogil:
    """Fit a column's centre and scale to its values so far. Return how far the centre has moved."""
    cdef Counters* counters = model.counters
    cdef double rows = counters.tallied - line(model, SINCE)[h], count = line(model, COUNT)[h]
    cdef double variance = line(model, VARIANCE)[h], scale = line(model, SCALE)[h], keep = 1
    if not at_once and (rows < min(ENOUGH_ROWS // 2, model.rule.half_life) and scale or rows == 0):
        return 0
    cdef double shift = line(model, SUM)[h] / rows if model.rule.has_intercept else 0
    cdef double centre = line(model, CENTRE)[h] + shift, squares = line(model, SQUARES)[h]
    cdef double scatter = squares - rows * shift * shift
    if not squares < 1e300:
        return NAN
    line(model, SUM)[h], line(model, SQUARES)[h] = 0, scatter if scatter > 1e-12 * squares else 0
    if line(model, SQUARES)[h] > NO_SCALE and count > 0.1:  # a spread that is only rounding is no signal
        variance = scatter / max(count, 1.0) + 1e-20 * centre * centre
    elif at_once and scale:  # a lone outlier has no spread
        variance = shift * shift
    if variance:
        line(model, VARIANCE)[h], line(model, LIMIT)[h] = variance, OUTLIER * sqrt(variance)
        scale = variance * counters.gain * slowing(counters, count / rows * counters.tallied)
        if at_once and line(model, SCALE)[h]:  # what far smaller values have taught is noise at this scale
            keep = (line(model, SCALE)[h] + counters.ridge) / (scale + counters.ridge)
            keep = min(1.0, sqrt(OUTLIER * keep))
    if rests_on_outliers(model, h):
        fade_statistics(model, h, 0)
        if fabs(centre) < line(model, LIMIT)[h]:  # else it could swallow every digit of the next values
            shift = -line(model, CENTRE)[h]
    rescale(model, h, scale, keep, shift)
    return shift


cdef inline bint accepts_outlier(Model* model, Py_ssize_t h, double value) noexcept nogil:
    """Whether a value past its column's limit, which was tallied as if at the limit, now counts in full."""
    cdef double limit = line(model, LIMIT)[h], count = line(model, COUNT)[h]
    cdef double seen = SETTLED if line(model, TAIL_SCALE)[h] >= NO_SCALE else count
    if limit and seen > FIRST_VALUES:
        line(model, OUTLIERS)[h] = max(line(model, OUTLIERS)[h], count) + OUTLIER_SPACING
        if line(model, OUTLIERS)[h] - count < (OUTLIER_SPACING - 1) * min(seen / 2, LONGEST_RUN):
            if count < SETTLED:  # even at the limit, it would outweigh the others
                line(model, LOUD_COUNT)[h] += 1
                line(model, SUM)[h] -= copysign(limit, value)
                line(model, SQUARES)[h] = max(line(model, SQUARES)[h] - limit * limit, 0.0)
            return False
    line(model, SUM)[h] += value - copysign(limit, value)
    line(model, SQUARES)[h] += value * value - limit * limit
    if limit and seen > FIRST_VALUES:  # the column starts its youth again
        fade_statistics(model, h, 1 / max(count, 1.0))
    return True


cdef inline vec tally(
    const Model* model, Py_ssize_t h, const vec* rows, int n_rows, vec nonzeros
) noexcept nogil:
    """Add a constant count of centred rows to the statistics of a vector of columns from place h.

    Only a single row can have outliers. They are in the lanes where the result is positive.
    """
    cdef vec count = load(line(model, COUNT) + h) + nonzeros, limit = load(line(model, LIMIT) + h), value
    cdef vec shifted = load(line(model, SUM) + h), squares = load(line(model, SQUARES) + h)
    cdef int r
    for r in range(n_rows):
        value = clamped(rows[r], limit) if n_rows == 1 else rows[r]
        shifted, squares = shifted + value, squares + value * value
    store(line(model, COUNT) + h, count)
    store(line(model, SUM) + h, shifted)
    store(line(model, SQUARES) + h, squares)
    return magnitude(rows[0]) - limit


cdef apart_void meet_outliers(Model* model, double* row) noexcept nogil:
    """Revise the columns in which a centred row shows that the scale is wrong, or not known yet."""
    cdef Py_ssize_t h
    fold_into_mean(model)
    for h in range(head_size(model)):
        if fabs(row[h]) > line(model, LIMIT)[h] and accepts_outlier(model, h, row[h]):
            row[h] -= revise(model, h, True)


cdef inline void fold_into_mean(Model* model) noexcept nogil:
    """Add the last iterate to the mean, for all the rows since the last time. The model stays the same."""
    cdef double share = model.counters.mixing
    cdef Py_ssize_t k, size = padded(head_size(model))
    blend(line(model, MEAN_THRESHOLD), 1 - share, line(model, RATE), share * model.counters.threshold, size)
    blend(model.intercepts + model.n_outputs, 1 - share, model.intercepts, share, model.n_outputs)
    for k in range(model.n_outputs):
        blend(line(model, WEIGHTS + model.n_outputs + k), 1 - share, line(model, WEIGHTS + k), share, size)
    if model.counters.mixing_step:
        model.counters.mixing = 0


cdef void blend(double* mean, double old, const double* last, double new, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t h
    for h in range(size):
        mean[h] = old * mean[h] + new * last[h]


cdef void scale_statistics(Model* model, double factor) noexcept nogil:
    """Let each row that has been tallied count so many times."""
    cdef Py_ssize_t h, field
    model.counters.tallied *= factor
    model.counters.nonzeros *= factor
    for field in range(COUNT, OUTLIERS + 1):
        for h in range(head_size(model)):
            line(model, field)[h] *= factor


cdef bint revise_head(Model* model, bint tallies, bint is_shuffled) noexcept nogil:
    """Revise every column, and decide which stay. Say whether their statistics are finite."""
    cdef Counters* counters = model.counters
    cdef double fading = exp2((counters.last_revision - counters.rows) / model.rule.half_life), poison = 0
    cdef double spacing = min(counters.rows / 4, LONGEST_REVISION, model.rule.half_life / 4)
    cdef double most = NARROW + WIDE_RATIO * counters.breadth
    cdef Py_ssize_t h, n_seen = 0, n_known = 0
    if is_shuffled and counters.is_sampled:
        scale_statistics(model, counters.rows / counters.tallied)
    for h in range(head_size(model)):
        poison += revise(model, h, False) * 0
        n_seen += line(model, SCALE)[h] != 0
        n_known += line(model, COUNT)[h] >= SAMPLE
    counters.is_sampled = n_known == model.n_columns and fading == 1
    if not counters.is_wide and counters.rows >= ENOUGH_ROWS and n_seen > most:
        counters.is_wide, counters.probe = 1, counters.rows - 1
    if counters.is_wide:
        evict_rare(model)
        if tallies and counters.rows > counters.probe + min(counters.probe, LONGEST_PROBE):
            counters.probe, spacing = counters.rows, min(spacing, ENOUGH_ROWS)
    if not tallies:  # nothing new will come
        spacing = LONGEST_PROBE
    if fading < 1:
        scale_statistics(model, fading)
    counters.last_revision, counters.next_revision = counters.rows, counters.rows + spacing
    return poison == 0


cdef void revise_young(Model* model) noexcept nogil:
    """Rare columns do not wait for the next revision, by which another outlier may have come."""
    cdef Py_ssize_t h
    for h in range(head_size(model)):
        if line(model, LOUD_COUNT)[h] < line(model, COUNT)[h] < SETTLED:
            revise(model, h, False)


cdef inline void note_curvatures(Counters* counters, vec squares, Py_ssize_t count) noexcept nogil:
    """Of `count` rows, and then zeros. One far row cannot take over the recent curvatures."""
    cdef double least = counters.curvature * counters.curvature
    cdef Py_ssize_t lane
    counters.curvature_count += count
    if not any_less(splat(4 * counters.curvature_sum + least), squares):
        counters.curvature_sum += total(squares)
        return
    for lane in range(count):
        counters.curvature_sum += min((<double*>&squares)[lane], 4 * counters.curvature_sum + least)


cdef inline void set_step(Model* model, double mean_weight) noexcept nogil:
    """A step of 1 / (curvature * breadth) is Newton's for a typical row."""
    cdef Counters* counters = model.counters
    cdef double mean = counters.curvature_sum / counters.curvature_count
    if model.rule.has_classes:
        counters.curvature = max(sqrt(mean), LEAST_CURVATURE * mean_weight)
    else:
        counters.curvature = exp(mean) * mean_weight if is_robust(&model.rule.loss) else sqrt(mean)
    counters.step = counters.pace * counters.gain / (counters.curvature * counters.breadth)
    counters.intercept_rate = model.rule.has_intercept / (counters.gain * slowing(counters, counters.tallied))


cdef inline void slow_intercept(Counters* counters) noexcept nogil:
    """A ridge makes the tail's steps fall as 1 / rows. The intercept's follow, or its noise would prevail."""
    cdef double matching = INTERCEPT_SHARE * counters.tail_length_sum / counters.curvature_count
    cdef double least = LEAST_INTERCEPT_PACE * counters.breadth / counters.rows
    counters.intercept_rate = min(counters.intercept_rate, max(matching, least))


cdef inline void grow_ridge(Model* model, double ridge) noexcept nogil:
    cdef Counters* counters = model.counters
    cdef double* weights
    cdef vec scale, rate, kept, zero = splat(0)
    cdef Py_ssize_t k, h = 0
    counters.ridge += ridge
    while h < head_size(model):
        scale = load(line(model, SCALE) + h)
        rate = if_less(zero, scale, reciprocal(scale + counters.ridge), zero)
        kept = if_less(zero, scale, rate / load(line(model, RATE) + h), splat(1))
        store(line(model, RATE) + h, rate)
        for k in range(model.n_outputs):
            weights = line(model, WEIGHTS + k) + h
            store(weights, load(weights) * kept)
        h += LANES


cdef bint tick(Model* model, bint tallies, int visit) noexcept nogil:
    """Set the step and the averaging of the next few rows, and apply their L2 penalty. False on overflow."""
    cdef Counters* counters = model.counters
    cdef double half_life = model.rule.half_life
    cdef double length = max(4 * <int>(min(counters.rows / 32, LONGEST_TICK, half_life / 16) / 4), 1)
    cdef double fading = exp2(-length / half_life), older, nonzeros
    cdef bint is_finite = True
    fold_into_mean(model)
    counters.gain /= sqrt(fading)
    if counters.tallied:
        nonzeros = counters.nonzeros + sum_of(line(model, COUNT), head_size(model))
        counters.breadth = 1 + nonzeros / counters.tallied
    counters.tail_unit = counters.gain * TAIL_UNIT / sqrt(counters.breadth * sqrt(counters.breadth))
    if visit != ONLY_VISIT:
        counters.tail_unit /= EPOCH_PACE_OF_CLASSES if model.rule.has_classes else EPOCH_PACE
    if counters.rows >= counters.next_revision:
        is_finite = revise_head(model, tallies, visit == FIRST_SHUFFLED_VISIT)
    elif tallies and counters.rows > 4 * SETTLED:
        revise_young(model)
    if counters.step:
        set_step(model, counters.weight / counters.rows)
        if counters.is_wide and not tallies:
            slow_intercept(counters)
        grow_ridge(model, length * counters.step * model.rule.l2)
    older = counters.rows / (counters.rows + 3 * length) * fading  # row t counts about t**3 times
    counters.curvature_sum *= older
    counters.curvature_count *= older
    counters.tail_length_sum *= older
    if counters.rows >= model.rule.average_from:
        older = counters.averaged / (counters.averaged + length)
        if tallies:  # as above. The rows of a later epoch count equally, so that their noise cancels
            older = (older * older) * (older * older) * fading
        counters.mixing, counters.mixing_step = 0, (1 - older) / length
        counters.averaged += length
    counters.next_tick = counters.rows + length
    return is_finite
