# The same steps as sparse.pxi, in vectors, for many rows that are dense or nearly so.
#
# Without L1 a product is linear in the pulls. So a block of rows is multiplied by the weights as they were
# before it, and each row's product is then corrected exactly, by its overlaps with the rows before it.
# The weights are read and written once a block, and only a short chain leads from one slope to the next.
#
# Needs matrix/storage, sgd/lines, sgd/stage, sgd/state, sgd/steps, simd/vectors.


cdef inline const double* start_row(Run* run, Block* block, int r) noexcept nogil:
    """Count row r of a block, and return its overlaps."""
    count_row(&run.model)
    block.masses[r] = run.model.clock.mass
    return &block.overlaps[r * (r + 1) // 2]


cdef inline void learn_singles(Run* run, Block* block, int first, int stop) noexcept nogil:
    """learn_block for one output. What the next row waits for stays in registers."""
    cdef const double* overlaps
    cdef vec[STEP_BLOCK] pulls
    cdef vec product, intercept = splat(run.model.intercepts[0])
    cdef int r, s
    for r in range(first):
        pulls[r] = splat(block.pulls[r * LANES])
    for r in range(first, stop):
        overlaps, product = start_row(run, block, r), splat(block.pulls[r * LANES])
        for s in range(r):
            product += overlaps[s] * pulls[s]
        pulls[r] = learn_single(run, block.rows[r], product, overlaps[r], &intercept)
        block.pulls[r * LANES] = first_lane(pulls[r])
    run.model.intercepts[0] = first_lane(intercept)


cdef inline void learn_block(Run* run, Block* block, int first, int stop) noexcept nogil:
    """Turn the products of some rows of a block into their pulls."""
    cdef Py_ssize_t spacing = padded(run.model.n_outputs)
    cdef const double* overlaps
    cdef int r, s
    if run.model.n_outputs == 1:
        learn_singles(run, block, first, stop)
        return
    for r in range(first, stop):
        overlaps = start_row(run, block, r)
        for s in range(r):
            add_scaled(block.pulls + r * spacing, overlaps[s], block.pulls + s * spacing, spacing)
        learn_classes(run, block.rows[r], block.pulls + r * spacing, overlaps[r])


cdef inline bint block_fits(const Run* run, Py_ssize_t i, Py_ssize_t stop, int n_waiting) noexcept nogil:
    """Whether the rows from i fill a block with no tick, once `n_waiting` rows before them are learned."""
    cdef int r
    if i + STEP_BLOCK > stop or ticks_within(&run.model, n_waiting + STEP_BLOCK):
        return False
    for r in range(STEP_BLOCK if run.weights else 0):
        if run.weights[stored_row(&run.X, i + r)] == 0:
            return False
    return True


cdef inline void forget_pulls(const Lines* lines, const Model* model) noexcept nogil:
    """Mark the last block's pulls as applied."""
    memset(lines.last.pulls, 0, STEP_BLOCK * padded(model.n_outputs) * sizeof(double))


cdef own_void learn_blocks(Run* run, Lines* lines, Span* rows) noexcept nogil:
    """Take whole blocks off the front of `rows`, for as long as they fit and revise no column.

    The next block is read before the last row of this one, so that the processor has work while it waits.
    """
    cdef Py_ssize_t i = rows.start, stop = rows.stop
    cdef bint learning = False, reading = True
    while reading:
        reading = block_fits(run, i, stop, learning * STEP_BLOCK)
        if learning:
            learn_block(run, lines.last, 0, STEP_BLOCK - 1)
        reading = reading and read_next(run, lines, i, STEP_BLOCK)
        if learning:
            learn_block(run, lines.last, STEP_BLOCK - 1, STEP_BLOCK)
        reading = reading and not is_due(run, stored_row(&run.X, i))
        if reading and run.model.tallies:
            lines.tallies, lines.proposed = lines.proposed, lines.tallies
            run.model.clock.nonzeros += lines.next.nonzeros
        advance(lines[0], &run.model, STEP_BLOCK)
        if reading:
            lines.last, lines.next = lines.next, lines.last
            learning, i = True, i + STEP_BLOCK
    forget_pulls(lines, &run.model)
    rows.start = i


cdef inline void push_column(const Lines* lines, const Model* model, Py_ssize_t j) noexcept nogil:
    """Apply the pulls of the last row to column j ahead of the others."""
    cdef double value = lines.last.slab[j]
    cdef double* pull = lines.fields + PULLS * lines.width + j
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        pull[k * lines.width] += value * lines.last.pulls[k]
        pull[(model.n_outputs + k) * lines.width] += value * (lines.last.pulls[k] * lines.last.masses[0])
    lines.last.slab[j] = 0


cdef own_void revise_lines(const Lines* lines, Model* model) noexcept nogil:
    """Revise the columns that the next row has taken past their limits."""
    cdef const double* squares = lines.tallies + SQUARES * lines.width
    cdef const double* limits = lines.fields + LIMIT * lines.width
    cdef Py_ssize_t j, k, first = 0, width = lines.width, n_vectors = 0, n_due = 0
    cdef Py_ssize_t* due = lines.due
    cdef Py_ssize_t* vectors = due + width - width // LANES  # read before the columns reach them
    cdef Average average = average_of(model.clock)
    while first < width:  # with no branch between them, revisions overlap
        vectors[n_vectors] = first
        n_vectors += any_less(load(limits + first), load(squares + first))
        first += LANES
    for k in range(n_vectors):
        first = vectors[k]
        for j in range(first, first + LANES):
            due[n_due] = j
            n_due += limits[j] < squares[j]
    model.clock.tallied += 1  # the statistics hold this row, though it is counted later
    for k in range(n_due):
        j = due[k]
        push_column(lines, model, j)
        revise(model, &average, lines.fields + j, width, lines.tallies + j, lines.next.slab + j)
        lines.ease[j] = 1 / (lines.fields[STIFFNESS * width + j] + model.clock.now.ridge)
    model.clock.tallied -= 1


cdef own_void advance_singly(const Lines* lines, const Model* model) noexcept nogil:
    advance(lines[0], model, 1)


cdef own_void learn_singly(Run* run, Lines* lines, Span* rows, bint briefly) noexcept nogil:
    """Take rows one by one until something falls due or, `briefly`, revisions pause."""
    cdef Model* model = &run.model
    cdef Py_ssize_t i = rows.start, stop = rows.stop, calm = 0
    cdef bint due
    while True:
        due = not read_next(run, lines, i, 1)
        model.clock.nonzeros += lines.next.nonzeros
        if due:
            revise_lines(lines, model)
        advance_singly(lines, model)
        lines.last, lines.next = lines.next, lines.last
        learn_block(run, lines.last, 0, 1)
        i, calm = i + 1, 0 if due else calm + 1
        if i >= stop or (briefly and calm == STEP_BLOCK) or is_due(run, stored_row(&run.X, i)):
            advance_singly(lines, model)
            forget_pulls(lines, model)
            rows.start = i
            return


cdef inline bint is_due(const Run* run, Py_ssize_t row) noexcept nogil:
    """Whether learn_dense has something to do before this row."""
    if weight_at(run, row) == 0 or run.model.clock.now.shrink < LEAST_SHRINK or not run.model.clock.has_level:
        return True
    return ticks_within(&run.model, 1) or run.ledger.count >= TICK


cdef void learn_dense(Run* run, Py_ssize_t start, Py_ssize_t stop, double* memory) noexcept nogil:
    """If the run fails, the records are as they were."""
    cdef Model* model = &run.model
    cdef Block[2] blocks
    cdef Stage stage
    cdef bint staged = open_stage(&stage, &run.X, memory + lines_size(model), start)
    cdef Lines lines = open_lines(model, memory, blocks, &stage if staged else NULL)
    cdef Span rows = Span(start, stop)
    cdef bint linear = is_linear(model)
    run.rows_ahead = min(96, 4 + 4096 // lines.width)  # enough to cover a trip to memory, yet stay in cache
    while rows.start < stop and isfinite(run.loss):
        if weight_at(run, stored_row(&run.X, rows.start)) == 0:
            rows.start += 1
            continue
        if model.clock.now.shrink < LEAST_SHRINK:
            absorb_shrink(model, lines.fields, 1, lines.width)
        if prepare_row(run, stored_row(&run.X, rows.start)):
            set_ease(&lines, model.clock.now.ridge)
        if linear and model.clock.has_level and block_fits(run, rows.start, stop, 0):
            learn_blocks(run, &lines, &rows)
            if rows.start == stop or is_due(run, stored_row(&run.X, rows.start)):
                continue
        learn_singly(run, &lines, &rows, linear)
    settle(run)
    if isfinite(run.loss):
        close_lines(&lines, model)
