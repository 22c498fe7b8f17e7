# The part of a step that does not depend on how X is stored: step sizes, penalties, and the loss.
#
# Needs glm/losses, matrix/storage, sgd/losses, sgd/state, simd/vectors.

cdef enum:
    TICK = 256  # the default step size and the penalties advance every so many rows


cdef struct Ledger:  # rows of a model with one output, whose losses wait to be summed in vectors
    Py_ssize_t count
    double[TICK + 8] z, y, weight
    double[TICK + 8] reach  # how far a slope of 1 would have moved z


cdef struct Run:  # one call's pass over some rows
    Model model
    Storage X
    Py_ssize_t n_stored    # the rows of X, picked or not
    const double* y
    const double* weights  # these two may be NULL
    const double* offsets
    double* z              # room for a few rows' products with each output's weights
    double loss            # not finite once the run has failed
    Py_ssize_t rows_ahead  # between asking for a row's memory and reading it
    Ledger ledger


cdef inline void press(Clock* clock, double threshold, double ridge) noexcept nogil:
    clock.now.threshold += threshold
    clock.now.ridge += ridge
    clock.threshold_lag += threshold * clock.mass
    clock.ridge_lag += ridge * clock.mass


cdef double typical_curvature(const Model* model, double mean_weight) noexcept nogil:
    """The weighted loss's curvature on recent rows, whose reciprocal is the step that suits one row."""
    cdef const Clock* clock = model.clock
    cdef const Loss* loss = &model.rule.loss
    if clock.recent == 0:
        return mean_weight
    cdef double mean = clock.bend / clock.recent
    if model.rule.has_classes:  # the classes share the curvature, though unevenly
        return mean_weight * max(mean, 0.01) / sqrt(model.n_outputs)
    if loss.link == LOG:
        return mean
    return mean_weight * (exp(mean) if is_robust(loss) else mean)


cdef apart_void tick(Model* model, double weight) noexcept nogil:
    """Set the default step for the next few rows, and apply their penalties. The first row has `weight`."""
    cdef Clock* clock = model.clock
    cdef double length = min(<double>TICK, <double><int64_t>(clock.rows / 4) + 1)
    cdef double mean_weight = (clock.weight + weight) / (clock.rows + 1)
    cdef double fading = clock.rows / (clock.rows + 3 * length)  # so that row t counts about t**3 times
    clock.breadth = 1 + clock.nonzeros / max(clock.tallied, 1.0)
    clock.step = 1 / (typical_curvature(model, mean_weight) * clock.breadth)
    clock.intercept_rate = 1 / stiffening(clock, clock.tallied)
    clock.step /= clock.intercept_rate * stiffening(clock, clock.rows)  # rows not tallied stiffen no column
    # The penalty is damped as the steps are, or it would weigh more than it should.
    cdef double span = length * clock.step * (clock.damping / clock.recent if clock.recent else 1)
    press(clock, span * model.rule.l1, span * model.rule.l2)
    clock.bend *= fading
    clock.damping *= fading
    clock.recent *= fading
    clock.next_tick = clock.rows + length


cdef inline double weight_at(const Run* run, Py_ssize_t row) noexcept nogil:
    return run.weights[row] if run.weights else 1


cdef inline bint is_linear(const Model* model) noexcept nogil:
    """Whether the weights are linear in the pulls, as they are without L1."""
    return model.rule.l1 == 0 and model.clock.now.threshold == 0


cdef inline bint ticks_within(const Model* model, Py_ssize_t n_rows) noexcept nogil:
    return model.rule.adaptive and model.clock.rows + n_rows > model.clock.next_tick


cdef inline bint prepare_row(Run* run, Py_ssize_t row) noexcept nogil:
    """Do what is due before a row or a block of rows is read. Say whether that was a tick."""
    if not run.model.clock.has_level:
        start_level(run, row)
    cdef bint ticks = ticks_within(&run.model, 1)
    if ticks or run.ledger.count >= TICK:
        settle(run)
    if ticks:
        tick(&run.model, weight_at(run, row))
    return ticks


cdef inline void count_row(Model* model) noexcept nogil:
    cdef const Rule* rule = &model.rule
    model.clock.rows += 1
    model.clock.tallied += model.tallies
    if not rule.adaptive:
        model.clock.step = rule.eta0 / pow(model.clock.rows, rule.power_t) if rule.power_t else rule.eta0


