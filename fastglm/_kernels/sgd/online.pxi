# The entry points of stochastic gradient descent.
#
# Needs glm/predictions, matrix/storage, simd/vectors.

from cpython.buffer cimport PyBUF_RECORDS_RO
from libc.stdlib cimport malloc

from numpy import empty

include "sgd/shuffle.pxi"
include "sgd/losses.pxi"
include "sgd/state.pxi"
include "sgd/steps.pxi"
include "sgd/centres.pxi"
include "sgd/sparse.pxi"
include "sgd/stage.pxi"
include "sgd/lines.pxi"
include "sgd/dense.pxi"

cdef enum:
    FEW_ROWS = 4        # fewer dense rows do not repay turning the records on their side
    FEW_COLUMNS = 1024  # the lines of so few stay in the cache


cdef inline Py_ssize_t stored_values(const Storage* X) noexcept nogil:
    return index_at(&X.starts, X.n_rows) if X.n_sparse else 0


cdef Py_ssize_t count_touched(const Run* run) noexcept nogil:
    """How many records to save before a run over all of X. All of them, if that is as quick."""
    cdef const Model* model = &run.model
    cdef Py_ssize_t count = run.X.n_dense + stored_values(&run.X) + <Py_ssize_t>model.clock.n_centred
    if suits_lines(run, run.X.n_rows):
        return 0
    if not model.rule.adaptive:  # absorbing the shrinkage changes every record
        if model.clock.now.shrink * pow(1 - model.rule.eta0 * model.rule.l2, run.X.n_rows) < 2 * LEAST_SHRINK:
            return model.n_columns
    return count if 2 * count < model.n_columns else model.n_columns


cdef void copy_touched(const Run* run, double* saved, Py_ssize_t count, bint restore) noexcept nogil:
    """Save or restore that many records. The list of centred columns must be the old one."""
    cdef const Model* model = &run.model
    cdef Py_ssize_t k, j, n_dense = run.X.n_dense, n_values = stored_values(&run.X), size = model.record_size
    if count == model.n_columns:
        copy_numbers(saved, model.records, count * size, restore)
        return
    for k in range(count):
        if k < n_dense:
            j = k
        elif k < n_dense + n_values:
            j = n_dense + index_at(&run.X.indices, min(k - n_dense + 48, n_values - 1))
            prefetch(model.records + j * size)
            j = n_dense + index_at(&run.X.indices, k - n_dense)
        else:
            j = model.centred[k - n_dense - n_values]
        copy_numbers(saved + k * size, model.records + j * size, size, restore)


cdef inline void copy_numbers(double* to, double* source, Py_ssize_t count, bint back) noexcept nogil:
    if back:
        to, source = source, to
    if count == 8:  # the usual record, with no call
        memcpy(to, source, 8 * sizeof(double))
    else:
        memcpy(to, source, count * sizeof(double))


cdef inline bint suits_lines(const Run* run, Py_ssize_t n_rows) noexcept nogil:
    """Whether rows are learned faster with their zeros filled in."""
    cdef Py_ssize_t n_columns = run.model.n_columns, entry_cost = 8 if run.model.tallies else 3  # in columns
    if run.X.n_sparse == 0:
        return n_rows >= FEW_ROWS
    if n_rows < 16 * FEW_ROWS or n_columns > FEW_COLUMNS or run.model.n_outputs > 1 or run.model.rule.l1 > 0:
        return False
    return n_columns <= entry_cost * (run.X.n_dense + run.X.n_indices // run.n_stored + LANES)


cdef int run_rows(Run* run, Py_ssize_t start, Py_ssize_t stop, bint alone) except -1:
    """Learn from some rows. Keep the GIL unless the state is ours `alone`."""
    cdef Py_ssize_t n_outputs = padded(run.model.n_outputs)
    cdef bint dense = suits_lines(run, stop - start), lasted = True
    cdef Scratch scratch = Scratch(lines_size(&run.model) + stage_size(&run.X) if dense else n_outputs)
    cdef PyThreadState* thread = PyEval_SaveThread() if alone else NULL
    run.z = scratch.data
    if dense:
        learn_dense(run, start, stop, scratch.data)
    else:
        lasted = learn_sparse(run, Span(start, stop))
    if alone:
        PyEval_RestoreThread(thread)
    if not lasted:
        raise MemoryError("no memory to list a row's entries")
    return 0


cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)


