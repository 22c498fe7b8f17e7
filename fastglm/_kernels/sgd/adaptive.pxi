# The default rule's loop over rows.
#
# Needs glm/losses, matrix/storage, sgd/blocks, sgd/head, sgd/losses, sgd/rows, sgd/state, sgd/tail,
# simd/vectors.

cdef enum:
    FIRST_ROWS = 256  # are tallied even if they have been seen before

cdef double MOST_GAIN = 2.0**200
LARGEST_GAIN = MOST_GAIN


cdef own_void split_row(Pass* run, Work* work, Py_ssize_t i, double* out) noexcept nogil:
    """Write the values of row i in the head, less their centres, and weigh its entries in the tail."""
    cdef Model* model = &run.model
    cdef Entries* entries = &work.entries
    cdef Strip dense = dense_row(run, i)
    cdef double* raw = work.raw
    cdef Py_ssize_t e
    list_entries(run, entries, &dense, work.n_aligned, stored_span(&run.X, i))
    for e in range(padded(work.n_aligned) // LANES):
        store(raw + e * LANES, load_numbers(dense.data, dense.narrow, e * LANES, work.n_aligned - e * LANES))
    if admits(model.counters):
        for e in range(entries.count):
            if entries.values[e] != 0:
                if not record_at(model, entries, e)[0] < 0:
                    admit(model, run.X.n_dense + entries.indices[e])
                raw[place_in_head(record_at(model, entries, e))] = entries.values[e]
        entries.count = entries.product = entries.length = 0
    else:
        if model.n_outputs > 1:
            weigh_tail(model, entries, work.tallies, False)
        elif work.tallies:
            weigh_tail(model, entries, True, True)
        else:
            weigh_tail(model, entries, False, True)
        pick_head(model, entries, raw)
    cdef const double* centres = line(model, CENTRE)
    for e in range(padded(head_size(model)) // LANES):
        store(out + e * LANES, load(raw + e * LANES) - load(centres + e * LANES))
        store(raw + e * LANES, splat(0))


cdef inline void read_row(Pass* run, Work* work, Py_ssize_t i, double* out) noexcept nogil:
    if work.n_aligned < run.model.n_columns:
        split_row(run, work, i, out)
        return
    cdef Strip dense = dense_row(run, i)
    work.entries.count = work.entries.product = work.entries.length = 0
    if dense.narrow:
        centre_row(out, <const float*>dense.data, line(&run.model, CENTRE), work.n_aligned)
    else:
        centre_row(out, <const double*>dense.data, line(&run.model, CENTRE), work.n_aligned)


cdef own_void meet_outliers(Model* model, Work* work) noexcept nogil:
    """Revise the columns in which a single row shows that the scale is wrong, or not known yet."""
    cdef Py_ssize_t h
    catch_up(model, work, 1)
    fold_into_mean(model)
    for h in range(head_size(model)):
        if fabs(work.rows[h]) > line(model, LIMIT)[h] and accepts_outlier(model, h, work.rows[h]):
            work.rows[h] -= revise(model, h, True)


cdef inline void note_curvature(Counters* counters, double square, double weight) noexcept nogil:
    """One far row cannot take over the recent curvatures."""
    cdef double most = 4 * counters.curvature_sum + counters.curvature * counters.curvature
    counters.curvature_sum += min(square * weight * weight, most)
    counters.curvature_count += 1


cdef inline vec learn_single(Pass* run, Work* work, Py_ssize_t row, int r, vec z, bint alone) noexcept nogil:
    """Learn row r of a block, for one output. Return its step for each unit of x / (scale + ridge).

    What the next row waits for stays in every lane of a vector, to save converting it back and forth.
    """
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef double weight = weight_at(run, row), step = counters.step * weight, offset = offset_at(run, row, 0)
    cdef double rest = offset + work.entries.product if alone else offset, served = work.served[r * LANES]
    cdef double tail_reach = step * work.entries.length if alone else 0
    cdef double reach = step * work.overlaps[r * (r + 3) // 2] + tail_reach
    cdef vec y = splat(target_of(&model.rule, run.y[row]))
    if not (alone and counters.threshold):
        served += counters.mixing * (first_lane(z) - served)
    if alone or run.offsets:
        z += rest
    cdef LossTerms terms = step_terms(&model.rule.loss, y, z, splat(model.intercepts[0] + offset))
    if alone and not work.tallies and tail_reach:  # on a revisit, the slope half-way is unbiased
        terms.slope *= terms.room / (terms.room + 1e-300 + magnitude(terms.slope) * (tail_reach / 2))
    cdef vec push = held_slope(&terms, reach) * -step
    work.pushes[r * LANES] = first_lane(push)
    model.intercepts[0] += first_lane(push) * counters.intercept_rate
    if model.rule.has_classes or not is_robust(&model.rule.loss):
        note_curvature(counters, first_lane(terms.curvature) * first_lane(terms.curvature), weight)
    elif first_lane(terms.slope):  # a geometric mean, which outliers hardly move
        counters.curvature_sum += log(first_lane(terms.curvature))
        counters.curvature_count += 1
    note_loss(run, served + rest + reach * 0, first_lane(y), weight)
    return push


cdef own_void learn_classes(Pass* run, Work* work, Py_ssize_t row, int r) noexcept nogil:
    """`learn_single` for several outputs."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef const double* overlaps = work.overlaps + r * (r + 1) // 2
    cdef double* pushes = work.pushes + r * work.room
    cdef double* served = work.served + r * work.room
    cdef double weight = weight_at(run, row), step = counters.step * weight, y = run.y[row]
    cdef double reach = step * (overlaps[r] + work.entries.length)
    cdef double mixing = 0 if counters.threshold else counters.mixing
    cdef Py_ssize_t s, k = 0, n_classes = model.n_outputs
    cdef vec z, rest
    while k < n_classes:
        z, rest = load(work.products + r * work.room + k), tail_products(model, &work.entries, k)
        for s in range(r):
            z += load(work.pushes + s * work.room + k) * overlaps[s]
        if run.offsets:
            rest += load_first(run.offsets + row * n_classes + k, min(n_classes - k, <Py_ssize_t>LANES))
        store(served + k, load(served + k) + (z - load(served + k)) * mixing + rest)
        store(pushes + k, z + rest)
        k += LANES
    note_curvature(counters, class_slopes(&model.rule.loss, pushes, n_classes, y, reach, -step), weight)
    run.loss += weight * class_loss(&model.rule.loss, served, n_classes, y) + reach * 0
    add_scaled(model.intercepts, counters.intercept_rate, pushes, n_classes)


cdef inline void learn_row(Pass* run, Work* work, Py_ssize_t i, int r, vec* steps, bint alone) noexcept nogil:
    """Learn row i, which is row r of its block. A single output's `steps` stay in registers."""
    cdef Counters* counters = run.model.counters
    cdef Py_ssize_t s, row = stored_row(&run.X, i)
    cdef vec z = splat(work.products[r * LANES])
    if run.model.n_outputs == 1:
        for s in range(r):
            z += steps[s] * work.overlaps[r * (r + 1) // 2 + s]
        steps[r] = learn_single(run, work, row, r, z, alone)
    else:
        learn_classes(run, work, row, r)
    counters.rows += 1
    counters.weight += weight_at(run, row)
    counters.mixing += counters.mixing_step
    fetch_ahead(run, i)  # while the slope is worked out


cdef inline bint has_room(const Pass* run, const Work* work, Py_ssize_t i, int n_rows) noexcept nogil:
    """Whether the entries of row i can be listed, and the head could admit those of `n_rows` like it."""
    cdef const Model* model = &run.model
    cdef Py_ssize_t count = count_entries(run, work, i)
    if count + 2 * LANES > work.entries.capacity:
        return False
    count = min(head_size(model) + n_rows * count, model.n_columns)
    return count <= model.capacity or not admits(model.counters)


cdef inline Py_ssize_t count_entries(const Pass* run, const Work* work, Py_ssize_t i) noexcept nogil:
    cdef Span span = stored_span(&run.X, i)
    return run.X.n_dense - work.n_aligned + span.stop - span.start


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
    cdef vec[BLOCK_ROWS] pushes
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
        learn_and_read(run, work, i, 0, pushes, fits)
        learn_and_read(run, work, i, 1, pushes, fits)
        learn_and_read(run, work, i, 2, pushes, fits)
        learn_and_read(run, work, i, 3, pushes, fits)
        i += BLOCK_ROWS
    if turns:
        turn_head(model, work, True)
    catch_up(model, work, BLOCK_ROWS)
    next_row[0] = i


cdef inline void learn_and_read(
    Pass* run, Work* work, Py_ssize_t i, int r, vec* pushes, bint reads
) noexcept nogil:
    learn_row(run, work, i + r, r, pushes, False)
    if reads:
        read_row(run, work, i + BLOCK_ROWS + r, work.rows + r * work.width)


cdef own_void learn_alone(Pass* run, Work* work, Py_ssize_t i) noexcept nogil:
    cdef Model* model = &run.model
    cdef vec push
    if model.counters.step == 0:
        start_steps(run, stored_row(&run.X, i))
    read_row(run, work, i, work.rows)
    if work.tallies:
        tally_rows(model, work, 1)
        if has_outliers(model, work, 1):
            meet_outliers(model, work)
    find_overlaps(model, work, 1)
    sweep(model, work, 1)
    if model.counters.threshold:
        threshold_products(model, work)
    work.rows, work.last_rows = work.last_rows, work.rows
    learn_row(run, work, i, 0, &push, True)
    if model.n_outputs > 1:
        push_tail_classes(model, &work.entries, work.pushes)
    elif work.tallies or work.pushes[0]:
        push_tail(&work.entries, work.pushes[0], work.tallies)
    model.counters.threshold += model.counters.step * model.rule.l1


cdef apart_void start_steps(Pass* run, Py_ssize_t row) noexcept nogil:
    """Take the units of the step from the first usable row, and start the intercept at its target."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef double level = run.y[row], weight = weight_at(run, row), curvature = weight
    if model.rule.loss.link == LOG:  # zeros do not tell the units of y
        curvature *= pow(level, 2 - model.rule.loss.shape) if level > 0 else 0
        level = log((level if level > 0 else 1) / (counters.rows + 1))
    if model.rule.has_intercept and not model.rule.has_classes and not counters.has_level:
        model.intercepts[0] = model.intercepts[1] = level - offset_at(run, row, 0)
    if curvature:
        counters.has_level = counters.curvature_count = 1
        counters.curvature_sum = curvature * curvature
        if is_robust(&model.rule.loss) and not model.rule.has_classes:
            counters.curvature_sum, counters.curvature_count = 0, 1e-9
        set_step(model, weight)


cdef Py_ssize_t learn_adaptively(Pass* run, Work* work, Py_ssize_t i) noexcept nogil:
    """Learn from row i on. Return the next, at the end or if it needs more room or smaller numbers."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef Py_ssize_t stop
    cdef bint may_block
    while i < run.stop and counters.gain <= MOST_GAIN and isfinite(run.loss):
        work.tallies = not run.seen_before or counters.rows < FIRST_ROWS or model.rule.half_life < INFINITY
        stop = min(run.stop, i + <Py_ssize_t>max(1.0, min(counters.next_tick - counters.rows, LONGEST_TICK)))
        may_block = counters.step and not (counters.threshold or model.rule.l1)
        may_block &= not counters.is_wide or work.n_aligned == model.n_columns
        if may_block and block_fits(run, work, i, stop):
            learn_blocks(run, work, &i, stop)
        while i < stop and has_room(run, work, i, 1):
            if weight_at(run, stored_row(&run.X, i)) != 0:
                learn_alone(run, work, i)
            i += 1
            if may_block and block_fits(run, work, i, stop):
                stop = i
        catch_up(model, work, 1)
        if i < stop:
            break
        if counters.rows and counters.rows >= counters.next_tick:
            if not tick(model, work.tallies):
                run.loss = NAN
            if counters.rows == counters.last_revision:
                work.n_aligned = count_aligned(model, run.X.n_dense)
    return i
