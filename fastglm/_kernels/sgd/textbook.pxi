# The textbook rule, w -= step * (slope * x + l2 * w), with L1 as Tsuruoka, Tsujii and Ananiadou's cumulative
# penalty. The records lie by fields, so that an output's sums are contiguous.
#
# Needs glm/losses, matrix/storage, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef double LEAST_SHRINK = 1e-6  # means lose as many digits as shrink has leading zeros
cdef double BLOWN_UP = 1e5


cdef struct Products:
    double last, mean, length


cdef inline Products multiply_row(
    const Pass* run, Py_ssize_t k, const Strip* dense, Span span, const PenaltyState* mean
) noexcept nogil:
    """A row's products with the last and the mean weights of output k, and with itself."""
    cdef const Model* model = &run.model
    cdef const double* sums = model.records + k * model.field_stride
    cdef const double* lags = lags_of(model, k)
    cdef double value, threshold = model.counters.threshold
    cdef vec x, own, lasts = splat(0), means = lasts, lengths = lasts
    cdef Py_ssize_t e, left, j = 0
    while j < run.X.n_dense:
        left = min(run.X.n_dense - j, <Py_ssize_t>LANES)
        x, own = load_numbers(dense.data, dense.narrow, j, left), load_first(sums + j, left)
        lasts += x * (vec_soft(own, splat(threshold)) if threshold else own)
        lengths += x * x
        if mean.per_mass:
            means += x * vec_soft(own - load_first(lags + j, left) * mean.per_mass, splat(mean.threshold))
        j += LANES
    cdef Products products = Products(total(lasts), total(means), total(lengths))
    for e in range(span.start, span.stop):
        j, value = run.X.n_dense + index_at(&run.X.indices, e), value_at(&run.X, e)
        products.last += value * (soft(sums[j], threshold) if threshold else sums[j])
        products.length += value * value
        if mean.per_mass:
            products.mean += value * soft(sums[j] - lags[j] * mean.per_mass, mean.threshold)
    products.last *= model.counters.shrink
    products.mean = products.mean * mean.shrink if mean.per_mass else products.last
    return products


cdef void add_row(const Storage* X, double* sums, double push, const Strip* dense, Span span) noexcept nogil:
    cdef Py_ssize_t e
    if dense.narrow:
        add_scaled(sums, push, <const float*>dense.data, X.n_dense)
    else:
        add_scaled(sums, push, <const double*>dense.data, X.n_dense)
    for e in range(span.start, span.stop):
        sums[X.n_dense + index_at(&X.indices, e)] += push * value_at(X, e)


cdef void find_slopes(Pass* run, Py_ssize_t row, double* z, double* served, double reach) noexcept nogil:
    """Replace z by the slopes, and add the loss of the `served` predictors.

    The pass fails if a step that overshoots meets a loss that dwarfs the loss of having no model.
    """
    cdef Counters* counters = run.model.counters
    cdef const Loss* loss = &run.model.rule.loss
    cdef double weight = weight_at(run, row), y = run.y[row], own_loss, null_loss = run.model.n_outputs
    cdef bint overshoots = reach > 1
    cdef LossTerms terms
    if run.model.n_outputs > 1:
        own_loss = class_loss(loss, z, run.model.n_outputs, y) if can_diverge(loss) else 0
        run.loss += weight * class_loss(loss, served, run.model.n_outputs, y) + reach * 0
        class_slopes(loss, z, run.model.n_outputs, y, 0, 1)
    else:
        y = target_of(&run.model.rule, y)
        terms = step_terms(loss, splat(y), splat(z[0]), splat(0))
        note_loss(run, served[0] + (z[0] + reach) * 0, y, weight)
        z[0] = first_lane(terms.slope)
        if not can_diverge(loss):
            return
        own_loss, overshoots = first_lane(terms.loss), reach * fabs(z[0]) > 2 * first_lane(terms.room)
        null_loss = first_lane(step_terms(loss, splat(y), splat(0), splat(0)).loss)
    counters.null_loss += weight * null_loss
    null_loss = weight * null_loss + counters.null_loss / counters.rows
    if overshoots and weight * own_loss > BLOWN_UP * null_loss > 0:
        run.loss = INFINITY


cdef Py_ssize_t learn_by_textbook(Pass* run, double* z, double* served, Py_ssize_t i) noexcept nogil:
    """Learn from row i on. Return the next, at the end or if `shrink` is too small."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef const Rule* rule = &model.rule
    cdef Py_ssize_t k, row, n_outputs = model.n_outputs
    cdef double step, push, per_shrink
    cdef PenaltyState mean
    cdef Products products
    cdef Strip dense
    cdef Span span
    i -= 1
    while (i := i + 1) < run.stop and counters.shrink >= LEAST_SHRINK and isfinite(run.loss):
        row, span = stored_row(&run.X, i), stored_span(&run.X, i)
        if weight_at(run, row) == 0:
            continue
        fetch_ahead(run, i)
        dense, mean = dense_row(run, i), mean_penalty(counters)
        for k in range(n_outputs):
            products = multiply_row(run, k, &dense, span, &mean)
            z[k] = products.last + (model.intercepts[k] + offset_at(run, row, k))
            served[k] = products.mean + (model.intercepts[k] + offset_at(run, row, k))
            served[k] -= model.intercepts[n_outputs + k] * mean.per_intercept_mass
        counters.rows += 1
        counters.step = counters.pace * rule.eta0 / (pow(counters.rows, rule.power_t) if rule.power_t else 1)
        step = counters.step * weight_at(run, row)
        find_slopes(run, row, z, served, step * (products.length + rule.has_intercept))
        counters.shrink *= 1 - counters.step * rule.l2
        per_shrink = 1 / counters.shrink
        counters.threshold += counters.step * rule.l1 * per_shrink
        counters.threshold_lag += counters.step * rule.l1 * per_shrink * counters.mass
        for k in range(n_outputs):
            push = -step * z[k]
            if push == 0:
                continue
            model.intercepts[k] += push * rule.has_intercept
            add_row(&run.X, model.records + k * model.field_stride, push * per_shrink, &dense, span)
            if counters.mass:
                model.intercepts[n_outputs + k] += push * rule.has_intercept * counters.intercept_mass
                add_row(&run.X, lags_of(model, k), push * per_shrink * counters.mass, &dense, span)
        if counters.rows >= rule.average_from:
            counters.mass += counters.shrink
            counters.intercept_mass += 1
    return i
