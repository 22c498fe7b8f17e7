# The default rule for several outputs, which reads blocks of rows against the head.
#
# Without L1 a product is linear in the steps. So a block is multiplied by the weights as they were before it,
# and each row's product is then corrected exactly, by its overlaps with the rows before it. The weights are
# read and written once a block, and only a short chain leads from one slope to the next.
# Here `n_rows` is a constant, 1 or BLOCK_ROWS, so that the loops over rows unroll.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/stage, sgd/state, sgd/tail, sgd/work,
# simd/vectors.

cdef enum:
    N_OVERLAPS = BLOCK_ROWS * (BLOCK_ROWS + 1) // 2


cdef inline bint has_outliers(const Model* model, const Work* work, int n_rows) noexcept nogil:
    cdef vec excess = splat(0), farthest
    cdef Py_ssize_t r, h = 0
    while h < head_size(model):
        farthest = splat(0)
        for r in range(n_rows):
            farthest = larger(farthest, magnitude(load(work.rows + r * work.width + h)))
        excess = larger(excess, farthest - load(line(model, LIMIT) + h))
        h += LANES
    return any_less(splat(0), excess)


cdef inline void tally_rows(Model* model, const Work* work, int n_rows) noexcept nogil:
    cdef Model own = model[0]  # no store can change a local copy
    cdef vec[BLOCK_ROWS] values
    cdef Py_ssize_t r, h
    model.counters.tallied += n_rows
    for h in range(padded(head_size(model)) // LANES):
        for r in range(n_rows):
            values[r] = load(work.rows + r * work.width + h * LANES)
        tally(&own, h * LANES, values, n_rows, load(work.nonzeros + h * LANES))
    clear_line(work.nonzeros, head_size(model))


cdef inline void find_overlaps(const Model* model, Work* work, int n_rows) noexcept nogil:
    """The intercept counts as a column of ones."""
    cdef vec[N_OVERLAPS] sums
    cdef vec[BLOCK_ROWS] values
    cdef vec scaled
    cdef Py_ssize_t h = 0, size = head_size(model)
    cdef int r, s
    for r in range(N_OVERLAPS):
        sums[r] = in_register(splat(model.counters.intercept_rate / LANES))
    while h < size:
        for r in range(n_rows):
            values[r] = in_register(load(work.rows + r * work.width + h))
            scaled = values[r] * load(line(model, RATE) + h)
            for s in range(r + 1):
                sums[r * (r + 1) // 2 + s] += scaled * values[s]
        h += LANES
    if n_rows == 1:
        work.overlaps[0] = total(sums[0])
    else:
        write_totals(sums, N_OVERLAPS, work.overlaps)


cdef inline void sweep_output(
    const Model* model, const Work* work, Py_ssize_t k, int n_rows, vec* sums, int spacing
) noexcept nogil:
    """Apply the last block's steps to output k. Multiply the new weights, then their means, by this one."""
    cdef vec[BLOCK_ROWS] pushes, products, mean_products
    cdef double* weights = line(model, WEIGHTS + k)
    cdef const double* means = line(model, WEIGHTS + model.n_outputs + k)
    cdef const double* rates = line(model, RATE)
    cdef const double* rows = work.rows
    cdef const double* last_rows = work.last_rows
    cdef vec step, new, mean, value
    cdef Py_ssize_t r, h = 0, size = head_size(model), width = work.width
    for r in range(n_rows):
        pushes[r], products[r], mean_products[r] = splat(work.pushes[r * work.room + k]), splat(0), splat(0)
    while h < size:
        step = load(last_rows + h) * pushes[0]
        for r in range(1, n_rows):
            step += load(last_rows + r * width + h) * pushes[r]
        new, mean = load(weights + h) + step * load(rates + h), load(means + h)
        store(weights + h, new)
        for r in range(n_rows):
            value = in_register(load(rows + r * width + h))
            products[r] += new * value
            mean_products[r] += mean * value
        h += LANES
    for r in range(n_rows):
        sums[r * spacing], sums[(n_rows + r) * spacing] = products[r], mean_products[r]


cdef inline void sweep(const Model* model, Work* work, int n_rows) noexcept nogil:
    """`sweep_output` for each output. Write the products, with the intercepts."""
    cdef vec[2 * BLOCK_ROWS * LANES] sums
    cdef const double* means = model.intercepts + model.n_outputs
    cdef Py_ssize_t r, lane, left, k = 0
    cdef vec last, mean
    while k < model.n_outputs:
        left = min(model.n_outputs - k, <Py_ssize_t>LANES)
        for lane in range(left):
            sweep_output(model, work, k + lane, n_rows, sums + lane, LANES)
        for lane in range(left, LANES):
            for r in range(2 * n_rows):
                sums[r * LANES + lane] = splat(0)
        last, mean = load_first(model.intercepts + k, left), load_first(means + k, left)
        for r in range(n_rows):
            store(work.products + r * work.room + k, totals(sums + r * LANES) + last)
            store(work.served + r * work.room + k, totals(sums + (n_rows + r) * LANES) + mean)
        k += LANES


cdef void turn_head(const Model* model, Work* work, bint back) noexcept nogil:
    cdef Py_ssize_t h, k
    cdef double* turned
    for h in range(head_size(model)):
        turned = work.turned + 2 * h * work.room
        for k in range(model.n_outputs):
            if back:
                line(model, WEIGHTS + k)[h] = turned[k]
            else:
                turned[k] = line(model, WEIGHTS + k)[h]
                turned[work.room + k] = line(model, WEIGHTS + model.n_outputs + k)[h]


cdef own_void sweep_turned(const Model* model, const Work* shared) noexcept nogil:
    """`sweep` for a whole block, in vectors of outputs."""
    cdef Work work = shared[0]
    cdef vec[BLOCK_ROWS] pushes, products, mean_products
    cdef vec step, new
    cdef double* turned
    cdef const double* rates = line(model, RATE)
    cdef Py_ssize_t r, h, left, k = 0, size = head_size(model)
    while k < model.n_outputs:
        left, turned = min(model.n_outputs - k, <Py_ssize_t>LANES), work.turned + k
        for r in range(BLOCK_ROWS):
            pushes[r] = load(work.pushes + r * work.room + k)
            products[r] = load_first(model.intercepts + k, left)
            mean_products[r] = load_first(model.intercepts + model.n_outputs + k, left)
        for h in range(size):
            step = pushes[0] * work.last_rows[h]
            for r in range(1, BLOCK_ROWS):
                step += pushes[r] * work.last_rows[r * work.width + h]
            new = load(turned) + step * rates[h]
            for r in range(BLOCK_ROWS):
                products[r] += new * work.rows[r * work.width + h]
                mean_products[r] += load(turned + work.room) * work.rows[r * work.width + h]
            store(turned, new)
            turned += 2 * work.room
        for r in range(BLOCK_ROWS):
            store(work.products + r * work.room + k, products[r])
            store(work.served + r * work.room + k, mean_products[r])
        k += LANES


cdef own_void catch_up(const Model* model, Work* work, int n_rows) noexcept nogil:
    """Apply the steps that the head has yet to take."""
    cdef vec[2 * BLOCK_ROWS] unused
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        if n_rows == 1:
            sweep_output(model, work, k, 1, unused, 1)
        else:
            sweep_output(model, work, k, BLOCK_ROWS, unused, 1)
    memset(work.pushes, 0, BLOCK_ROWS * work.room * sizeof(double))


cdef own_void threshold_products(const Model* model, Work* work) noexcept nogil:
    """Under L1, work out a single row's products from the thresholded weights, and those of the model."""
    cdef vec last, served, x
    cdef double mixing = model.counters.mixing, threshold = model.counters.threshold
    cdef Py_ssize_t k, h
    for k in range(model.n_outputs):
        last, served, h = splat(0), splat(0), 0
        while h < head_size(model):
            x = load(work.rows + h)
            last += x * vec_soft(load(line(model, WEIGHTS + k) + h), load(line(model, RATE) + h) * threshold)
            served, h = served + x * served_in_head(model, k, h, mixing, threshold), h + LANES
        work.products[k] = total(last) + model.intercepts[k]
        work.served[k] = total(served) + served_intercept(model, k)


cdef own_void read_row(Pass* run, Work* work, Py_ssize_t i, double* out) noexcept nogil:
    """Write the values of row i in the head, less their centres, and weigh its entries in the tail."""
    cdef bint is_split = work.n_aligned < run.model.n_columns
    cdef Strip values = dense_row(run, i)
    cdef Py_ssize_t h = 0
    cdef vec x
    if not is_split:
        clear_entries(&work.entries)
    elif admits(run.model.counters):
        values = place_row(run, work, i)
    else:
        values = split_row(run, &run.X, work, values, stored_span(&run.X, i), NULL, work.tallies, False)
        if work.tallies:
            grow_scales(run.model.counters, &work.entries)
    cdef Py_ssize_t size = head_size(&run.model)
    cdef const double* centres = line(&run.model, CENTRE)
    while h < size:
        x = load_numbers(values.data, values.narrow, h, size - h)
        store(out + h, x - load(centres + h))
        if work.tallies:
            store(work.nonzeros + h, count_nonzero(load(work.nonzeros + h), x))
        h += LANES
    if is_split:
        clear_line(work.raw, size)


cdef apart_void add_rest(
    const Pass* run, const Work* work, Py_ssize_t row, double* served, double* z
) noexcept nogil:
    """Add the tail's part and the offsets to both of a row's predictors."""
    cdef Py_ssize_t k = 0, n_classes = run.model.n_outputs
    cdef vec rest
    while k < n_classes:
        rest = tail_products(&run.model, &work.entries, k)
        if run.offsets:
            rest += load_first(run.offsets + row * n_classes + k, min(n_classes - k, <Py_ssize_t>LANES))
        store(served + k, load(served + k) + rest)
        store(z + k, load(z + k) + rest)
        k += LANES


cdef own_void learn_row(Pass* run, Work* work, Py_ssize_t i, int r) noexcept nogil:
    """Learn row i, which is row r of its block."""
    cdef Py_ssize_t row = stored_row(&run.X, i)
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef const double* overlaps = work.overlaps + r * (r + 1) // 2
    cdef double* pushes = work.pushes + r * work.room
    cdef double* served = work.served + r * work.room
    cdef double weight = weight_at(run, row), step = counters.step * weight, y = run.y[row]
    cdef double in_tail = step * total(work.entries.lengths), reach = step * overlaps[r] + in_tail
    cdef double lasting = in_tail if run.visit != ONLY_VISIT else 0
    cdef double mixing = 0 if counters.threshold else counters.mixing
    cdef Py_ssize_t s, k = 0, n_classes = model.n_outputs
    cdef Py_ssize_t room = work.room
    cdef const double* products = work.products + r * room
    cdef const double* earlier = work.pushes
    cdef vec[BLOCK_ROWS] splats
    cdef vec z
    for s in range(r):
        splats[s] = splat(overlaps[s])
    while k < n_classes:
        z = load(products + k)
        for s in range(r):
            z += load(earlier + s * room + k) * splats[s]
        store(served + k, load(served + k) + (z - load(served + k)) * mixing)
        store(pushes + k, z)
        k += LANES
    if run.offsets or work.entries.count:
        add_rest(run, work, row, served, pushes)
    note_class_loss(run, served, y, weight + reach * 0)  # while the slopes are worked out
    cdef double square = class_slopes(&model.rule.loss, pushes, n_classes, y, reach, lasting, -step)
    note_curvatures(counters, first_lanes(splat(square * weight * weight), 1), 1)
    add_scaled(model.intercepts, counters.intercept_rate, pushes, n_classes)
    counters.rows += 1
    counters.weight += weight
    counters.mixing += counters.mixing_step
    counters.threshold += counters.step * model.rule.l1
    fetch_ahead(run, i)


cdef inline bint block_fits(const Pass* run, const Work* work, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t r
    if i + BLOCK_ROWS > stop:
        return False
    if run.weights or work.n_aligned < run.model.n_columns:
        for r in range(i, i + BLOCK_ROWS):
            if weight_at(run, stored_row(&run.X, r)) == 0 or not has_room(run, work, r, BLOCK_ROWS):
                return False
    return True


cdef own_void learn_blocks(Pass* run, Work* work, Py_ssize_t* next_row, Py_ssize_t stop) noexcept nogil:
    """Learn whole blocks that have no tail, up to one with an outlier. The first fits.

    The next block is read between the rows of this one, so that the processor has work while it waits.
    """
    cdef Model* model = &run.model
    cdef Py_ssize_t r, i = next_row[0]
    cdef bint fits = True
    cdef bint turns = model.n_outputs >= LANES > 1 and work.n_aligned == model.n_columns <= SHORT_HEAD
    if turns:
        turn_head(model, work, False)
    for r in range(BLOCK_ROWS):
        read_row(run, work, i + r, work.rows + r * work.width)
    while fits and not (work.tallies and has_outliers(model, work, BLOCK_ROWS)):
        if work.tallies:
            tally_rows(model, work, BLOCK_ROWS)
        find_overlaps(model, work, BLOCK_ROWS)
        if turns:
            sweep_turned(model, work)
        else:
            sweep(model, work, BLOCK_ROWS)
        work.rows, work.last_rows = work.last_rows, work.rows
        fits = block_fits(run, work, i + BLOCK_ROWS, stop)
        for r in range(BLOCK_ROWS):
            learn_row(run, work, i + r, r)
            if fits:
                read_row(run, work, i + BLOCK_ROWS + r, work.rows + r * work.width)
        i += BLOCK_ROWS
    if turns:
        turn_head(model, work, True)
    catch_up(model, work, BLOCK_ROWS)
    clear_line(work.nonzeros, head_size(model))  # a block with an outlier is read again
    next_row[0] = i


cdef own_void learn_alone(Pass* run, Work* work, Py_ssize_t i) noexcept nogil:
    cdef Model* model = &run.model
    if model.counters.step == 0:
        start_steps(run, stored_row(&run.X, i))
    read_row(run, work, i, work.rows)
    if work.tallies:
        tally_rows(model, work, 1)
        if has_outliers(model, work, 1):
            catch_up(model, work, 1)
            meet_outliers(model, work.rows)
    find_overlaps(model, work, 1)
    sweep(model, work, 1)
    if model.counters.threshold:
        threshold_products(model, work)
    work.rows, work.last_rows = work.last_rows, work.rows
    learn_row(run, work, i, 0)
    push_tail_classes(model, &work.entries, work.pushes, work.tallies)


cdef void learn_classes(Pass* run, Work* work, Py_ssize_t* next_row, Py_ssize_t stop) noexcept nogil:
    """Learn rows up to `stop`, or to one that needs more room."""
    cdef bint may_block = run.model.counters.step and not (has_l1(&run.model) or has_tail(run, work))
    while next_row[0] < stop:
        if may_block and block_fits(run, work, next_row[0], stop):
            catch_up(&run.model, work, 1)
            learn_blocks(run, work, next_row, stop)
        if next_row[0] == stop or not has_room(run, work, next_row[0], 1):
            break
        if weight_at(run, stored_row(&run.X, next_row[0])) != 0:
            learn_alone(run, work, next_row[0])
        next_row[0] += 1
    catch_up(&run.model, work, 1)
