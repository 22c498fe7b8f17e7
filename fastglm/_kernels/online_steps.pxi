# The part of a step that does not depend on how X is stored: step sizes, penalties, and the loss.

cdef enum:
    TICK = 64  # the default step size and the penalties advance every so many rows


cdef struct Push:  # what a row adds to an output's pulls and lags, for each unit of x - centre
    double pull, lag


cdef struct Run:  # one call's pass over some rows
    Model model
    Storage X
    const double* y
    const double* weights  # these two may be NULL
    const double* offsets
    double* z              # for each output: the row's product with the weights, and then its push
    double loss            # not finite once the run has failed


cdef inline void press(Clock* clock, double threshold, double ridge) noexcept nogil:
    clock.now.threshold += threshold
    clock.now.ridge += ridge
    clock.threshold_lag += threshold * clock.mass
    clock.ridge_lag += ridge * clock.mass


cdef double typical_curvature(const Model* model) noexcept nogil:
    """The loss's curvature on recent rows, whose reciprocal is the step that suits one row."""
    cdef const Clock* clock = model.clock
    cdef const Loss* loss = &model.rule.loss
    if clock.bend_rows == 0:
        return 1
    cdef double mean = clock.bend / clock.bend_rows
    if is_robust(loss):
        return exp(mean)
    if model.rule.has_classes:  # the classes share the curvature, though unevenly
        return max(mean, 0.01) / sqrt(model.n_outputs)
    return mean


cdef void tick(Model* model, double weight) noexcept nogil:
    """Set the default step for the next few rows, and apply their penalties."""
    cdef Clock* clock = model.clock
    cdef double length = min(<double>TICK, <double><int64_t>(clock.rows / 4) + 1)
    cdef double mean_weight = (clock.weight + weight) / clock.rows
    cdef double fading = clock.rows / (clock.rows + 3 * length)  # so that row t counts about t**3 times
    clock.step = 1 / (typical_curvature(model) * mean_weight * breadth(clock))
    clock.intercept_rate = 1 / stiffening(clock, clock.rows)
    clock.bend *= fading
    clock.bend_rows *= fading
    clock.next_tick = clock.rows + length
    press(clock, length * clock.step * model.rule.l1, length * clock.step * model.rule.l2)


cdef inline double weight_at(const Run* run, Py_ssize_t row) noexcept nogil:
    return run.weights[row] if run.weights else 1


cdef inline bint begin_row(Run* run, Py_ssize_t row) noexcept nogil:
    """Count the row and set its step. Say whether the ridge changed."""
    cdef Clock* clock = run.model.clock
    cdef const Rule* rule = &run.model.rule
    clock.rows += 1
    if not rule.adaptive:
        clock.step = rule.eta0 if rule.power_t == 0 else rule.eta0 / pow(clock.rows, rule.power_t)
    elif clock.rows >= clock.next_tick:
        tick(&run.model, weight_at(run, row))
        return rule.l2 > 0
    return False


cdef void start_level(Run* run, Py_ssize_t row) noexcept nogil:
    """Start the intercept at the first usable target, which steps would take long to reach."""
    cdef Model* model = &run.model
    cdef double y = run.y[row]
    if model.rule.adaptive and model.rule.has_intercept and not model.rule.has_classes:
        if model.rule.loss.link == LOG:
            if y <= 0:
                return
            y = log(y / model.clock.rows)
        model.intercepts[0], model.intercepts[1] = y - (run.offsets[row] if run.offsets else 0), 0
    model.clock.has_level = 1


cdef inline void note_curvature(Model* model, double weight, double slope_squared, double bound) noexcept nogil:
    """Classifiers use Fisher's estimate. Robust losses use a geometric mean, which outliers hardly move."""
    if model.rule.has_classes:
        bound = slope_squared
    elif is_robust(&model.rule.loss):
        if slope_squared == 0:
            return
        bound = log(bound)
    model.clock.bend += weight * bound
    model.clock.bend_rows += weight


cdef inline double end_row(Run* run, double weight, double loss) noexcept nogil:
    """Apply a textbook step's penalties and count the new iterate. Return the pull for a unit of step."""
    cdef Clock* clock = run.model.clock
    cdef const Rule* rule = &run.model.rule
    cdef double per_shrink = 1, share = 1
    run.loss += weight * loss
    clock.weight += weight
    if rule.adaptive:
        share = clock.rows * clock.rows * clock.rows  # the average forgets the start
    else:
        clock.now.shrink *= 1 - clock.step * rule.l2
        per_shrink = 1 / clock.now.shrink
        press(clock, clock.step * rule.l1 * per_shrink, 0)
    if clock.rows >= rule.average_from:
        clock.mass += share * clock.now.shrink
        clock.intercept_mass += share
    return per_shrink


cdef void watch_growth(Run* run, double weight, double loss, double null_loss, double overshoot) noexcept nogil:
    """Fail if a step that overshoots meets a loss that dwarfs the loss of having no model."""
    cdef Clock* clock = run.model.clock
    clock.null_loss += weight * null_loss
    if overshoot > 2 and weight * loss > 1e6 * (weight * null_loss + clock.null_loss / clock.rows) > 0:
        run.loss = INFINITY