cdef apart_void start_level(Run* run, Py_ssize_t row) noexcept nogil:
    """Start the intercept at the first usable target, which steps would take long to reach."""
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef double curvature, level = run.y[row]
    if not model.rule.adaptive or not model.rule.has_intercept or model.rule.has_classes:
        clock.has_level = 1
        return
    if model.rule.loss.link != LOG:
        clock.has_level = 1
    elif level <= 0:  # zeros do not tell the units of y, so there is no step to take yet
        level, clock.step = -log(clock.rows + 1), 0
        clock.next_tick = INFINITY
    else:
        settle(run)
        level = log(level / (clock.rows + 1))
        curvature = weight_at(run, row) * run.y[row] * exp(level * (1 - model.rule.loss.shape))
        clock.bend, clock.damping, clock.recent = curvature * curvature, curvature, curvature
        clock.has_level, clock.next_tick = 1, clock.rows
    model.intercepts[0], model.intercepts[1] = level - (run.offsets[row] if run.offsets else 0), 0


cdef inline double end_row(Model* model) noexcept nogil:
    """Apply a textbook step's penalties and count the new iterate. Return the pull for a unit of step."""
    cdef Clock* clock = model.clock
    cdef double per_shrink = 1, share = 1
    if model.rule.adaptive:
        share = clock.rows * clock.rows * clock.rows  # the average forgets the start
    else:
        clock.now.shrink *= 1 - clock.step * model.rule.l2
        per_shrink = 1 / clock.now.shrink
        press(clock, clock.step * model.rule.l1 * per_shrink, 0)
    if clock.rows >= model.rule.average_from:
        clock.mass += share * clock.now.shrink
        clock.intercept_mass += share
    return per_shrink


cdef void watch_growth(Run* run, vec loss, vec null_loss, vec overshoot) noexcept nogil:
    """Fail if a step that overshoots meets a loss that dwarfs the loss of having no model."""
    cdef Clock* clock = run.model.clock
    clock.null_loss += total(null_loss)
    cdef vec limit = (null_loss + clock.null_loss / clock.rows) * 1e5
    cdef vec excess = if_less(splat(2), overshoot, larger(loss - limit, splat(0)), splat(0))
    if total(excess) > 0 and clock.null_loss > 0:
        run.loss = INFINITY


cdef own_void settle(Run* run) noexcept nogil:
    """Add up the ledger's losses and curvatures.

    A classifier's curvature is Fisher's estimate. A robust loss's is a geometric mean, which outliers
    hardly move. Under the log link rows count by their own curvature: if the rare rows with large targets
    were damped much more than the zeros, the mean would sink.
    """
    cdef Clock* clock = run.model.clock
    cdef const Rule* rule = &run.model.rule
    cdef Ledger* ledger = &run.ledger
    cdef Py_ssize_t i, k = 0
    cdef vec y, z, weight, reach, bend, share, null_loss, zero = splat(0)
    cdef vec losses = zero, weights = zero, bends = zero, damping = zero, recent = zero
    cdef Reply reply
    for i in range(ledger.count, padded(ledger.count)):  # copies of the last row that weigh nothing
        ledger.z[i], ledger.y[i], ledger.weight[i], ledger.reach[i] = ledger.z[i - 1], ledger.y[i - 1], 0, 0
    while k < ledger.count:
        y, z = load(&ledger.y[k]), load(&ledger.z[k])
        weight, reach = load(&ledger.weight[k]), load(&ledger.reach[k])
        reply = reply_to(&rule.loss, y, z)
        losses += weight * reply.loss + (z + reach) * 0.0  # NaN unless they are finite
        weights += weight
        if not rule.adaptive and can_diverge(&rule.loss):
            null_loss = reply_to(&rule.loss, y, zero).loss
            watch_growth(run, weight * reply.loss, weight * null_loss, reach * reply.bound)
        bend = reply.slope * reply.slope if rule.has_classes else reply.bound
        share = reciprocal(reach * reply.bound + 1.0)
        if rule.loss.link == LOG:
            bend = weight = weight * reply.bound * share
        elif is_robust(&rule.loss) and not rule.has_classes:
            bend, weight = vec_log(bend), if_less(zero, magnitude(reply.slope), weight, zero)
        bends += weight * bend
        damping += weight * share
        recent += weight
        k += LANES
    ledger.count = 0
    run.loss += total(losses)
    clock.weight += total(weights)
    clock.bend += total(bends)
    clock.damping += total(damping)
    clock.recent += total(recent)


cdef inline double target_of(const Rule* rule, double y) noexcept nogil:
    return rule.negative + y * (1 - rule.negative) if rule.has_classes else y


