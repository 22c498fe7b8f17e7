# The same steps as online_sparse.pxi, in vectors, for many dense rows. The records are turned on their
# side, so that each field is contiguous, and a row's update shares a loop with the next row's product.

cdef enum:
    AHEAD = 8  # rows between asking for a row and reading it


cdef struct Panel:
    Py_ssize_t width  # the columns, padded
    double* fields    # a line of `width` numbers for each field of the records
    double* ease      # 1 / (stiffness + ridge)
    double* values    # this row's x - centre
    double* scaled    # those times their ease
    double* waiting   # the values of the row before, whose push has not been applied yet
    double* pushes    # its pull for each output
    double mass       # its lag for each unit of pull


cdef inline Py_ssize_t panel_size(const Model* model) noexcept nogil:
    return (model.record_size + 4) * padded(model.n_columns) + padded(model.n_outputs)


cdef void set_ease(Panel* panel, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < panel.width:
        store(panel.ease + j, reciprocal(load(panel.fields + STIFFNESS * panel.width + j) + ridge))
        j += LANES


cdef Panel open_panel(const Model* model, double* memory) noexcept nogil:
    cdef Py_ssize_t j, field, width = padded(model.n_columns)
    cdef double* lines = memory + model.record_size * width
    cdef Panel panel = Panel(
        width, memory, lines, lines + width, lines + 2 * width, lines + 3 * width, lines + 4 * width, 0
    )
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
    set_ease(&panel, model.clock.now.ridge)
    return panel


cdef void apply_waiting(Panel* panel, Py_ssize_t n_outputs) noexcept nogil:
    cdef Py_ssize_t k
    cdef double* pulls = panel.fields + PULLS * panel.width
    for k in range(n_outputs):
        add_scaled(pulls + k * panel.width, panel.pushes[k], panel.waiting, panel.width)
        add_scaled(pulls + (n_outputs + k) * panel.width, panel.pushes[k] * panel.mass, panel.waiting, panel.width)
        panel.pushes[k] = 0


cdef void close_panel(Panel* panel, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0
    apply_waiting(panel, model.n_outputs)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            model.records[j * model.record_size + field] = panel.fields[field * panel.width + j]
        model.centred[n_centred] = j
        n_centred += panel.fields[CENTRE * panel.width + j] != 0
    model.clock.n_centred = n_centred


cdef struct Tally:  # lane by lane
    vec length, nonzeros
    vec excess  # the most by which a column has passed its limit


cdef inline Tally tally_vector(Panel panel, Py_ssize_t j, vec x, Tally tally) noexcept nogil:
    cdef double* field = panel.fields + j
    cdef vec value = x - load(field + CENTRE * panel.width), scaled = value * load(panel.ease + j)
    cdef vec present = if_less(splat(0), magnitude(x), splat(1), splat(0))
    cdef vec squares = load(field + SQUARES * panel.width) + value * value
    store(field + COUNT * panel.width, load(field + COUNT * panel.width) + present)
    store(field + SUM * panel.width, load(field + SUM * panel.width) + value)
    store(field + SQUARES * panel.width, squares)
    store(panel.values + j, value)
    store(panel.scaled + j, scaled)
    return Tally(
        tally.length + value * scaled,
        tally.nonzeros + present,
        larger(tally.excess, squares - load(field + LIMIT * panel.width)),
    )


cdef inline Tally tally_row(Panel panel, const floating* x, Py_ssize_t n) noexcept nogil:
    cdef Tally tally = Tally(splat(0), splat(0), splat(0))
    cdef Py_ssize_t j = 0
    while j + LANES <= n:
        tally = tally_vector(panel, j, load(x + j), tally)
        j += LANES
    return tally_vector(panel, j, load_first(x + j, n - j), tally) if j < n else tally


cdef double revise_panel(Panel* panel, Model* model) noexcept nogil:
    """Revise the columns that have passed their limits. Return the row's new length."""
    cdef Py_ssize_t j, width = panel.width
    cdef double* record
    apply_waiting(panel, model.n_outputs)
    for j in range(model.n_columns):
        record = panel.fields + j
        if not record[SQUARES * width] > record[LIMIT * width]:
            continue
        if model.rule.adaptive:
            panel.values[j] -= revise(model, record, width)
            panel.ease[j] = 1 / (record[STIFFNESS * width] + model.clock.now.ridge)
            panel.scaled[j] = panel.values[j] * panel.ease[j]
        else:
            record[LIMIT * width] = INFINITY
    return dot(panel.values, panel.scaled, width)


cdef inline vec advance(Panel panel, double* pulls, double* lags, Push push, double threshold) noexcept nogil:
    """Apply the waiting push to one output, and multiply its new weights by this row."""
    cdef vec waiting, pull, product = splat(0)
    cdef Py_ssize_t j = 0
    while j < panel.width:
        waiting = load(panel.waiting + j)
        pull = load(pulls + j) + waiting * push.pull
        store(pulls + j, pull)
        store(lags + j, load(lags + j) + waiting * push.lag)
        if threshold != 0:
            pull = vec_soft(pull, splat(threshold))
        product += pull * load(panel.scaled + j)
        j += LANES
    return product


cdef inline void advance_classes(Panel panel, Py_ssize_t n_classes, double threshold, double* z) noexcept nogil:
    cdef vec[LANES] products
    cdef Py_ssize_t k = 0, lane
    cdef double* pulls = panel.fields + PULLS * panel.width
    cdef Push push
    while k < n_classes:
        for lane in range(LANES):
            products[lane] = splat(0)
            if k + lane < n_classes:
                push = Push(panel.pushes[k + lane], panel.pushes[k + lane] * panel.mass)
                products[lane] = advance(panel, pulls, pulls + n_classes * panel.width, push, threshold)
                pulls += panel.width
        store(z + k, totals(products))
        k += LANES


cdef inline void learn_dense_row(Run* run, Panel* panel, Py_ssize_t row, const char* x, bint narrow) noexcept nogil:
    cdef Model* model = &run.model
    cdef Clock* clock = model.clock
    cdef double* pulls = panel.fields + PULLS * panel.width
    cdef Tally tally
    cdef Push push
    if clock.now.shrink < LEAST_SHRINK:
        apply_waiting(panel, model.n_outputs)
        absorb_shrink(model, panel.fields, 1, panel.width)
    if begin_row(run, row):
        set_ease(panel, clock.now.ridge)
    if narrow:
        tally = tally_row(panel[0], <const float*>x, model.n_columns)
    else:
        tally = tally_row(panel[0], <const double*>x, model.n_columns)
    cdef double length = revise_panel(panel, model) if total(tally.excess) > 0 else total(tally.length)
    clock.nonzeros += total(tally.nonzeros)
    if model.n_outputs > 1:
        advance_classes(panel[0], model.n_outputs, clock.now.threshold, run.z)
        panel.mass = learn_classes(run, row, length)
        panel.pushes, run.z = run.z, panel.pushes
    else:
        push = Push(panel.pushes[0], panel.pushes[0] * panel.mass)
        panel.mass = clock.mass
        push = learn_single(run, row, total(advance(panel[0], pulls, pulls + panel.width, push, clock.now.threshold)), length)
        panel.pushes[0] = push.pull
    panel.values, panel.waiting = panel.waiting, panel.values


cdef void learn_dense(Run* run, Py_ssize_t start, Py_ssize_t stop, double* memory, double* staged) noexcept nogil:
    """Change the model's records only if all goes well."""
    cdef const Storage* X = &run.X
    cdef Panel panel = open_panel(&run.model, memory)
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
            pack_row(X, i, staged + panel.width, staged)
            x = <const char*>staged
        learn_dense_row(run, &panel, row, x, X.rows.narrow)
        if not isfinite(run.loss):
            return
    close_panel(&panel, &run.model)
