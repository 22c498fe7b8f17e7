# The textbook rule, w -= step * (slope * x + l2 * w), with L1 as Tsuruoka, Tsujii and Ananiadou's cumulative
# penalty. The records lie by fields, so that an output's sums are contiguous.
#
# Needs glm/losses, matrix/storage, sgd/losses, sgd/rows, sgd/stage, sgd/state, simd/vectors.

cdef double LEAST_SHRINK = 1e-6  # means lose as many digits as shrink has leading zeros
cdef double BLOWN_UP = 1e5


cdef struct Products:
    double last, mean, length


cdef inline void multiply_vector(
    vec* products, vec x, vec sums, vec lags, double threshold, const PenaltyState* mean
) noexcept nogil:
    products[0] += x * thresholded(sums, threshold)
    products[2] += x * x
    if mean.per_mass:
        products[1] += x * vec_soft(sums - lags * mean.per_mass, splat(mean.threshold))


cdef inline Products multiply_row(
    const Pass* run, Py_ssize_t k, const floating* x, Span span, PenaltyState mean, double threshold
) noexcept nogil:
    """A row's products with the last and the mean weights of output k, and with itself."""
    cdef const Model* model = &run.model
    cdef const double* sums = model.records + k * model.field_stride
    cdef const double* lags = lags_of(model, k)
    cdef double value
    cdef vec[3] vectors
    cdef vec own, lag
    cdef Py_ssize_t e, j = 0, left = run.X.n_dense
    cdef Products products = Products(0, 0, 0)
    if left:
        vectors[0] = vectors[1] = vectors[2] = splat(0)
        while left > LANES:
            multiply_vector(vectors, load(x + j), load(sums + j), load(lags + j), threshold, &mean)
            j, left = j + LANES, left - LANES
        own, lag = load_first(sums + j, left), load_first(lags + j, left)
        multiply_vector(vectors, load_first(x + j, left), own, lag, threshold, &mean)
        products = Products(total(vectors[0]), total(vectors[1]) if mean.per_mass else 0, total(vectors[2]))
    for e in range(span.start, span.stop):
        j, value = run.X.n_dense + index_at(&run.X.indices, e), value_at(&run.X, e)
        products.last += value * (soft(sums[j], threshold) if threshold else sums[j])
        products.length += value * value
        if mean.per_mass:
            products.mean += value * soft(sums[j] - lags[j] * mean.per_mass, mean.threshold)
    products.last *= model.counters.shrink
    products.mean = products.mean * mean.shrink if mean.per_mass else products.last
    return products


cdef inline Products multiply_strip(
    const Pass* run, Py_ssize_t k, Strip dense, Span span, PenaltyState mean, double threshold
) noexcept nogil:
    if dense.narrow:
        return multiply_row(run, k, <const float*>dense.data, span, mean, threshold)
    return multiply_row(run, k, <const double*>dense.data, span, mean, threshold)


cdef inline void add_row(
    const Storage* X, double* sums, double push, const Strip* dense, Span span
) noexcept nogil:
    cdef Py_ssize_t e
    if dense.narrow:
        add_scaled(sums, push, <const float*>dense.data, X.n_dense)
    else:
        add_scaled(sums, push, <const double*>dense.data, X.n_dense)
    for e in range(span.start, span.stop):
        sums[X.n_dense + index_at(&X.indices, e)] += push * value_at(X, e)


cdef inline void find_slopes(
    Pass* run, Py_ssize_t row, double* z, double* served, Py_ssize_t n_outputs, double reach
) noexcept nogil:
    """Replace z by the slopes, and add the loss of the `served` predictors.

    The pass fails if a step that overshoots meets a loss that dwarfs the loss of having no model.
    """
    cdef Counters* counters = run.model.counters
    cdef const Loss* loss = &run.model.rule.loss
    cdef double weight = weight_at(run, row), y = run.y[row], own_loss, null_loss = n_outputs
    cdef bint overshoots = reach > 1
    cdef LossTerms terms
    cdef vec last
    if n_outputs > 1:
        own_loss = class_loss(loss, z, n_outputs, y) if can_diverge(loss) else 0
        note_class_loss(run, served, y, weight + reach * 0)
        class_slopes(loss, z, n_outputs, y, 0, 0, 1)
    else:
        y = target_of(&run.model.rule, y)
        last = splat(z[0])
        note_loss(run, served[0] + (z[0] + reach) * 0, y, weight)
        z[0] = first_lane(step_terms(loss, splat(y), last, splat(0)).slope)
        if not can_diverge(loss):
            return
        terms = step_terms(loss, splat(y), last, splat(0))  # again, so that other losses need only the slope
        own_loss, overshoots = first_lane(terms.loss), reach * fabs(z[0]) > 2 * first_lane(terms.room)
        null_loss = first_lane(step_terms(loss, splat(y), splat(0), splat(0)).loss)
    counters.null_loss += weight * null_loss
    null_loss = weight * null_loss + counters.null_loss / counters.rows
    if overshoots and weight * own_loss > BLOWN_UP * null_loss > 0:
        run.loss = INFINITY


cdef inline Py_ssize_t follow_textbook(
    Pass* run, double* z, double* served, Py_ssize_t i, Py_ssize_t n_outputs, bint is_plain
) noexcept nogil:
    """A plain rule has neither L1 nor a mean."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef const Rule* rule = &model.rule
    cdef Py_ssize_t k, row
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
        dense, mean = dense_row(run, i), PenaltyState(0, 0, 0, 0) if is_plain else mean_penalty(counters)
        for k in range(n_outputs):
            products = multiply_strip(run, k, dense, span, mean, 0 if is_plain else counters.threshold)
            z[k] = products.last + (model.intercepts[k] + offset_at(run, row, k))
            served[k] = products.mean + (model.intercepts[k] + offset_at(run, row, k))
            served[k] -= model.intercepts[n_outputs + k] * mean.per_intercept_mass
        counters.rows += 1
        counters.step = counters.pace * rule.eta0 / (pow(counters.rows, rule.power_t) if rule.power_t else 1)
        step = counters.step * weight_at(run, row)
        find_slopes(run, row, z, served, n_outputs, step * (products.length + rule.has_intercept))
        fetch_ahead(run, i)  # while the slopes are worked out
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
            if not is_plain and counters.mass:
                model.intercepts[n_outputs + k] += push * rule.has_intercept * counters.intercept_mass
                add_row(&run.X, lags_of(model, k), push * per_shrink * counters.mass, &dense, span)
        if counters.rows >= rule.average_from:
            counters.mass += counters.shrink
            counters.intercept_mass += 1
    return i


cdef own_void learn_by_textbook(Pass* run, double* z, double* served, Py_ssize_t* next_row) noexcept nogil:
    """Learn rows up to the end, or until `shrink` is too small."""
    cdef const Model* model = &run.model
    cdef double[2] own
    if model.n_outputs == 1 and model.rule.average_from == INFINITY and not has_l1(model):
        next_row[0] = follow_textbook(run, &own[0], &own[1], next_row[0], 1, True)
    else:
        next_row[0] = follow_textbook(run, z, served, next_row[0], model.n_outputs, False)
