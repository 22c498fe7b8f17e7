# The same steps as online_sparse.pxi, in vectors, for many rows that are dense or nearly so.
#
# Without L1 a product is linear in the pulls. So a block of rows is multiplied by the weights as they were
# before it, and each row's product is then corrected exactly, by its overlaps with the rows before it.
# The weights are read and written once a block, and only a short chain leads from one slope to the next.


cdef inline void fetch_far_row(const Run* run, Py_ssize_t i) noexcept nogil:
    """Ask for a row some way past row i."""
    cdef const Storage* X = &run.X
    if X.n_sparse:
        fetch_entries(run, i + RING)
    if i + run.rows_ahead >= X.n_rows:
        return
    i = stored_row(X, i + run.rows_ahead)
    fetch_target(run, i)
    if X.rows.data:
        fetch(X.rows.data + i * X.rows.stride, min(X.n_dense * (4 if X.rows.narrow else 8), 16384))


cdef inline void learn_block(
    Run* run, Block* block, Py_ssize_t i, int n_rows, Py_ssize_t n_outputs
) noexcept nogil:
    """Turn the products of the rows from i into their pulls."""
    cdef Py_ssize_t spacing = padded(n_outputs)
    cdef const double* overlaps = block.overlaps
    cdef vec[STEP_BLOCK] pulls
    cdef vec product, intercept = splat(run.model.intercepts[0])  # kept in a register
    cdef int r, s
    for r in range(n_rows):
        count_row(&run.model)
        block.masses[r] = run.model.clock.mass
        if n_outputs == 1:
            product = splat(block.pulls[r * LANES])
            for s in range(r):
                product += overlaps[s] * pulls[s]
            pulls[r] = learn_single(run, block.rows[r], product, overlaps[r], &intercept)
            block.pulls[r * LANES] = first_lane(pulls[r])
        else:
            for s in range(r):
                add_scaled(block.pulls + r * spacing, overlaps[s], block.pulls + s * spacing, spacing)
            learn_classes(run, block.rows[r], block.pulls + r * spacing, overlaps[r])
        overlaps += r + 1
        fetch_far_row(run, i + r)  # while the slope is worked out
    if n_outputs == 1:
        run.model.intercepts[0] = first_lane(intercept)


