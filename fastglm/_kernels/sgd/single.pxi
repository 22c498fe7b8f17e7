# The default rule for a single output, with one sweep over the head for each row.
#
# A processor can keep few operations waiting. So the loop over rows does only what the next row needs, and
# the losses and curvatures follow in vectors. With neither L1 nor a tail, the loop also `lags`: a row's slope
# is worked out in the middle of the next row's sweep. That sweep lacks the row's step, and the overlap of the
# two rows makes up for it exactly.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/stage, sgd/state, sgd/tail, sgd/work,
# simd/vectors.

cdef enum:  # the sums of a sweep: the row, with a one for the intercept, times
    LAST     # the last iterate
    SERVED   # the mean, or under L1 the model
    OVERLAP  # the row before, over the scales. A loop that does not lag keeps the tail's LENGTH here
    LENGTH   # itself, over the scales
    N_SUMS

cdef enum:
    LINE = 8  # doubles in a cache line
    LONGEST_LAGGED = 512  # columns. A longer sweep gains little by lagging, and needs its room in the cache


cdef struct RowBatch:  # the rows that count, among some. Their y and weights are in `run.losses`
    Py_ssize_t[LOSS_BATCH] rows
    double[LOSS_BATCH] offsets, z, slopes, curvatures
    double[LOSS_BATCH] mixing  # the share of z in the model's predictor
    double[N_SUMS * LOSS_BATCH + LANES] sums


cdef struct Pending:  # a step that the head has yet to take
    vec push        # for each unit of the direction, in every lane
    double* scaled  # the direction: a centred row over (scale + ridge)


cdef struct Sweep:
    Model model           # a copy, which no store can change
    Strip values          # the row's, in the head
    Py_ssize_t size       # their count
    Py_ssize_t ahead      # the bytes from them to those of a later row, to ask for
    Pending older, newer  # the sweep takes the first; there is a second if it lags
    bint lags, has_l1
    double mixing, threshold
    vec[N_SUMS] sums
    vec excess  # positive in some lane if the row has outliers


cdef inline void sweep_vector(Sweep* sweep, Py_ssize_t h, vec x, bint tallies) noexcept nogil:
    """Take the older step, multiply by the row, and put its direction in that step's place."""
    cdef const Model* model = &sweep.model
    cdef vec rate = load(line(model, RATE) + h), mean = load(line(model, WEIGHTS + 1) + h)
    cdef vec last = load(line(model, WEIGHTS) + h) + load(sweep.older.scaled + h) * sweep.older.push
    cdef vec nonzeros = count_nonzero(splat(0), x)
    x -= load(line(model, CENTRE) + h)
    store(line(model, WEIGHTS) + h, last)
    store(sweep.older.scaled + h, x * rate)
    if sweep.lags:
        sweep.sums[<int>OVERLAP] += x * load(sweep.newer.scaled + h)
    elif sweep.has_l1:
        last = vec_soft(last, rate * sweep.threshold)
        mean = served_in_head(model, 0, h, sweep.mixing, sweep.threshold)
    sweep.sums[<int>LAST] += x * last
    sweep.sums[<int>SERVED] += x * mean
    sweep.sums[<int>LENGTH] += x * (x * rate)
    if tallies:
        sweep.excess = larger(sweep.excess, tally(model, h, &x, 1, nonzeros))


