# The entry points of stochastic gradient descent.
#
# Needs glm/predictions, matrix/duplicates, matrix/panels, matrix/storage, simd/vectors.

from cpython.buffer cimport PyBUF_RECORDS_RO
from libc.stdlib cimport malloc

from numpy import empty

include "sgd/shuffle.pxi"
include "sgd/losses.pxi"
include "sgd/state.pxi"
include "sgd/rows.pxi"
include "sgd/stage.pxi"
include "sgd/head.pxi"
include "sgd/tail.pxi"
include "sgd/work.pxi"
include "sgd/single.pxi"
include "sgd/classes.pxi"
include "sgd/adaptive.pxi"
include "sgd/textbook.pxi"
include "sgd/undo.pxi"

cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)


cdef int admit_dense(Pass* run, state) except -1:
    """Until the table proves wide, the head holds every dense column, so that rows are read in place.

    A column that has had only zeros makes no difference there.
    """
    cdef Py_ssize_t j, n_dense = run.X.n_dense
    if run.model.counters.is_wide or count_aligned(&run.model, n_dense) == n_dense:
        return 0
    state.make_room(n_dense)
    run.model = open_model(state)
    for j in range(n_dense):
        if not is_in_head(record_of(&run.model, j)):
            admit(&run.model, j)
    return 0


cdef double run_pass(Pass* run, state, Py_ssize_t start, bint frees_gil) except? -1:
    """Learn the rows from `start`, with pauses for the state to make room. Return their summed loss."""
    cdef Work work
    cdef Storage X = run.X
    cdef Scratch memory, stage = open_stage(run, X, run.stop - start)
    cdef PyThreadState* thread
    cdef Py_ssize_t n_entries = 0
    run.loss = run.losses.count = 0
    if run.X.n_dense + run.X.n_sparse != run.model.n_columns:
        raise ValueError(f"X must have {run.model.n_columns} columns.")
    if run.model.rule.adaptive:
        admit_dense(run, state)
    while True:
        work.n_aligned = count_aligned(&run.model, run.X.n_dense)
        n_entries = max(n_entries, 2 * count_entries(run, &work, start))
        memory = open_work(&work, run, n_entries, run.stop - start)
        thread = PyEval_SaveThread() if frees_gil else NULL
        if run.model.rule.adaptive:
            start = learn_adaptively(run, &work, start)
        else:
            learn_by_textbook(run, work.products, work.served, &start)
        add_losses(run)
        if frees_gil:
            PyEval_RestoreThread(thread)
        if start >= run.stop or not isfinite(run.loss):
            return run.loss + sum_of(run.model.intercepts, run.model.n_outputs) * 0
        if is_spread(run) and run.model.counters.is_wide:
            stage = open_stage(run, X, run.stop - start)
            continue
        state.make_room(BLOCK_ROWS * count_entries(run, &work, start))
        run.model = open_model(state)


def learn_rows(state, rows, order, Py_ssize_t start, Py_ssize_t stop, int visit):
    """Learn from the rows `order[start:stop]`, in which no entry is repeated, and return their summed loss.

    If that is not finite, the state is lost.
    """
    cdef Pass run
    cdef Layout picks
    run.X, run.stop, run.visit = (<Matrix?>rows.design.matrix).storage, stop, visit
    run.model = open_model(state)
    run.y, run.weights = numbers_of(rows.y, run.X.n_rows), numbers_of(rows.weights, run.X.n_rows)
    run.offsets = numbers_of(rows.offset, run.X.n_rows * run.model.n_outputs)
    if order is not None:
        picks = layout_of(order)
        run.X.picks, run.X.n_rows = <const int64_t*>picks.strip.data, picks.length
    return run_pass(&run, state, start, True) if start < stop else 0.0