cdef inline vec learn_single(
    Run* run, Py_ssize_t row, vec product, double length, vec* intercept
) noexcept nogil:
    """Learn a row of a model with one output. Return the pull to add for each unit of x - centre.

    `product` is the row times the weights over `shrink`, and `length` is the sum of its squares, each over
    its column's stiffness + ridge. A default step is damped as an implicit one is, so it cannot overshoot.
    What the next row waits for stays in every lane of a vector, to save converting it back and forth.
    """
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef Py_ssize_t i = run.ledger.count
    cdef double weight = weight_at(run, row), offset = run.offsets[row] if run.offsets else 0
    cdef double rate = clock.intercept_rate if model.rule.has_intercept else 0
    cdef double step = clock.step * weight, reach = step * (length + rate)
    cdef double y = target_of(&model.rule, run.y[row])
    cdef vec z = product * clock.now.shrink + (intercept[0] + offset)
    cdef Reply reply = reply_to(&model.rule.loss, splat(y), z)
    run.ledger.z[i], run.ledger.y[i] = first_lane(z), y
    run.ledger.weight[i], run.ledger.reach[i] = weight, reach
    run.ledger.count = i + 1
    if model.rule.adaptive:
        step /= 1 + reach * first_lane(reply.bound)
    intercept[0] -= reply.slope * (step * rate)
    model.intercepts[1] -= first_lane(reply.slope) * (step * rate * clock.intercept_mass)
    return reply.slope * (-step * end_row(model))


cdef Reply reply_to_classes(const Rule* rule, double* z, Py_ssize_t n_classes, double label) noexcept nogil:
    """Replace z, which is padded, by the slopes. Each lane of the reply has the whole loss."""
    cdef double top, own = z[<Py_ssize_t>label], normaliser
    cdef vec y, place, zero = splat(0), losses = zero
    cdef Reply reply
    cdef Py_ssize_t k = 0
    if rule.loss.family == SOFTMAX:
        normaliser = softmax(z, z, n_classes, &top)
        z[<Py_ssize_t>label] -= 1
        return Reply(splat(log(normaliser) + (top - own)), zero, splat(0.5))
    while k < n_classes:
        place = load(&LANE_NUMBERS[0]) + <double>k
        y = if_less(magnitude(place - label), splat(0.5), splat(1), splat(rule.negative))
        reply = reply_to(&rule.loss, y, load(z + k))
        losses += if_less(place, splat(n_classes), reply.loss, zero)
        store(z + k, if_less(place, splat(n_classes), reply.slope, zero))
        k += LANES
    return Reply(splat(total(losses)), zero, splat(0.25 if rule.loss.family == BINOMIAL else 2))


cdef apart_void learn_classes(Run* run, Py_ssize_t row, double* z, double length) noexcept nogil:
    """learn_single for several classes: turn the products z into pulls."""
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef Py_ssize_t k, n_classes = model.n_outputs
    cdef double weight = weight_at(run, row), shrink = clock.now.shrink, damping
    cdef double rate = clock.intercept_rate if model.rule.has_intercept else 0
    cdef double step = clock.step * weight, reach = step * (length + rate)
    for k in range(padded(n_classes) // LANES):
        store(z + k * LANES, load(z + k * LANES) * shrink)
    add_scaled(z, 1, model.intercepts, n_classes)
    if run.offsets:
        add_scaled(z, 1, run.offsets + row * n_classes, n_classes)
    cdef Reply reply = reply_to_classes(&model.rule, z, n_classes, run.y[row])
    run.loss += weight * first_lane(reply.loss) + reach * 0
    clock.weight += weight
    if model.rule.adaptive:
        damping = 1 / (1 + reach * first_lane(reply.bound))
        step *= damping
        clock.damping += weight * damping
        clock.bend += weight * dot(z, z, padded(n_classes))
        clock.recent += weight
    elif can_diverge(&model.rule.loss):
        watch_growth(run, reply.loss * weight, splat(weight * n_classes / LANES), reply.bound * reach)
    add_scaled(model.intercepts, -step * rate, z, n_classes)
    add_scaled(model.intercepts + n_classes, -step * rate * clock.intercept_mass, z, n_classes)
    step *= -end_row(model)
    for k in range(padded(n_classes) // LANES):
        store(z + k * LANES, load(z + k * LANES) * step)


cdef inline void fetch_target(const Run* run, Py_ssize_t row) noexcept nogil:
    prefetch(run.y + row)
    if run.weights:
        prefetch(run.weights + row)
    if run.offsets:
        prefetch(run.offsets + row * run.model.n_outputs)
