# The vector loops that read a block of rows against the head.
#
# Without L1 a product is linear in the steps. So a block is multiplied by the weights as they were before it,
# and each row's product is then corrected exactly, by its overlaps with the rows before it. The weights are
# read and written once a block, and only a short chain leads from one slope to the next.
# Here `n_rows` is a constant, 1 or BLOCK_ROWS, so that the loops over rows unroll.
#
# Needs sgd/losses, sgd/state, sgd/tail, simd/vectors.

cdef enum:
    BLOCK_ROWS = 4  # whose overlaps fit in registers
    SHORT_HEAD = 64  # columns, up to which adding up each output's lanes costs more than its products
    N_OVERLAPS = BLOCK_ROWS * (BLOCK_ROWS + 1) // 2


cdef struct Work:
    Entries entries
    double* raw            # a row's values in the head's order
    double* rows           # those of a block less the centres, `width` apart
    double* last_rows      # the block before, whose steps the weights have yet to take
    double* pushes         # those steps. These three have a number for each output, for rows `room` apart
    double* products       # with the last iterate
    double* served         # with the mean, and later the predictors of the model
    double* turned         # a short head's weights and means, with the outputs of each column together
    double[16] overlaps    # of row r with row s <= r, at r (r + 1) / 2 + s; padded
    Py_ssize_t width, room
    Py_ssize_t n_aligned
    bint tallies


cdef Scratch open_work(Work* work, const Model* model, Py_ssize_t n_entries, Py_ssize_t n_rows):
    cdef Py_ssize_t block = min(n_rows, BLOCK_ROWS), capacity = padded(n_entries) + 2 * LANES
    work.width, work.room = model.capacity + LANES, padded(model.n_outputs)
    cdef Py_ssize_t slab = block * work.width, room = BLOCK_ROWS * work.room
    cdef Py_ssize_t turned = 2 * SHORT_HEAD * work.room if model.n_outputs > 1 and block > 1 else 0
    cdef Scratch memory = Scratch(work.width + 2 * slab + 3 * room + turned + ENTRY_LINES * capacity)
    work.raw, work.rows = memory.data, memory.data + work.width
    work.last_rows, work.pushes = work.rows + slab, work.rows + 2 * slab
    work.products, work.served = work.pushes + room, work.pushes + 2 * room
    work.turned = work.pushes + 3 * room
    open_entries(&work.entries, work.turned + turned, capacity)
    return memory


cdef inline void write_totals(const vec* sums, int count, double* out) noexcept nogil:
    """The total of each of a constant count of vectors."""
    cdef vec[LANES] group
    cdef int g, lane
    for g in range((count + LANES - 1) // LANES):
        for lane in range(LANES):
            group[lane] = sums[g * LANES + lane] if g * LANES + lane < count else splat(0)
        store(out + g * LANES, totals(group))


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
    """Add rows to the columns' statistics. Only a single row can have outliers."""
    cdef Model own = model[0]  # no store can change a local copy
    cdef const double* rows = work.rows
    cdef vec value, count, shifted, squares
    cdef Py_ssize_t r, h = 0, size = head_size(model), width = work.width
    model.counters.tallied += n_rows
    while h < size:
        count, shifted = load(line(&own, COUNT) + h), load(line(&own, SUM) + h)
        squares = load(line(&own, SQUARES) + h)
        for r in range(n_rows):
            value = load(rows + r * width + h)
            count = count_nonzero(count, value + load(line(&own, CENTRE) + h))
            if n_rows == 1:
                value = clamped(value, load(line(&own, LIMIT) + h))
            shifted, squares = shifted + value, squares + value * value
        store(line(&own, COUNT) + h, count)
        store(line(&own, SUM) + h, shifted)
        store(line(&own, SQUARES) + h, squares)
        h += LANES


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
    cdef double[2 * BLOCK_ROWS] products
    cdef const double* means = model.intercepts + model.n_outputs
    cdef Py_ssize_t r, lane, left, k = 0
    cdef vec last, mean
    if model.n_outputs == 1:
        sweep_output(model, work, 0, n_rows, sums, 1)
        if n_rows == 1:
            products[0], products[1] = total(sums[0]), total(sums[1])
        else:
            write_totals(sums, 2 * BLOCK_ROWS, products)
        for r in range(n_rows):
            work.products[r * LANES] = products[r] + model.intercepts[0]
            work.served[r * LANES] = products[n_rows + r] + means[0]
        return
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
    cdef Py_ssize_t k, h
    for k in range(model.n_outputs):
        last, served, h = splat(0), splat(0), 0
        while h < head_size(model):
            x = load(work.rows + h)
            last += x * vec_soft(load(line(model, WEIGHTS + k) + h), thresholds_from(model, h))
            served, h = served + x * served_in_head(model, k, h), h + LANES
        work.products[k] = total(last) + model.intercepts[k]
        work.served[k] = total(served) + served_intercept(model, k)
