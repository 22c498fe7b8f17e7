# What a row tells stochastic gradient descent: its loss, the slope, and how far a step may follow it.
#
# Needs glm/losses, simd/vectors.

cpdef enum:  # losses that have no family, all functions of a gap that is clipped at zero
    HINGE = 16, SQUARED_HINGE, MODIFIED_HUBER  # the gap is shape - y z
    INSENSITIVE, SQUARED_INSENSITIVE           # the gap is |z - y| - shape


cdef enum:
    LOGIT_ROOM = 2     # no z fits a label, so a row may take its log-odds this far, or this much farther
    LARGEST_LOG = 690  # of odds that can still be summed over all the classes


cdef struct LossTerms:
    vec loss, slope
    vec room       # how far z can follow the slope before it passes this row's target
    vec curvature  # what the step is divided by. Where z has no units it includes the slope, as in AdaGrad


cdef struct Ratio:
    vec above, below


cdef inline vec clamped(vec x, vec limit) noexcept nogil:
    return larger(smaller(x, limit), -limit)


cdef inline double free_reach(const Loss* loss) noexcept nogil:
    """A reach up to which no slope is cut."""
    return LOGIT_ROOM if loss.family == BINOMIAL else loss.family == TWEEDIE and loss.shape == 0


cdef inline LossTerms hinge_terms(double margin, vec y, vec z) noexcept nogil:
    """A gap of zero counts, or the perceptron would never start."""
    cdef vec zero = splat(0), gap = margin - y * z
    cdef vec slope = if_less(gap, zero, zero, -y), loss = larger(gap, zero)
    return LossTerms(loss, slope, loss + (1 - margin), magnitude(slope))


cdef inline LossTerms gap_terms(const Loss* loss, vec y, vec z) noexcept nogil:
    cdef vec zero = splat(0), gap = loss.shape - y * z, sign = -y, room = larger(gap, zero)
    cdef Terms terms
    if loss.family >= INSENSITIVE:
        room, sign = magnitude(z - y), if_less(z, y, splat(-1), splat(1))
        gap = room - loss.shape
    gap = larger(gap, zero)
    if loss.family == INSENSITIVE:
        return LossTerms(gap, if_less(zero, gap, sign, zero), room, reciprocal(larger(room, splat(1e-300))))
    terms = huber_terms(2 if loss.family == MODIFIED_HUBER else 1e300, IDENTITY, zero, gap)
    return LossTerms(terms.loss * 2.0, terms.slope * sign * 2.0, room, splat(2))


cdef apart_void write_rare_terms(const Loss* loss, vec y, vec z, vec usual, LossTerms* out) noexcept nogil:
    if loss.family > HINGE:
        out[0] = gap_terms(loss, y, z)
        return
    cdef Terms terms = loss_terms(loss, y, z)
    cdef vec target = y
    if loss.link == LOG:  # no z fits a y of zero
        target = if_less(splat(0), y, vec_log(y), smaller(z, usual) - 1.0)
        terms.expected += magnitude(terms.slope)
    out[0] = LossTerms(terms.loss, terms.slope, magnitude(z - target), terms.expected)


cdef inline Ratio logistic_slope(vec y, vec z) noexcept nogil:
    """1 / (1 + exp(-z)) - y, for a y of 0 or 1, in fewer operations than `vec_exp` would take.

    With z = k log(2) + r, Pade's exp(r) = (even + odd) / (even - odd) is exact to rounding, and shares the
    one division.
    """
    cdef vec sign = 1.0 - y * 2.0, shift = splat(6755399441055744.0)  # adding it rounds to an integer
    if any_less(splat(300), magnitude(z)):  # the next row does not wait for a branch
        z = clamped(z, splat(300))
    cdef vec rounded = z * (sign * -1.4426950408889634) + shift
    cdef vec r = (shift - rounded) * 0.6931471805599453 - z * sign
    cdef vec r2 = r * r
    cdef vec even = (r2 * (5.0 / 44) + 1.0) + (r2 * r2) * (r2 * (1.0 / 665280) + 1.0 / 792)
    cdef vec odd_over_r = (r2 * (1.0 / 66) + 0.5) + (r2 * r2) * (1.0 / 15840)
    cdef vec below = even - r * odd_over_r, above = even + r * odd_over_r
    return Ratio(below * sign, below + power_of_two(rounded) * above)


cdef inline LossTerms step_terms(const Loss* loss, vec y, vec z, vec usual) noexcept nogil:
    """`usual` is z less the columns' part. Common losses are inlined: the next row waits for them."""
    cdef LossTerms terms
    cdef Ratio ratio
    cdef vec slope, room
    if loss.family == BINOMIAL:
        ratio = logistic_slope(y, z)
        slope, room = ratio.above / ratio.below, larger(z * (1.0 - y * 2.0), splat(0)) + <double>LOGIT_ROOM
        return LossTerms(logistic_terms(y, z).loss, slope, room, magnitude(slope))
    if loss.family == TWEEDIE and loss.shape == 0:
        return LossTerms((z - y) * (z - y) * 0.5, z - y, magnitude(z - y), splat(1))
    if loss.family == HINGE:
        return hinge_terms(loss.shape, y, z)
    write_rare_terms(loss, y, z, usual, &terms)
    return terms