cdef inline bint block_fits(const Run* run, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
    """Whether nothing falls due in a block from row i."""
    cdef int r
    if i + STEP_BLOCK > stop or ticks_within(&run.model, STEP_BLOCK) or is_due(run, stored_row(&run.X, i)):
        return False
    for r in range(STEP_BLOCK if run.weights else 0):
        if run.weights[stored_row(&run.X, i + r)] == 0:
            return False
    return True


cdef inline void forget_pulls(const Lines* lines, const Model* model) noexcept nogil:
    """Mark the last block's pulls as applied."""
    memset(lines.last.pulls, 0, STEP_BLOCK * padded(model.n_outputs) * sizeof(double))


cdef own_void learn_blocks(Run* run, Lines* lines, Span* rows) noexcept nogil:
    """Take whole blocks off the front of `rows`, for as long as they fit and revise no column."""
    cdef Py_ssize_t i = rows.start, stop = rows.stop
    cdef bint learning = False, reading = True
    while reading:
        if learning and run.model.n_outputs == 1:
            learn_block(run, lines.last, i - STEP_BLOCK, STEP_BLOCK, 1)
        elif learning:
            learn_block(run, lines.last, i - STEP_BLOCK, STEP_BLOCK, run.model.n_outputs)
        reading = block_fits(run, i, stop)
        if reading:
            read_next(run, lines, i, STEP_BLOCK)
            reading = not run.model.tallies or tally_block(lines, run.model.clock)
        advance(lines[0], &run.model, STEP_BLOCK)
        if reading:
            lines.last, lines.next = lines.next, lines.last
            learning, i = True, i + STEP_BLOCK
    forget_pulls(lines, &run.model)
    rows.start = i


cdef inline void push_column(const Lines* lines, const Model* model, Py_ssize_t j) noexcept nogil:
    """Apply the pulls of the last row to column j ahead of the others."""
    cdef double* value = lines.last.slab + j // LANES * STEP_BLOCK * LANES + j % LANES
    cdef double* pull = lines.fields + PULLS * lines.width + j
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        pull[k * lines.width] += value[0] * lines.last.pulls[k]
        pull[(model.n_outputs + k) * lines.width] += value[0] * (lines.last.pulls[k] * lines.last.masses[0])
    value[0] = 0


cdef apart_void revise_vector(const Lines* lines, Model* model, Py_ssize_t first) noexcept nogil:
    """Revise those of a vector of columns that the next row has taken past their limits."""
    cdef Py_ssize_t j, width = lines.width
    cdef const double* squares = lines.tallies + first * TALLIES + 2 * LANES
    model.clock.tallied += 1  # the statistics hold this row, though it is counted later
    for j in range(first, first + LANES):
        if squares[j - first] > lines.fields[LIMIT * width + j]:
            push_column(lines, model, j)
            move_tallies(lines, j, True)
            revise(model, lines.fields + j, width, lines.next.slab + first * STEP_BLOCK + j - first)
            move_tallies(lines, j, False)
            lines.ease[j] = 1 / (lines.fields[STIFFNESS * width + j] + model.clock.now.ridge)
    model.clock.tallied -= 1


cdef inline bint tally_singly(const Lines* lines, Model* model) noexcept nogil:
    """Add the next row to the statistics, and work out its length again. Say whether a column was revised."""
    cdef Lines own = lines[0]
    cdef vec values, nonzeros = splat(0), length = splat(0)
    cdef Py_ssize_t j = 0
    cdef bint revised = False
    while j < own.width:
        if total(larger(tally_vector(&own, j, 1, own.tallies, &nonzeros), splat(0))) > 0:
            revise_vector(lines, model, j)
            revised = True
        values = load(own.next.slab + j * STEP_BLOCK)
        length += values * (values * load(own.ease + j))
        j += LANES
    own.next.overlaps[0] = total(length)
    model.clock.nonzeros += total(nonzeros)
    return revised


cdef own_void advance_singly(const Lines* lines, const Model* model) noexcept nogil:
    advance(lines[0], model, 1)


cdef flat_void learn_singly(Run* run, Lines* lines, Span* rows, bint briefly) noexcept nogil:
    """Take rows one by one until something falls due or, `briefly`, revisions pause."""
    cdef Model* model = &run.model
    cdef Py_ssize_t i = rows.start, stop = rows.stop, calm = 0
    cdef bint due
    while True:
        read_next(run, lines, i, 1)
        due = model.tallies and tally_singly(lines, model)
        advance_singly(lines, model)
        lines.last, lines.next = lines.next, lines.last
        learn_block(run, lines.last, i, 1, model.n_outputs)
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
    cdef Model* model = &run.model
    cdef Block[2] blocks
    cdef Stage stage
    cdef bint staged = open_stage(&stage, &run.X, memory + lines_size(model), start)
    cdef Lines lines = open_lines(model, memory, blocks, &stage if staged else NULL)
    cdef Span rows = Span(start, stop)
    cdef bint linear = model.rule.l1 == 0 and model.clock.now.threshold == 0
    run.rows_ahead = min(96, 8 + 2048 // lines.width)  # enough to cover a trip to memory, yet stay in cache
    while rows.start < stop and isfinite(run.loss):
        if weight_at(run, stored_row(&run.X, rows.start)) == 0:
            rows.start += 1
            continue
        if model.clock.now.shrink < LEAST_SHRINK:
            absorb_shrink(model, lines.fields, 1, lines.width)
        if prepare_row(run, stored_row(&run.X, rows.start)):
            set_ease(&lines, model.clock.now.ridge)
        if linear and block_fits(run, rows.start, stop):
            learn_blocks(run, &lines, &rows)
            if rows.start == stop or is_due(run, stored_row(&run.X, rows.start)):
                continue
        learn_singly(run, &lines, &rows, linear)
    close_lines(&lines, model)
