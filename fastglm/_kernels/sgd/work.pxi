# The default rule's working memory, and how a row is split between the head and the tail.
#
# Needs glm/losses, matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/stage, sgd/state, sgd/tail,
# simd/vectors.

cdef enum:
    BLOCK_ROWS = 4   # whose overlaps fit in registers
    SHORT_HEAD = 64  # columns, up to which adding up each output's lanes costs more than its products


cdef struct Work:
    Entries entries
    double* raw            # a row's values in the head's order; zeros between rows
    double* rows           # those of a block less the centres, `width` apart
    double* nonzeros       # their counts, until they are tallied
    double* last_rows      # the block before, whose steps the weights have yet to take
    double* pushes         # those steps. These three have a number for each output, for rows `room` apart
    double* products       # with the last iterate
    double* served         # with the mean, and later the predictors of the model
    double* turned         # a short head's weights and means, with the outputs of each column together
    double[16] overlaps    # of row r with row s <= r, at r (r + 1) / 2 + s; padded
    Py_ssize_t width, room
    Py_ssize_t n_aligned
    bint tallies


cdef Scratch open_work(Work* work, const Pass* run, Py_ssize_t n_entries, Py_ssize_t n_rows):
    cdef const Model* model = &run.model
    cdef Py_ssize_t block = min(n_rows, BLOCK_ROWS) if model.n_outputs > 1 else 1
    cdef Py_ssize_t capacity = padded(n_entries) + 2 * LANES
    work.width, work.room = model.capacity + LANES, padded(model.n_outputs)
    cdef Py_ssize_t slab = block * work.width, room = BLOCK_ROWS * work.room
    cdef Py_ssize_t turned = 2 * SHORT_HEAD * work.room if block > 1 else 0
    cdef Py_ssize_t listed = ENTRY_LINES * capacity
    cdef Scratch memory = Scratch(2 * work.width + 2 * slab + 3 * room + turned + listed)
    work.raw, work.nonzeros, work.rows = memory.data, memory.data + work.width, memory.data + 2 * work.width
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


cdef inline Py_ssize_t count_entries(const Pass* run, const Work* work, Py_ssize_t i) noexcept nogil:
    cdef Span span = stored_span(&run.X, i)
    return run.X.n_dense - work.n_aligned + span.stop - span.start


cdef inline bint has_room(const Pass* run, const Work* work, Py_ssize_t i, int n_rows) noexcept nogil:
    """Whether the entries of row i can be listed, and the head could admit those of `n_rows` like it."""
    cdef const Model* model = &run.model
    cdef Py_ssize_t count = count_entries(run, work, i)
    if count + 2 * LANES > work.entries.capacity:
        return False
    count = min(head_size(model) + n_rows * count, model.n_columns)
    return count <= model.capacity or not admits(model.counters)


cdef inline void place_value(
    Pass* run, const Model* model, Py_ssize_t j, double value, double* raw
) noexcept nogil:
    """Put the value of column j in its place in the head, which admits it if need be."""
    if not is_in_head(record_of(model, j)):
        if value == 0:
            return
        admit(&run.model, j)
    raw[place_in_head(record_of(model, j))] += value


cdef inline void copy_aligned(const Work* work, Strip dense) noexcept nogil:
    if dense.narrow:
        copy_padded(work.raw, <const float*>dense.data, work.n_aligned)
    else:
        copy_padded(work.raw, <const double*>dense.data, work.n_aligned)


cdef inline Strip place_row(Pass* run, Work* work, Py_ssize_t i) noexcept nogil:
    """`split_row`, where the head admits every column."""
    cdef Model model = run.model
    cdef Storage X = run.X
    cdef Strip dense = dense_row(run, i)
    cdef Span span = stored_span(&X, i)
    cdef double* raw = work.raw
    cdef Py_ssize_t k
    copy_aligned(work, dense)
    for k in range(work.n_aligned, X.n_dense):
        place_value(run, &model, k, number_at(&dense, k), raw)
    for k in range(span.start, span.stop):
        place_value(run, &model, X.n_dense + index_at(&X.indices, k), value_at(&X, k), raw)
    clear_entries(&work.entries)
    return Strip(<const char*>raw, 8, False)


cdef inline Strip split_row(
    Pass* run, const Storage* X, Work* work, Strip dense, Span span, Upcoming* later,
    bint tallies, bint single,
) noexcept nogil:
    """Weigh a row's entries in the tail. Return its values in the head, in place or in `work.raw`."""
    cdef Py_ssize_t size = 2 if single else run.model.column_stride
    cdef bint is_in_place = head_size(&run.model) == work.n_aligned
    if not is_in_place:
        copy_aligned(work, dense)
    list_entries(&run.model, X, &work.entries, span, dense, work.n_aligned, work.raw, size)
    weigh_tail(&run.model, &work.entries, work.raw, later, tallies, single)
    return dense if is_in_place else Strip(<const char*>work.raw, 8, False)


cdef inline bint has_tail(const Pass* run, const Work* work) noexcept nogil:
    return run.model.counters.is_wide and work.n_aligned < run.model.n_columns


cdef inline bint has_l1(const Model* model) noexcept nogil:
    return model.counters.threshold or model.rule.l1


cdef inline void centre_head(const Model* model, Strip values, double* out) noexcept nogil:
    if values.narrow:
        centre_row(out, <const float*>values.data, line(model, CENTRE), head_size(model))
    else:
        centre_row(out, <const double*>values.data, line(model, CENTRE), head_size(model))


cdef inline void clear_line(double* numbers, Py_ssize_t size) noexcept nogil:
    cdef vec zero = in_register(splat(0))  # else the loop would become a call
    cdef Py_ssize_t h = 0
    while h < size:
        store(numbers + h, zero)
        h += LANES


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
