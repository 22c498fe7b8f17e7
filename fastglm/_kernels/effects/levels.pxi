# Passes over rows whose sparse part holds the indicators of factors.
#
# `places` gives each sparse column its place in the Hessian: first the border, which is the intercept and
# the other columns, and then the levels, a factor after another.
#
# Needs linalg/tiles, matrix/storage, simd/vectors.

import numpy as np

cdef enum:
    LEVEL_PANEL = 128  # rows
    FETCHED_ROWS = 8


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
    Matrix matrix, const int32_t[::1] places, const int32_t[::1] firsts, int32_t[:, ::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Write each row's level in each factor, or -1. The factors' places begin at `firsts`."""
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k, f, factor, n_factors = firsts.shape[0]
    cdef int32_t place
    cdef Span span
    with nogil:
        for i in range(start, stop):
            for f in range(n_factors):
                out[i, f] = -1
            span = nonzeros(&X, i)
            for k in range(span.start, span.stop):
                place, factor = places[index_at(&X.indices, k)], 0
                if place >= firsts[0] and value_at(&X, k) != 0:
                    for f in range(1, n_factors):
                        factor += place >= firsts[f]
                    out[i, factor] = place - firsts[factor > 0]


cdef struct Nonzero:
    double value
    Py_ssize_t place


cdef struct Part:  # of the places, for one thread: the largest factor's, which follow the border, or the rest
    Py_ssize_t n_border, n_largest
    bint is_largest


cdef struct Nonzeros:  # of a panel: row i has `all` and `near` from their `ends[i]` to their `ends[i + 1]`
    Nonzero* all  # in the thread's part
    Nonzero* near  # those in the border
    Py_ssize_t[LEVEL_PANEL + 1] all_ends, near_ends


cdef inline Py_ssize_t read_entries(
    const Storage* X, const int32_t* places, Part part, Span rows, Py_ssize_t room, Nonzeros* out
) noexcept nogil:
    """Of as many of the rows as there is room for. Return their count."""
    cdef Py_ssize_t i, k, n_all = 0, n_near = 0
    cdef Nonzero entry
    cdef Span span
    for i in range(rows.stop - rows.start):
        span = nonzeros(X, rows.start + i)
        if max(n_all, n_near) + span.stop - span.start > room:
            return i
        for k in range(span.start, span.stop):
            entry = Nonzero(value_at(X, k), places[index_at(&X.indices, k)])
            out.all[n_all] = out.near[n_near] = entry
            n_all += (<size_t>(entry.place - part.n_border) < <size_t>part.n_largest) == part.is_largest
            n_near += entry.place < part.n_border
        out.all_ends[i + 1], out.near_ends[i + 1] = n_all, n_near
    return rows.stop - rows.start


cdef inline void scatter_entries(
    const Nonzeros* entries, Py_ssize_t count, const double* weighted, Py_ssize_t width, double* out,
    Py_ssize_t stride,
) noexcept nogil:
    """Add each entry times its row's border to its place. `weighted` has each row's weight times [1, x]."""
    cdef Py_ssize_t i, k, m, v, ahead
    cdef Nonzero entry
    cdef double* row
    for i in range(count):
        ahead = min(i + FETCHED_ROWS, count - 1)
        for k in range(entries.all_ends[ahead], entries.all_ends[ahead + 1] if stride > 2 * width else 0):
            prefetch(out + entries.all[k].place * stride)
            for m in range(entries.near_ends[ahead], entries.near_ends[ahead + 1]):
                prefetch(out + entries.all[k].place * stride + entries.near[m].place)
        for k in range(entries.all_ends[i], entries.all_ends[i + 1]):
            entry = entries.all[k]
            row = out + entry.place * stride
            for v in range(width // LANES):
                store(row + v * LANES, load(row + v * LANES) + load(weighted + v * LANES) * entry.value)
            for m in range(entries.near_ends[i], entries.near_ends[i + 1]):
                row[entries.near[m].place] += weighted[0] * entry.value * entries.near[m].value
        weighted += width


def add_border_products(
    Matrix matrix, centre, const int32_t[::1] places, weights, Py_ssize_t stride, tuple share,
    Py_ssize_t start, Py_ssize_t stop, double[::1] out,
):
    """Add the columns of [1, X - centre]'W[1, X - centre] that belong to the border, a row to each place.

    The rows of the intercept and the dense columns get only their lower triangle. `share` is a `Part`.
    """
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, v, count, room = 8 * LEVEL_PANEL, width = padded(1 + X.n_dense)
    cdef const double* w = numbers_of(weights, X.n_rows)
    cdef Scratch memory = Scratch((2 * LEVEL_PANEL + 2) * width), listed = Scratch(4 * room)
    cdef double* origin = memory.data
    cdef double* weighted = origin + width
    cdef double* rows = weighted + LEVEL_PANEL * width
    cdef Nonzeros entries
    cdef Part part = Part(share[0], share[1], share[2])
    entries.all_ends[0] = entries.near_ends[0] = 0
    memcpy(origin, vector_of(centre).data, X.n_dense * sizeof(double))
    with nogil:
        while start < stop:
            entries.all, entries.near = <Nonzero*>listed.data, <Nonzero*>listed.data + room
            count = min(<Py_ssize_t>LEVEL_PANEL, stop - start)
            count = read_entries(&X, &places[0], part, Span(start, start + count), room, &entries)
            if not count:
                room *= 8
                with gil:
                    listed = Scratch(4 * room)
                continue
            if X.n_dense:
                pack_rows(&X, start, count, origin, rows + 1, width)
            for i in range(count):
                rows[i * width] = 1
            for i in range(count):
                for v in range(i * width // LANES, (i + 1) * width // LANES):
                    store(weighted + v * LANES, load(rows + v * LANES) * (w[start + i] if w else 1))
            scatter_entries(&entries, count, weighted, width, &out[0], stride)
            if part.is_largest or not part.n_largest:
                multiply(Product(
                    c=&out[0], c_stride=stride, a=weighted, a_stride=1, a_step=width, b=rows, b_stride=width,
                    rows=1 + X.n_dense, columns=1 + X.n_dense, depth=count, scale=1,
                ), True)
            start += count