cdef bint view_event(X, Py_ssize_t n_columns, Storage* row) except -1:
    """Whether X is one row of `n_columns`, as a Matrix or as contiguous floats. If so, set `row` to it."""
    cdef Py_buffer view
    if isinstance(X, Matrix):
        row[0] = (<Matrix>X).storage
        return row.n_dense + row.n_sparse == n_columns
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
    """Learn from one row, and return its loss. None if nothing changed; the long way can tell why."""
    cdef Pass run
    run.model = open_model(state)
    if not (view_event(X, run.model.n_columns, &run.X) and isfinite(y)):
        return None
    if run.X.n_sparse and merge_entries(run.X.indices, run.X.starts, 1, NULL) >= 0:
        return None
    cdef Journal journal = open_journal(state, &run.model, 0)
    cdef double loss = NAN
    run.y, run.weights, run.offsets, run.stop, run.visit = &y, NULL, NULL, 1, ONLY_VISIT
    try:
        if journal.save_rows(&run.X):
            loss = run_pass(&run, state, 0, False)
    finally:
        if not isfinite(loss):
            journal.restore()
    return loss if isfinite(loss) else None


def predict_few(state, X, offsets, int response):
    """`predict` at the cost of the rows' non-zeros, however many columns there are. None if it fails.

    X is a Matrix, or an array of one row.
    """
    cdef Model model = open_model(state)
    cdef Storage rows
    if not view_event(X, model.n_columns, &rows) or (response == TWO_CLASSES and model.n_outputs > 1):
        return None
    cdef Py_ssize_t i, j, k, width = padded(model.n_outputs), n_aligned = 0
    cdef Py_ssize_t n_responses = response_width(response, model.n_outputs)
    if rows.rows.data and not (rows.rows.narrow or rows.picks):
        n_aligned = count_aligned(&model, rows.n_dense)
    cdef const double* offset = numbers_of(offsets, rows.n_rows * model.n_outputs)
    cdef Scratch scratch = Scratch(model.capacity + rows.n_rows * width)
    cdef double* z = scratch.data + model.capacity
    cdef double product, weight
    cdef Served served
    cdef Span span
    for k in range(model.n_outputs):
        served = serve(&model, k, scratch.data)
        for i in range(rows.n_rows):
            product, span = offset[i * model.n_outputs + k] if offset else 0, stored_span(&rows, i)
            product += dot(<const double*>(rows.rows.data + i * rows.rows.stride), served.head, n_aligned)
            for j in range(n_aligned, rows.n_dense):
                product += served_weight(&served, j) * dense_at(&rows, i, j)
            for j in range(span.start, span.stop):
                weight = served_weight(&served, rows.n_dense + index_at(&rows.indices, j))
                product += weight * value_at(&rows, j)
            z[i * width + k] = product + served.intercept
            if not isfinite(z[i * width + k]):
                return None
    out = empty((rows.n_rows, n_responses))
    cdef double* responses = vector_of(out).data
    for i in range(rows.n_rows):
        write_rows(response, z + i * width, 1, model.n_outputs, responses + i * n_responses)
    return out


def summed_loss(rule, const double[::1] y, const double[:, :] z, weights):
    """The weighted loss of rows whose linear predictors are z."""
    cdef Pass run
    cdef Py_ssize_t i, k, n_outputs = z.shape[1]
    cdef Scratch row = Scratch(padded(n_outputs))
    run.model.rule, run.weights = rule_from(rule.fields), numbers_of(weights, y.shape[0])
    run.model.n_outputs, run.loss, run.losses.count = n_outputs, 0, 0
    with nogil:
        for i in range(y.shape[0]):
            if weight_at(&run, i) == 0:
                continue
            if n_outputs == 1:
                note_loss(&run, z[i, 0], target_of(&run.model.rule, y[i]), weight_at(&run, i))
                continue
            for k in range(n_outputs):
                row.data[k] = z[i, k]
            note_class_loss(&run, row.data, y[i], weight_at(&run, i))
        add_losses(&run)
    return run.loss