cdef inline vec followed_slope(
    const Loss* loss, vec y, vec z, LossTerms terms, double reach, double lasting
) noexcept nogil:
    """The slope that a step follows, cut so that z stays in its room. A slope of 1 would move z by `reach`.

    Of that, `lasting` is in the rare columns of a row that will come again. It fades only by the next visit,
    so the slope half-way along it is the unbiased one.
    """
    cdef Ratio slope = Ratio(terms.slope, splat(1))
    cdef vec resistance
    if loss.family == HINGE:  # its slope does not fall evenly over the room, but all at the end
        reach -= lasting / 2
    elif lasting:
        if loss.family == BINOMIAL:  # one division need not wait for another
            slope = logistic_slope(y, z)
        resistance = magnitude(slope.above) * (lasting / 2) + 1e-300
        terms.slope = slope.above * terms.room / (slope.below * terms.room + resistance)
    if reach > free_reach(loss):
        return clamped(terms.slope, terms.room * (1 / (reach + 1e-300)))
    return terms.slope


cdef inline double target_of_others(const Loss* loss) noexcept nogil:
    """An output's target for the rows of other classes. For its own class it is 1."""
    return 0 if loss.family == BINOMIAL or loss.family == SOFTMAX else -1


cdef inline vec class_targets(const Loss* loss, Py_ssize_t k, double label) noexcept nogil:
    """Those of a vector of outputs from k."""
    cdef vec distance = magnitude(load(&LANE_NUMBERS[0]) + (k - label))
    return if_less(distance, splat(0.5), splat(1), splat(target_of_others(loss)))


cdef inline vec first_lanes(vec x, Py_ssize_t count) noexcept nogil:
    """x, with zeros after `count` lanes."""
    return if_less(load(&LANE_NUMBERS[0]), splat(count), x, splat(0))


cdef inline double write_odds(double* z, Py_ssize_t n_classes, double label) noexcept nogil:
    """Replace softmax's z by each class's odds against the row's own, and return their sum."""
    cdef vec odds, own = splat(z[<Py_ssize_t>label]), most = splat(LARGEST_LOG)
    cdef Py_ssize_t k = padded(n_classes) - LANES
    cdef vec sums = first_lanes(finite_exp(clamped(load(z + k) - own, most)), n_classes - k)
    store(z + k, sums)
    while k:
        k -= LANES
        store(z + k, odds := finite_exp(clamped(load(z + k) - own, most)))
        sums += odds
    return total(sums)


cdef inline double class_loss(const Loss* loss, double* z, Py_ssize_t n_classes, double label) noexcept nogil:
    """The loss of a row whose outputs are each a class against the rest. z is padded."""
    cdef vec y, sums = splat(0)
    cdef Py_ssize_t k = 0
    while k < n_classes:
        y = class_targets(loss, k, label)
        sums, k = sums + first_lanes(step_terms(loss, y, load(z + k), y).loss, n_classes - k), k + LANES
    return total(sums)


cdef inline double class_slopes(
    const Loss* loss, double* z, Py_ssize_t n_classes, double label, double reach, double lasting,
    double factor,
) noexcept nogil:
    """Replace z by `factor` times the slopes to follow. Return the curvature ** 2."""
    cdef double odds, chance, miss
    cdef vec y, slope, squares = splat(0)
    cdef LossTerms terms
    cdef Py_ssize_t k = 0
    if loss.family == SOFTMAX:
        odds = write_odds(z, n_classes, label)
        chance, miss = 1 / odds, 1 - 1 / odds
        if 2 * reach * miss > LOGIT_ROOM:
            factor *= min(1.0, (LOGIT_ROOM + log(odds)) / (2 * reach * miss))
        y = load(&LANE_NUMBERS[0]) - label
        while k < n_classes:
            slope = if_less(magnitude(y), splat(0.5), splat(-factor), splat(0))
            store(z + k, load(z + k) * (chance * factor) + slope)
            y, k = y + <double>LANES, k + LANES
        return miss * miss / (2 * n_classes)  # the classes share the curvature
    while k < n_classes:
        y = class_targets(loss, k, label)
        terms = step_terms(loss, y, load(z + k), splat(0))
        slope = followed_slope(loss, y, load(z + k), terms, reach, lasting)
        squares += first_lanes(terms.curvature * terms.curvature, n_classes - k)
        store(z + k, first_lanes(slope, n_classes - k) * factor)
        k += LANES
    return total(squares)


cdef inline bint is_robust(const Loss* loss) noexcept nogil:
    """Whether the slope has a limit while z has the units of y."""
    return loss.family == HUBER or loss.family == INSENSITIVE


cdef inline bint can_diverge(const Loss* loss) noexcept nogil:
    """Whether the slope grows without limit."""
    return loss.family == TWEEDIE or loss.family == SQUARED_HINGE or loss.family == SQUARED_INSENSITIVE