cdef int open_run(Run* run, state, const Storage* X) except -1:
    run.weights = run.offsets = NULL
    run.loss = run.ledger.count = 0
    run.model, run.X = open_model(state, PyBUF_WRITABLE), X[0]
    run.n_stored = X.n_rows
    run.model.rule = rule_from(state.rule)
    run.model.tallies = run.model.rule.adaptive
    if X.n_dense + X.n_sparse != run.model.n_columns:
        raise ValueError(f"X must have {run.model.n_columns} columns.")
    return 0


cdef int open_rows(Run* run, state, rows) except -1:
    open_run(run, state, &(<Matrix?>rows.design.matrix).storage)
    run.y, run.weights = numbers_of(rows.y, run.X.n_rows), numbers_of(rows.weights, run.X.n_rows)
    run.offsets = numbers_of(rows.offsets, run.X.n_rows * run.model.n_outputs)
    return 0


def learn_rows(state, rows, order, Py_ssize_t start, Py_ssize_t stop, bint seen_before):
    """Learn from the rows `order[start:stop]`, which store no entry twice, and return their summed loss.

    If that is not finite, the state is lost.
    """
    cdef Run run
    open_rows(&run, state, rows)
    run.model.tallies &= not seen_before
    cdef Layout picks
    if order is not None:
        picks = layout_of(order)
        run.X.picks, run.X.n_rows = <const int64_t*>picks.strip.data, picks.length
    run_rows(&run, start, stop, True)
    return run.loss


def learn_chunk(state, rows):
    """learn_rows for all the rows in their order, except that a failure leaves the state as it was."""
    cdef Run run
    open_rows(&run, state, rows)
    return learn_or_undo(&run)


cdef bint view_event(X, Py_ssize_t n_columns, Storage* row) except -1:
    """Whether the array X is one contiguous, aligned row of `n_columns` floats. If so, set `row` to it."""
    cdef Py_buffer view
    if X.dtype.kind != "f":
        return False
    PyObject_GetBuffer(X, &view, PyBUF_RECORDS_RO)
    cdef bint plain = (
        view.ndim == 2 and view.shape[0] == 1 and view.shape[1] == n_columns
        and view.format[0] in b"fd" and view.strides[1] == view.itemsize
    )
    memset(row, 0, sizeof(Storage))
    row.n_rows, row.n_dense, row.rows = 1, n_columns, Strip(<const char*>view.buf, 0, view.itemsize == 4)
    PyBuffer_Release(&view)
    return plain


def learn_event(state, X, double y):
    """learn_chunk for an array of one row. None if it failed; the long way can tell why."""
    cdef Storage row
    if not (view_event(X, len(state.centred), &row) and isfinite(y) and state.records.flags.writeable):
        return None
    cdef Run run
    open_run(&run, state, &row)
    run.y = &y
    return run.loss if isfinite(learn_or_undo(&run)) else None


cdef double learn_or_undo(Run* run) except? -1:
    cdef Model* model = &run.model
    cdef Py_ssize_t n_centred = <Py_ssize_t>model.clock.n_centred, n_touched = count_touched(run)
    cdef Py_ssize_t n_totals = sizeof(Clock) // 8 + 2 * model.n_outputs
    cdef Py_ssize_t size = n_totals + n_centred + n_touched * model.record_size
    backup = Scratch(size) if size < FIRST_CACHE else empty(size)  # uncleared, and on large pages
    cdef double* saved = (<Scratch>backup).data if size < FIRST_CACHE else vector_of(backup).data
    cdef bint learned = False
    memcpy(saved, model.clock, 8 * n_totals)
    memcpy(saved + n_totals, model.centred, 4 * n_centred)
    copy_touched(run, saved + n_totals + n_centred, n_touched, False)
    try:
        run_rows(run, 0, run.X.n_rows, False)
        learned = isfinite(run.loss)
    finally:
        if not learned:
            memcpy(model.clock, saved, 8 * n_totals)
            memcpy(model.centred, saved + n_totals, 4 * n_centred)
            copy_touched(run, saved + n_totals + n_centred, n_touched, True)
    return run.loss