cdef inline void sweep_numbers(
    Sweep* sweep, const floating* x, Py_ssize_t h, Py_ssize_t stop, bint tallies
) noexcept nogil:
    cdef const floating* ahead = <const floating*>(<const char*>x + sweep.ahead)
    cdef int k
    while sweep.lags and h + LINE <= stop:
        prefetch(ahead + h)
        for k in range(LINE // LANES):
            sweep_vector(sweep, h + k * LANES, load(x + h + k * LANES), tallies)
        h += LINE
    while h < stop:
        prefetch(ahead + h)
        prefetch(<const char*>(ahead + h) + CACHE_LINE - 1)  # a load waits for the lanes that it skips too
        sweep_vector(sweep, h, load_first(x + h, min(stop - h, <Py_ssize_t>LANES)), tallies)
        h += LANES


cdef inline void sweep_part(Sweep* sweep, Py_ssize_t start, Py_ssize_t stop, bint tallies) noexcept nogil:
    """Each call here becomes a loop of its own, with no test in it."""
    if sweep.values.narrow and tallies:
        sweep_numbers(sweep, <const float*>sweep.values.data, start, stop, True)
    elif sweep.values.narrow:
        sweep_numbers(sweep, <const float*>sweep.values.data, start, stop, False)
    elif tallies:
        sweep_numbers(sweep, <const double*>sweep.values.data, start, stop, True)
    else:
        sweep_numbers(sweep, <const double*>sweep.values.data, start, stop, False)


cdef inline void start_sweep(Sweep* sweep, double offset) noexcept nogil:
    """With the intercept."""
    cdef const Model* model = &sweep.model
    cdef double rate = model.counters.intercept_rate
    model.intercepts[0] += first_lane(sweep.older.push) * rate
    cdef double served = served_intercept(model, 0) if sweep.has_l1 else model.intercepts[1]
    sweep.mixing, sweep.threshold, sweep.excess = model.counters.mixing, model.counters.threshold, splat(0)
    sweep.sums[<int>LAST] = splat(model.intercepts[0] + offset) * (1.0 / LANES)
    sweep.sums[<int>SERVED] = splat(served) * (1.0 / LANES)
    sweep.sums[<int>OVERLAP] = sweep.sums[<int>LENGTH] = splat(rate) * (1.0 / LANES)


cdef inline void take_step(const Model* model, Pending step) noexcept nogil:
    add_scaled(line(model, WEIGHTS), first_lane(step.push), step.scaled, padded(head_size(model)))
    model.intercepts[0] += first_lane(step.push) * model.counters.intercept_rate


cdef inline vec find_push(
    Pass* run, const Sweep* sweep, RowBatch* batch, Py_ssize_t r, vec z, bint recurs
) noexcept nogil:
    """The step of row r. `recurs` says that it has a tail, and will come again."""
    cdef const Loss* loss = &run.model.rule.loss
    cdef const double* sums = &batch.sums[N_SUMS * r]
    cdef double step = sweep.model.counters.step * run.losses.weight[r]
    cdef double lasting = step * sums[<int>OVERLAP] if recurs else 0
    cdef vec y = splat(run.losses.y[r]), usual = splat(sweep.model.intercepts[0] + batch.offsets[r])
    cdef LossTerms terms = step_terms(loss, y, z, usual)
    batch.z[r], batch.slopes[r] = first_lane(z), first_lane(terms.slope)
    batch.curvatures[r] = first_lane(terms.curvature)
    return followed_slope(loss, y, z, terms, step * sums[<int>LENGTH], lasting) * -step


cdef inline vec find_lagged_push(Pass* run, const Sweep* sweep, RowBatch* batch, Py_ssize_t r) noexcept nogil:
    cdef const double* sums = &batch.sums[N_SUMS * r]
    cdef vec z = sweep.older.push * sums[<int>OVERLAP] + sums[<int>LAST]
    return find_push(run, sweep, batch, r, z, False)


cdef inline void sweep_row(
    Pass* run, Sweep* sweep, RowBatch* batch, Py_ssize_t r, bint tallies
) noexcept nogil:
    """Tally row r and multiply it by the head, under the scales that it leads to."""
    cdef Py_ssize_t middle = sweep.size // (2 * LINE) * LINE if sweep.lags else 0
    cdef Counters* counters = sweep.model.counters
    start_sweep(sweep, batch.offsets[r])
    if tallies:
        counters.tallied += 1
    if sweep.lags:
        sweep_part(sweep, 0, middle, tallies)
        if r:
            sweep.newer.push = find_lagged_push(run, sweep, batch, r - 1)
    sweep_part(sweep, middle, sweep.size, tallies)
    if tallies and any_less(splat(0), sweep.excess):
        take_step(&run.model, sweep.newer)
        sweep.older.push = sweep.newer.push = splat(0)
        centre_head(&run.model, sweep.values, sweep.older.scaled)
        meet_outliers(&run.model, sweep.older.scaled)
        start_sweep(sweep, batch.offsets[r])
        sweep_part(sweep, 0, sweep.size, False)
    batch.mixing[r] = 0 if sweep.has_l1 else counters.mixing
    counters.mixing += counters.mixing_step


cdef inline Sweep open_sweep(const Pass* run, const Work* work, bint lags) noexcept nogil:
    cdef Sweep sweep
    sweep.model, sweep.values, sweep.size, sweep.ahead = run.model, run.X.rows, head_size(&run.model), 0
    sweep.older, sweep.newer = Pending(splat(0), work.rows), Pending(splat(0), work.last_rows)
    sweep.lags, sweep.has_l1 = lags, not lags and has_l1(&run.model)
    return sweep


cdef inline Py_ssize_t learn_in_head(Pass* run, Work* work, RowBatch* batch, bint lags) noexcept nogil:
    """Learn rows that have no tail, and return how many had room. `lags` is a constant."""
    cdef Storage X = run.X
    cdef bint is_split = work.n_aligned < run.model.n_columns, tallies = work.tallies
    cdef Py_ssize_t i, r = 0, count = run.losses.count, lead = run.lead * (X.n_dense <= LONG_ROW)
    cdef Sweep sweep = open_sweep(run, work, lags)
    while r < count and (not is_split or has_room(run, work, batch.rows[r], 1)):
        i = batch.rows[r]
        if is_split:
            sweep.values = place_row(run, work, i)
            sweep.size = head_size(&run.model)
        elif X.rows.data:
            sweep.values.data = X.rows.data + stored_row(&X, i) * X.rows.stride
            sweep.ahead = (stored_row(&X, min(i + lead, X.n_rows - 1)) - stored_row(&X, i)) * X.rows.stride
            sweep.ahead = sweep.ahead if lead else ALONG_ROW
            fetch_group(run, i)
        else:
            sweep.values = dense_row(run, i)
        sweep_row(run, &sweep, batch, r, tallies)
        write_totals(sweep.sums, N_SUMS, &batch.sums[N_SUMS * r])
        if is_split:
            fetch_ahead(run, i)
            clear_line(work.raw, sweep.size)
        if lags:
            sweep.older, sweep.newer = sweep.newer, Pending(splat(0), sweep.older.scaled)
        else:
            sweep.older.push = find_push(run, &sweep, batch, r, splat(total(sweep.sums[<int>LAST])), False)
            sweep.model.counters.threshold += sweep.model.counters.step * run.model.rule.l1
        r += 1
    take_step(&run.model, sweep.older)
    if lags and r:
        take_step(&run.model, Pending(find_lagged_push(run, &sweep, batch, r - 1), sweep.newer.scaled))
    return r


cdef inline Py_ssize_t learn_with_tail(Pass* run, Work* shared, RowBatch* batch, bint tallies) noexcept nogil:
    """`learn_in_head` for a wide table. `tallies` is a constant."""
    cdef Storage X = run.X
    cdef Work work = shared[0]
    cdef Sweep sweep = open_sweep(run, shared, False)
    cdef bint recurs = run.visit != ONLY_VISIT
    cdef Py_ssize_t i, r = 0, count = run.losses.count
    cdef Py_ssize_t longest = work.entries.capacity - 2 * LANES - (X.n_dense - work.n_aligned)
    cdef Strip dense = X.rows
    cdef Upcoming later
    cdef Span span
    cdef vec z
    while r < count:
        i = batch.rows[r]
        span = stored_span(&X, i)
        if span.stop - span.start > longest:
            break
        if X.n_dense:
            dense = dense_row(run, i)
        later = upcoming_records(run, i)
        sweep.values = split_row(run, &X, &work, dense, span, &later, tallies, True)
        sweep_row(run, &sweep, batch, r, tallies)
        z = splat(total(sweep.sums[<int>LAST] + work.entries.products))
        # Nothing from here to the push waits for z, so it takes no time.
        if tallies:
            grow_scales(sweep.model.counters, &work.entries)
        fetch_stages(run, i, later)
        if sweep.size > work.n_aligned:
            clear_line(work.raw, sweep.size)
        sweep.sums[<int>SERVED] += work.entries.products
        sweep.sums[<int>LENGTH] += work.entries.lengths
        sweep.sums[<int>OVERLAP] = work.entries.lengths
        write_totals(sweep.sums, N_SUMS, &batch.sums[N_SUMS * r])
        sweep.older.push = find_push(run, &sweep, batch, r, z, recurs)
        if tallies or sweep.model.rule.loss.family == BINOMIAL or first_lane(sweep.older.push):
            push_tail(&work.entries, sweep.older.push, sweep.threshold, tallies)
        sweep.model.counters.threshold += sweep.model.counters.step * sweep.model.rule.l1
        r += 1
    take_step(&run.model, sweep.older)
    shared.entries = work.entries
    return r


cdef own_void learn_wide(Pass* run, Work* work, RowBatch* batch, Py_ssize_t* count) noexcept nogil:
    if work.tallies:
        count[0] = learn_with_tail(run, work, batch, True)
    else:
        count[0] = learn_with_tail(run, work, batch, False)


cdef inline void open_batch(Pass* run, RowBatch* batch, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t i, row, count = 0
    cdef double others = target_of(&run.model.rule, 0)
    for i in range(start, stop):
        row = stored_row(&run.X, i)
        batch.rows[count], batch.offsets[count] = i, offset_at(run, row, 0)
        run.losses.y[count], run.losses.weight[count] = run.y[row], weight_at(run, row)
        count += weight_at(run, row) != 0
    for i in range(count if others else 0):
        run.losses.y[i] = target_of(&run.model.rule, run.losses.y[i])
    run.losses.count = count


cdef inline void close_batch(Pass* run, RowBatch* batch, Py_ssize_t count) noexcept nogil:
    """Count the rows that were learned, with their losses and their curvatures."""
    cdef Counters* counters = run.model.counters
    cdef LossBuffer* losses = &run.losses
    cdef bint is_geometric = is_robust(&run.model.rule.loss) and not run.model.rule.has_classes
    cdef double served
    cdef vec curvature, weight
    cdef Py_ssize_t r
    for r in range(count):
        served = batch.sums[N_SUMS * r + SERVED] + batch.offsets[r] + batch.sums[N_SUMS * r + LENGTH] * 0
        losses.z[r] = served + batch.mixing[r] * (batch.z[r] - served)
    r = -LANES
    while (r := r + LANES) < count:
        curvature = first_lanes(load(&batch.curvatures[r]), count - r)
        weight = first_lanes(load(&losses.weight[r]), count - r)
        if is_geometric:  # outliers hardly move that mean
            weight = first_lanes(count_nonzero(splat(0), load(&batch.slopes[r])), count - r)
            counters.curvature_sum += total(if_less(splat(0), weight, vec_log(curvature), weight))
            counters.curvature_count += total(weight)
        else:
            curvature *= weight
            note_curvatures(counters, curvature * curvature, min(count - r, <Py_ssize_t>LANES))
    counters.rows += count
    counters.weight += sum_of(losses.weight, count)
    losses.count = count
    add_losses(run)


cdef own_void learn_single(Pass* run, Work* work, Py_ssize_t* next_row, Py_ssize_t stop) noexcept nogil:
    """Learn rows up to `stop`, or to one that needs more room."""
    cdef Counters* counters = run.model.counters
    cdef Py_ssize_t count, end
    cdef RowBatch batch
    cdef bint is_alone
    while next_row[0] < stop:
        is_alone = counters.step == 0 or counters.rows == counters.probe
        end = min(stop, next_row[0] + (1 if is_alone else LOSS_BATCH))
        open_batch(run, &batch, next_row[0], end)
        if counters.step == 0 and run.losses.count:
            start_steps(run, stored_row(&run.X, next_row[0]))
        if has_tail(run, work) and not admits(counters):
            learn_wide(run, work, &batch, &count)
        elif has_l1(&run.model) or head_size(&run.model) > LONGEST_LAGGED:
            count = learn_in_head(run, work, &batch, False)
        else:
            count = learn_in_head(run, work, &batch, True)
        if count < run.losses.count:
            end = stop = batch.rows[count]
        next_row[0] = end
        close_batch(run, &batch, count)
