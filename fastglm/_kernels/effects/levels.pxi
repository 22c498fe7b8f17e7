# Passes over rows whose sparse part holds the indicators of factors.
#
# `places` gives each sparse column its place in the Hessian: first the border, which is the intercept and
# the other columns, and then the levels, a factor after another.
#
# Needs linalg/tiles, matrix/storage, simd/vectors.

import numpy as np

cdef enum:
    LEVEL_PANEL = 128  # rows


def mark_clashes(Matrix matrix, int32_t[::1] clashes, Py_ssize_t start, Py_ssize_t stop):
    """Raise each sparse column's entry to the last earlier column with which it shares a row.

    A column that holds anything but 0 and 1 clashes with itself.
    """
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k, m, j, other, previous
    cdef double value
    cdef Span span
    with nogil:
        for i in range(start, stop):
            span, previous = nonzeros(&X, i), -1
            for k in range(span.start, span.stop):
                j, value = index_at(&X.indices, k), value_at(&X, k)
                if value == 0:
                    continue
                if j > previous:
                    other, previous = previous if value == 1 else j, j
                    if other > clashes[j]:
                        clashes[j] = other
                    continue
                clashes[j] = clashes[j] if value == 1 else j
                for m in range(span.start, k):  # the row is not sorted
                    if value_at(&X, m) != 0:
                        other = index_at(&X.indices, m)
                        clashes[max(j, other)] = max(<Py_ssize_t>clashes[max(j, other)], min(j, other))


def write_levels(
    Matrix matrix, const int32_t[:, ::1] owners, int32_t[:, ::1] out, Py_ssize_t start, Py_ssize_t stop
):
    """Write each row's level in each factor, or -1. `owners` has each column's factor, or -1, and level."""
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k
    cdef const int32_t* owner
    cdef Span span
    with nogil:
        memset(&out[0, 0] + start * out.shape[1], -1, (stop - start) * out.shape[1] * sizeof(int32_t))
        for i in range(start, stop):
            span = nonzeros(&X, i)
            for k in range(span.start, span.stop):
                owner = &owners[0, 0] + 2 * index_at(&X.indices, k)
                if owner[0] >= 0 and value_at(&X, k) != 0:
                    out[i, owner[0]] = owner[1]


cdef struct KthNonzeros:  # a slot of each row of a panel, or a zero. Loops down the rows are tight.
    double[LEVEL_PANEL] values
    int32_t[LEVEL_PANEL] places
    bint is_run  # whether they share one place, where each addition in memory would wait long for the last


cdef inline void read_slot(
    Storage X, const int32_t* places, const Span* spans, Py_ssize_t count, Py_ssize_t k, KthNonzeros* out
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int32_t differences = 0
    for i in range(count):
        if spans[i].start + k < spans[i].stop:
            out.values[i] = value_at(&X, spans[i].start + k)
            out.places[i] = places[index_at(&X.indices, spans[i].start + k)]
        else:
            out.values[i] = out.places[i] = 0
    for i in range(count):
        differences |= out.places[i] ^ out.places[0]
    out.is_run = not differences


cdef inline bint keep_border(
    const KthNonzeros* slot, Py_ssize_t count, int32_t n_border, const double* w, KthNonzeros* out
) noexcept nogil:
    """The weighted non-zeros that lie in the border, and whether there are any."""
    cdef Py_ssize_t i
    cdef int32_t least = n_border
    for i in range(count):
        least = min(least, slot.places[i])
    for i in range(count if least < n_border else 0):
        out.values[i] = slot.values[i] * (w[i] if w else 1) * (slot.places[i] < n_border)
        out.places[i] = slot.places[i] if slot.places[i] < n_border else 0
    out.is_run = slot.is_run
    return least < n_border


cdef inline void scatter_dense_part(
    const KthNonzeros* slot, Py_ssize_t count, const double* weighted, Py_ssize_t width, double* out,
    Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t i, v
    cdef double* place
    cdef vec sums
    for v in range(width // LANES if slot.is_run else 0):
        place, sums = out + slot.places[0] * stride + v * LANES, splat(0)
        for i in range(count):
            sums += load(weighted + i * width + v * LANES) * slot.values[i]
        store(place, load(place) + sums)
    for v in range(0 if slot.is_run else width // LANES):
        for i in range(count):
            place = out + slot.places[i] * stride + v * LANES
            store(place, load(place) + load(weighted + i * width + v * LANES) * slot.values[i])


cdef inline void scatter_pairs(
    const KthNonzeros* slot, const KthNonzeros* border, Py_ssize_t count, double* out, Py_ssize_t stride
) noexcept nogil:
    cdef Py_ssize_t i
    if slot.is_run and border.is_run:
        out[slot.places[0] * stride + border.places[0]] += dot(&slot.values[0], &border.values[0], count)
        return
    for i in range(count):
        out[slot.places[i] * stride + border.places[i]] += slot.values[i] * border.values[i]


def add_border_products(
    Matrix matrix, centre, const int32_t[::1] places, Py_ssize_t n_border, weights, Py_ssize_t stride,
    Py_ssize_t start, Py_ssize_t stop, double[::1] out,
):
    """Add the columns of [1, X - centre]'W[1, X - centre] that belong to the border, a row to each place.

    The rows of the intercept and the dense columns get only their lower triangle.
    """
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k, m, v, count, n_slots, room = 0, width = padded(1 + X.n_dense)
    cdef const double* w = numbers_of(weights, X.n_rows)
    cdef Scratch memory = Scratch((2 * LEVEL_PANEL + 2) * width), slot_memory
    cdef double* origin = memory.data
    cdef double* weighted = origin + width
    cdef double* rows = weighted + LEVEL_PANEL * width
    cdef Span[LEVEL_PANEL] spans
    cdef KthNonzeros* slots = NULL
    cdef KthNonzeros border
    memcpy(origin, vector_of(centre).data, X.n_dense * sizeof(double))
    with nogil:
        while start < stop:
            count, n_slots = min(<Py_ssize_t>LEVEL_PANEL, stop - start), 0
            if X.n_dense:
                pack_rows(&X, start, count, origin, rows + 1, width)
            for i in range(count):
                rows[i * width], spans[i] = 1, nonzeros(&X, start + i)
                n_slots = max(n_slots, spans[i].stop - spans[i].start)
            for v in range(width // LANES):
                for i in range(count):
                    k = i * width + v * LANES
                    store(weighted + k, load(rows + k) * (w[start + i] if w else 1))
            if n_slots > room:
                with gil:
                    slot_memory = Scratch(n_slots * sizeof(KthNonzeros) // sizeof(double))
                slots, room = <KthNonzeros*>slot_memory.data, n_slots
            for k in range(n_slots):
                read_slot(X, &places[0], spans, count, k, slots + k)
                scatter_dense_part(slots + k, count, weighted, width, &out[0], stride)
            for m in range(n_slots):
                if keep_border(slots + m, count, n_border, w + start if w else NULL, &border):
                    for k in range(n_slots):
                        scatter_pairs(slots + k, &border, count, &out[0], stride)
            multiply(Product(
                c=&out[0], c_stride=stride, a=weighted, a_stride=1, a_step=width, b=rows, b_stride=width,
                rows=1 + X.n_dense, columns=1 + X.n_dense, depth=count, scale=1,
            ), True)
            start += count