def predict_few(state, Matrix X, offsets, int response):
    """`predict`, at the cost of the rows' non-zeros however many columns there are. None if it fails."""
    cdef Model model = open_model(state, 0)
    return respond(&model, &X.storage, numbers_of(offsets, X.storage.n_rows * model.n_outputs), response)


def predict_event(state, X, int response):
    """predict_few for an array of one row. None for any other array."""
    cdef Model model = open_model(state, 0)
    cdef Storage row
    return respond(&model, &row, NULL, response) if view_event(X, model.n_columns, &row) else None


cdef object respond(const Model* model, const Storage* rows, const double* offset, int response):
    cdef Average average = average_of(model.clock)
    cdef Py_ssize_t i, j, k, n_outputs = model.n_outputs, size = model.record_size
    cdef Py_ssize_t n_responses = response_width(response, n_outputs)
    out = empty((rows.n_rows, n_responses))
    cdef double* responses = <double*>numbers_of(out, rows.n_rows * n_responses)
    cdef Scratch scratch = Scratch(2 * padded(n_outputs))
    cdef double* z = scratch.data
    cdef double* intercepts = z + padded(n_outputs)
    cdef const double* record
    cdef double product
    cdef Span span
    if rows.n_dense + rows.n_sparse != model.n_columns or (response == TWO_CLASSES and n_outputs > 1):
        return None
    show_intercepts(model, &average, intercepts)
    for i in range(rows.n_rows):
        span = stored_span(rows, i)
        for k in range(n_outputs):
            product = offset[i * n_outputs + k] if offset else 0
            for j in range(rows.n_dense):
                product += shown_weight(model, &average, model.records + j * size, k) * dense_at(rows, i, j)
            for j in range(span.start, span.stop):
                record = model.records + (rows.n_dense + index_at(&rows.indices, j)) * size
                product += shown_weight(model, &average, record, k) * value_at(rows, j)
            z[k] = product + intercepts[k]
            if not isfinite(z[k]):
                return None
        write_row(response, z, n_outputs, responses + i * n_responses)
    return out


def summed_loss(rule, const double[::1] y, const double[:, ::1] z, const double[::1] weights):
    """The weighted loss of rows whose linear predictors are z."""
    cdef Rule own = rule_from(rule)
    cdef Py_ssize_t i, n_outputs = z.shape[1]
    cdef Scratch slopes = Scratch(padded(n_outputs))
    cdef double loss = 0
    cdef Reply reply
    for i in range(y.shape[0]):
        if n_outputs == 1:
            reply = reply_to(&own.loss, splat(target_of(&own, y[i])), splat(z[i, 0]))
        else:
            memcpy(slopes.data, &z[i, 0], n_outputs * sizeof(double))
            reply = reply_to_classes(&own, slopes.data, n_outputs, y[i])
        loss += first_lane(reply.loss) * (1 if weights is None else weights[i])
    return loss


def longest_row(Matrix X, const double[::1] weights):
    """The largest weighted sum of a row's squares, with 1 for the intercept."""
    cdef const Storage* rows = &X.storage
    cdef Py_ssize_t i, j
    cdef double length, longest = 0
    cdef Span span
    for i in range(rows.n_rows):
        length, span = 1, stored_span(rows, i)
        for j in range(rows.n_dense):
            length += dense_at(rows, i, j) ** 2
        for j in range(span.start, span.stop):
            length += value_at(rows, j) ** 2
        if not isfinite(length):
            return length
        longest = max(longest, length * (1 if weights is None else weights[i]))
    return longest
