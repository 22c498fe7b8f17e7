# The entry points of stochastic gradient descent.

from cpython.buffer cimport PyBUF_RECORDS_RO
from libc.stdlib cimport malloc

from numpy import empty

include "online_shuffle.pxi"
include "online_losses.pxi"
include "online_state.pxi"
include "online_steps.pxi"
include "online_sparse.pxi"
include "online_stage.pxi"
include "online_lines.pxi"
include "online_dense.pxi"

cdef enum:
    FEW_ROWS = 4        # fewer dense rows do not repay turning the records on their side
    FEW_COLUMNS = 1024  # the lines of so few stay in the cache


cdef inline Py_ssize_t stored_values(const Storage* X) noexcept nogil:
    return index_at(&X.starts, X.n_rows) if X.n_sparse else 0


cdef void copy_touched(const Run* run, double* saved, bint restore) noexcept nogil:
    """Save or restore the records that a run over all of X can change. The centred list is the old one."""
    cdef const Model* model = &run.model
    cdef Py_ssize_t k, j, n_dense = run.X.n_dense, n_values = stored_values(&run.X), size = model.record_size
    for k in range(n_dense + n_values + <Py_ssize_t>model.clock.n_centred):
        if k < n_dense:
            j = k
        elif k < n_dense + n_values:
            j = n_dense + index_at(&run.X.indices, k - n_dense)
        else:
            j = model.centred[k - n_dense - n_values]
        if restore:
            memcpy(model.records + j * size, saved + k * size, size * sizeof(double))
        else:
            memcpy(saved + k * size, model.records + j * size, size * sizeof(double))


cdef inline bint suits_lines(const Run* run, Py_ssize_t n_rows) noexcept nogil:
    """Whether rows are learned faster with their zeros filled in. An entry costs as much as 8 columns."""
    cdef Py_ssize_t n_columns = run.model.n_columns
    if run.X.n_sparse == 0:
        return n_rows >= FEW_ROWS
    if n_rows < 16 * FEW_ROWS or n_columns > FEW_COLUMNS or run.model.n_outputs > 1 or run.model.rule.l1 > 0:
        return False
    return n_columns <= 8 * (run.X.n_dense + run.X.n_indices // run.n_stored + LANES)


cdef bint run_rows(Run* run, Py_ssize_t start, Py_ssize_t stop, bint alone) except -1:
    """Learn from some rows, and say whether memory lasted. Keep the GIL unless the state is ours `alone`."""
    cdef Py_ssize_t n_outputs = padded(run.model.n_outputs)
    cdef bint dense = suits_lines(run, stop - start), lasted = True
    cdef Scratch scratch = Scratch(lines_size(&run.model) + stage_size(&run.X) if dense else n_outputs)
    cdef PyThreadState* thread = PyEval_SaveThread() if alone else NULL
    run.z = scratch.data
    if dense:
        learn_dense(run, start, stop, scratch.data)
    else:
        lasted = learn_sparse(run, Span(start, stop))
    settle(run)
    if alone:
        PyEval_RestoreThread(thread)
    return lasted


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
    if not run_rows(&run, start, stop, True):
        raise MemoryError("no memory to list a row's entries")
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
    cdef Py_ssize_t n_centred = <Py_ssize_t>model.clock.n_centred
    cdef Py_ssize_t reach = run.X.n_dense + stored_values(&run.X) + n_centred
    cdef bint whole = reach >= model.n_columns or suits_lines(run, run.X.n_rows)
    if not model.rule.adaptive:  # absorbing the shrinkage changes every record
        most_shrinkage = pow(1 - model.rule.eta0 * model.rule.l2, run.X.n_rows)
        whole |= model.clock.now.shrink * most_shrinkage < 2 * LEAST_SHRINK
    reach = model.n_columns if whole else reach
    cdef Py_ssize_t n_totals = sizeof(Clock) // 8 + 2 * model.n_outputs, n_records = reach * model.record_size
    cdef Scratch scratch = Scratch(n_totals + n_records + n_centred)
    cdef double* saved = scratch.data + n_totals
    memcpy(scratch.data, model.clock, 8 * n_totals)
    memcpy(saved + n_records, model.centred, 4 * n_centred)
    if whole:
        memcpy(saved, model.records, 8 * n_records)
    else:
        copy_touched(run, saved, False)
    cdef bint lasted = run_rows(run, 0, run.X.n_rows, False)
    if not (lasted and isfinite(run.loss)):
        memcpy(model.clock, scratch.data, 8 * n_totals)
        memcpy(model.centred, saved + n_records, 4 * n_centred)
        if whole:
            memcpy(model.records, saved, 8 * n_records)
        else:
            copy_touched(run, saved, True)
    if not lasted:
        raise MemoryError("no memory to list a row's entries")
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
    cdef Py_ssize_t n_responses = 2 if response == TWO_CLASSES else n_outputs
    out = empty((rows.n_rows, n_responses))
    cdef double* responses = <double*>numbers_of(out, rows.n_rows * n_responses)
    cdef Scratch scratch = Scratch(2 * padded(n_outputs))
    cdef double* z = scratch.data
    cdef double* intercepts = z + padded(n_outputs)
    cdef const double* record
    cdef double product
    cdef Span span = Span(0, 0)
    if rows.n_dense + rows.n_sparse != model.n_columns or (response == TWO_CLASSES and n_outputs > 1):
        return None
    show_intercepts(model, &average, intercepts)
    for i in range(rows.n_rows):
        if rows.n_sparse:
            span = nonzeros(rows, i)
        for k in range(n_outputs):
            product = offset[i * n_outputs + k] if offset else 0
            for j in range(rows.n_dense):
                product += shown_weight(model, &average, model.records + j * size, k) * dense_at(rows, i, j)
            for j in range(span.start, span.stop):
                record = model.records + (rows.n_dense + index_at(&rows.indices, j)) * size
                product += shown_weight(model, &average, record, k) * number_at(&rows.values, j)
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
    cdef Span span = Span(0, 0)
    for i in range(rows.n_rows):
        length = 1
        if rows.n_sparse:
            span = nonzeros(rows, i)
        for j in range(rows.n_dense):
            length += dense_at(rows, i, j) ** 2
        for j in range(span.start, span.stop):
            length += number_at(&rows.values, j) ** 2
        if not isfinite(length):
            return length
        longest = max(longest, length * (1 if weights is None else weights[i]))
    return longest