cdef inline double target_of(const Rule* rule, double y) noexcept nogil:
    return rule.negative + y * (1 - rule.negative) if rule.has_classes else y


cdef inline Push learn_single(Run* run, Py_ssize_t row, double product, double length) noexcept nogil:
    """Learn a row of a model with one output.

    `product` is the row times the weights over `shrink`, and `length` is the sum of its squares, each over
    its column's stiffness + ridge. A default step is damped as an implicit one is, so it cannot overshoot.
    """
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    if clock.has_level == 0:
        start_level(run, row)
    cdef double weight = weight_at(run, row), offset = run.offsets[row] if run.offsets else 0
    cdef double rate = clock.intercept_rate if model.rule.has_intercept else 0
    cdef double step = clock.step * weight, mass = clock.mass, intercept_mass = clock.intercept_mass
    cdef vec y = splat(target_of(&model.rule, run.y[row]))
    cdef Reply reply = reply_to(&model.rule.loss, y, splat(product * clock.now.shrink + (model.intercepts[0] + offset)))
    cdef double loss = first_lane(reply.loss), slope = first_lane(reply.slope), bound = first_lane(reply.bound)
    cdef double overshoot = step * (length + rate) * bound
    if model.rule.adaptive:
        step /= 1 + overshoot
        note_curvature(model, weight, slope * slope, bound)
    elif can_diverge(&model.rule.loss):
        watch_growth(run, weight, loss, first_lane(reply_to(&model.rule.loss, y, splat(0)).loss), overshoot)
    model.intercepts[0] -= slope * (step * rate)
    model.intercepts[1] -= slope * (step * rate * intercept_mass)
    step *= -end_row(run, weight, loss + 0 * length)
    return Push(slope * step, slope * (step * mass))


cdef inline Reply reply_to_classes(const Rule* rule, double* z, Py_ssize_t n_classes, Py_ssize_t label) noexcept nogil:
    """Replace z, which is padded, by the slopes. The reply has the summed loss, in its first lane."""
    cdef double top, own = z[label], normaliser
    cdef vec y, place, zero = splat(0), losses = zero
    cdef Reply reply
    cdef Py_ssize_t k = 0
    if rule.loss.family == SOFTMAX:
        normaliser = softmax(z, z, n_classes, &top)
        z[label] -= 1
        return Reply(splat(log(normaliser) + (top - own)), zero, splat(0.5))
    while k < n_classes:
        place = load(&PLACES[0]) + <double>k
        y = if_less(magnitude(place - <double>label), splat(0.5), splat(1), splat(rule.negative))
        reply = other_reply(&rule.loss, y, load(z + k)) if rule.loss.family != BINOMIAL else reply_to(&rule.loss, y, load(z + k))
        losses += if_less(place, splat(n_classes), reply.loss, zero)
        store(z + k, if_less(place, splat(n_classes), reply.slope, zero))
        k += LANES
    return Reply(splat(total(losses)), zero, splat(0.25 if rule.loss.family == BINOMIAL else 2))


cdef double[8] PLACES = [0, 1, 2, 3, 4, 5, 6, 7]


cdef double learn_classes(Run* run, Py_ssize_t row, double length) noexcept nogil:
    """learn_single for several classes. Turn `run.z` into pulls; return the lag for each unit of pull."""
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef Py_ssize_t k, n_classes = model.n_outputs
    cdef double* z = run.z
    cdef double weight = weight_at(run, row), shrink = clock.now.shrink
    cdef double rate = clock.intercept_rate if model.rule.has_intercept else 0
    cdef double step = clock.step * weight, mass = clock.mass
    for k in range(padded(n_classes) // LANES):
        store(z + k * LANES, load(z + k * LANES) * shrink)
    add_scaled(z, 1, model.intercepts, n_classes)
    if run.offsets:
        add_scaled(z, 1, run.offsets + row * n_classes, n_classes)
    cdef Reply reply = reply_to_classes(&model.rule, z, n_classes, <Py_ssize_t>run.y[row])
    cdef double loss = first_lane(reply.loss), overshoot = step * (length + rate) * first_lane(reply.bound)
    if model.rule.adaptive:
        step /= 1 + overshoot
        note_curvature(model, weight, dot(z, z, padded(n_classes)), 0)
    elif can_diverge(&model.rule.loss):
        watch_growth(run, weight, loss, n_classes, overshoot)
    add_scaled(model.intercepts, -step * rate, z, n_classes)
    add_scaled(model.intercepts + n_classes, -step * rate * clock.intercept_mass, z, n_classes)
    step *= -end_row(run, weight, loss + 0 * length)
    for k in range(padded(n_classes) // LANES):
        store(z + k * LANES, load(z + k * LANES) * step)
    return mass


cdef inline void fetch_target(const Run* run, Py_ssize_t row) noexcept nogil:
    prefetch(run.y + row)
    if run.weights:
        prefetch(run.weights + row)
    if run.offsets:
        prefetch(run.offsets + row * run.model.n_outputs)
