# The same steps as online_sparse.pxi, in vectors, for many dense rows. The records are turned on their
# side, so that each field is contiguous, and a row's update shares a loop with the next row's product.

cdef enum:
    AHEAD = 8  # rows between asking for a row and reading it


cdef struct Lines:
    Py_ssize_t width  # the columns, padded
    double* fields    # a line of `width` numbers for each field of the records
    double* ease      # 1 / (stiffness + ridge)
    double* values    # this row's x - centre
    double* scaled    # those times their ease
    double* waiting   # the values of the row before, whose push has not been applied yet
    double* pushes    # its pull for each output
    double mass       # its lag for each unit of pull


cdef inline Py_ssize_t lines_size(const Model* model) noexcept nogil:
    return (model.record_size + 4) * padded(model.n_columns) + padded(model.n_outputs)


cdef void set_ease(Lines* lines, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < lines.width:
        store(lines.ease + j, reciprocal(load(lines.fields + STIFFNESS * lines.width + j) + ridge))
        j += LANES


cdef Lines open_lines(const Model* model, double* memory) noexcept nogil:
    cdef Py_ssize_t j, field, width = padded(model.n_columns)
    cdef double* rest = memory + model.record_size * width
    cdef Lines lines = Lines(
        width, memory, rest, rest + width, rest + 2 * width, rest + 3 * width, rest + 4 * width, 0
    )
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
    set_ease(&lines, model.clock.now.ridge)
    return lines


cdef void apply_waiting(Lines* lines, Py_ssize_t n_outputs) noexcept nogil:
    cdef Py_ssize_t k
    cdef double* pulls = lines.fields + PULLS * lines.width
    for k in range(n_outputs):
        add_scaled(pulls + k * lines.width, lines.pushes[k], lines.waiting, lines.width)
        add_scaled(pulls + (n_outputs + k) * lines.width, lines.pushes[k] * lines.mass, lines.waiting, lines.width)
        lines.pushes[k] = 0


cdef void close_lines(Lines* lines, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0
    apply_waiting(lines, model.n_outputs)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            model.records[j * model.record_size + field] = lines.fields[field * lines.width + j]
        model.centred[n_centred] = j
        n_centred += lines.fields[CENTRE * lines.width + j] != 0
    model.clock.n_centred = n_centred


cdef struct Tally:  # lane by lane
    vec length, nonzeros
    vec excess  # the most by which a column has passed its limit


cdef inline Tally tally_vector(Lines lines, Py_ssize_t j, vec x, Tally tally) noexcept nogil:
    cdef double* field = lines.fields + j
    cdef vec value = x - load(field + CENTRE * lines.width), scaled = value * load(lines.ease + j)
    cdef vec present = if_less(splat(0), magnitude(x), splat(1), splat(0))
    cdef vec squares = load(field + SQUARES * lines.width) + value * value
    store(field + COUNT * lines.width, load(field + COUNT * lines.width) + present)
    store(field + SUM * lines.width, load(field + SUM * lines.width) + value)
    store(field + SQUARES * lines.width, squares)
    store(lines.values + j, value)
    store(lines.scaled + j, scaled)
    return Tally(
        tally.length + value * scaled,
        tally.nonzeros + present,
        larger(tally.excess, squares - load(field + LIMIT * lines.width)),
    )


cdef inline Tally tally_row(Lines lines, const floating* x, Py_ssize_t n) noexcept nogil:
    cdef Tally tally = Tally(splat(0), splat(0), splat(0))
    cdef Py_ssize_t j = 0
    while j + LANES <= n:
        tally = tally_vector(lines, j, load(x + j), tally)
        j += LANES
    return tally_vector(lines, j, load_first(x + j, n - j), tally) if j < n else tally


cdef double revise_lines(Lines* lines, Model* model) noexcept nogil:
    """Revise the columns that have passed their limits. Return the row's new length."""
    cdef Py_ssize_t j, width = lines.width
    cdef double* record
    apply_waiting(lines, model.n_outputs)
    for j in range(model.n_columns):
        record = lines.fields + j
        if not record[SQUARES * width] > record[LIMIT * width]:
            continue
        if model.rule.adaptive:
            lines.values[j] -= revise(model, record, width)
            lines.ease[j] = 1 / (record[STIFFNESS * width] + model.clock.now.ridge)
            lines.scaled[j] = lines.values[j] * lines.ease[j]
        else:
            record[LIMIT * width] = INFINITY
    return dot(lines.values, lines.scaled, width)


cdef inline vec advance(Lines lines, double* pulls, double* lags, Push push, double threshold) noexcept nogil:
    """Apply the waiting push to one output, and multiply its new weights by this row."""
    cdef vec waiting, pull, product = splat(0)
    cdef Py_ssize_t j = 0
    while j < lines.width:
        waiting = load(lines.waiting + j)
        pull = load(pulls + j) + waiting * push.pull
        store(pulls + j, pull)
        store(lags + j, load(lags + j) + waiting * push.lag)
        if threshold != 0:
            pull = vec_soft(pull, splat(threshold))
        product += pull * load(lines.scaled + j)
        j += LANES
    return product


cdef inline void advance_classes(Lines lines, Py_ssize_t n_classes, double threshold, double* z) noexcept nogil:
    cdef vec[LANES] products
    cdef Py_ssize_t k = 0, lane
    cdef double* pulls = lines.fields + PULLS * lines.width
    cdef Push push
    while k < n_classes:
        for lane in range(LANES):
            products[lane] = splat(0)
            if k + lane < n_classes:
                push = Push(lines.pushes[k + lane], lines.pushes[k + lane] * lines.mass)
                products[lane] = advance(lines, pulls, pulls + n_classes * lines.width, push, threshold)
                pulls += lines.width
        store(z + k, totals(products))
        k += LANES


cdef inline void learn_dense_row(Run* run, Lines* lines, Py_ssize_t row, const char* x, bint narrow) noexcept nogil:
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef double* pulls = lines.fields + PULLS * lines.width
    cdef Tally tally
    cdef Push push
    if clock.now.shrink < LEAST_SHRINK:
        apply_waiting(lines, model.n_outputs)
        absorb_shrink(model, lines.fields, 1, lines.width)
    if begin_row(run, row):
        set_ease(lines, clock.now.ridge)
    if narrow:
        tally = tally_row(lines[0], <const float*>x, model.n_columns)
    else:
        tally = tally_row(lines[0], <const double*>x, model.n_columns)
    cdef double length = revise_lines(lines, model) if total(tally.excess) > 0 else total(tally.length)
    clock.nonzeros += total(tally.nonzeros)
    if model.n_outputs > 1:
        advance_classes(lines[0], model.n_outputs, clock.now.threshold, run.z)
        lines.mass = learn_classes(run, row, length)
        lines.pushes, run.z = run.z, lines.pushes
    else:
        push = Push(lines.pushes[0], lines.pushes[0] * lines.mass)
        lines.mass = clock.mass
        push = learn_single(run, row, total(advance(lines[0], pulls, pulls + lines.width, push, clock.now.threshold)), length)
        lines.pushes[0] = push.pull
    lines.values, lines.waiting = lines.waiting, lines.values


cdef void learn_dense(Run* run, Py_ssize_t start, Py_ssize_t stop, double* memory, double* staged) noexcept nogil:
    """Change the model's records only if all goes well."""
    cdef const Storage* X = &run.X
    cdef Lines lines = open_lines(&run.model, memory)
    cdef Py_ssize_t i, row
    cdef const char* x
    for i in range(start, stop):
        row = stored_row(X, i)
        if i + AHEAD < X.n_rows:
            fetch_row(X, i + AHEAD)
            fetch_target(run, stored_row(X, i + AHEAD))
        if weight_at(run, row) == 0:
            continue
        if X.rows.data:
            x = X.rows.data + row * X.rows.stride
        else:
            pack_row(X, i, staged + lines.width, staged)
            x = <const char*>staged
        learn_dense_row(run, &lines, row, x, X.rows.narrow)
        if not isfinite(run.loss):
            return
    close_lines(&lines, &run.model)
