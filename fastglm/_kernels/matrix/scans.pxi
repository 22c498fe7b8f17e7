# One-off scans of the input: checks of sparse structure, level codes and class labels.
#
# Needs matrix/storage, simd/vectors.

from functools import partial

from libc.stdint cimport uint32_t, uint64_t


def check_compressed(values, indices, starts, Py_ssize_t n_major, Py_ssize_t n_minor, for_rows=None):
    """Raise ValueError unless the arrays of a CSR or CSC matrix are safe to follow.

    Given the pool's `for_rows`, threads share many indices.
    """
    cdef Layout start = layout_of(starts)
    cdef Py_ssize_t k, room = min(layout_of(indices).length, layout_of(values).length)
    cdef bint broken = start.length != n_major + 1 or index_at(&start.strip, 0) != 0
    if not broken:
        for k in range(n_major):
            broken |= index_at(&start.strip, k) > index_at(&start.strip, k + 1)
    if broken or index_at(&start.strip, n_major) > room:
        raise ValueError("X is a broken sparse matrix: indptr must rise from 0 to the count of values.")
    cdef Py_ssize_t count = index_at(&start.strip, n_major)
    if for_rows is None or count < 2**20:
        check_indices(indices, n_minor, 0, count)
    else:
        for_rows(partial(check_indices, indices, n_minor), count, 0.1)


def check_indices(indices, Py_ssize_t n_minor, Py_ssize_t start, Py_ssize_t stop):
    cdef Strip index = layout_of(indices).strip
    cdef uint32_t narrow = 0  # the largest as an unsigned number, so that a negative one wins
    cdef uint64_t wide = 0
    cdef Py_ssize_t k
    with nogil:
        for k in range(start, stop if index.narrow else start):
            narrow = max(narrow, (<const uint32_t*>index.data)[k])
        for k in range(start, start if index.narrow else stop):
            wide = max(wide, (<const uint64_t*>index.data)[k])
    if start < stop and max(wide, <uint64_t><int32_t>narrow) >= <uint64_t>n_minor:
        raise ValueError(f"X is a broken sparse matrix: it has an index outside 0 to {n_minor - 1}.")


cdef inline Py_ssize_t code_at(const Strip* codes, Py_ssize_t i, Py_ssize_t last) noexcept nogil:
    """Entry i of contiguous signed integers of any size, where -1 means `last`."""
    cdef Py_ssize_t code
    if codes.stride == 1:
        code = (<const signed char*>codes.data)[i]
    elif codes.stride == 2:
        code = (<const short*>codes.data)[i]
    else:
        code = index_at(codes, i)
    return min(<size_t>code, <size_t>last)


def mark_levels(codes, unsigned char[::1] used):
    """used[codes] = 1."""
    cdef Layout layout = layout_of(codes)
    cdef Py_ssize_t i, last = used.shape[0] - 1
    cdef unsigned char* marks = &used[0]
    for i in range(layout.length):
        marks[code_at(&layout.strip, i, last)] = 1


cdef enum:
    SMALL_LABELS = 1024


def rank_small_integers(const double[::1] labels, double[::1] ranks):
    """The distinct labels in order, with each row's rank among them; None unless all are in -1 to 1022."""
    cdef int[SMALL_LABELS] rank
    cdef Py_ssize_t i, highest = 0
    memset(rank, 0, sizeof(rank))
    for i in range(labels.shape[0]):
        if not -1 <= labels[i] < SMALL_LABELS - 1 or labels[i] != <int>labels[i]:
            return None
        rank[<int>labels[i] + 1] = 1
        highest = max(highest, <int>labels[i] + 1)
    classes = []
    for i in range(highest + 1):
        if rank[i]:
            rank[i] = len(classes)
            classes.append(i - 1)
    for i in range(labels.shape[0]):
        ranks[i] = rank[<int>labels[i] + 1]
    return classes


cdef inline uint64_t hashed(uint64_t bits, uint32_t place) noexcept nogil:
    """The NH hash of a number: a product of its two halves, each shifted by a key that its place gives."""
    return <uint64_t><uint32_t>(bits + place) * <uint32_t>((bits >> 32) + (place ^ 0x5bd1e995u)) + bits


cdef uint64_t checksum_of_line(const Strip* line, Py_ssize_t n, uint32_t place, uint32_t step) noexcept nogil:
    cdef const char* data = line.data
    cdef Py_ssize_t k, stride = line.stride
    cdef uint64_t bits, total = 0
    if stride == 8 and not line.narrow:
        for k in range(n):
            total += hashed((<const uint64_t*>data)[k], place + <uint32_t>k * step)
    elif stride == 4:
        for k in range(n):
            total += hashed((<const uint32_t*>data)[k], place + <uint32_t>k * step)
    else:
        for k in range(n):
            bits = (<const uint32_t*>data)[0] if line.narrow else (<const uint64_t*>data)[0]
            total += hashed(bits, place + <uint32_t>k * step)
            data += stride
    return total


def checksum(array):
    """Of each value and its place in a vector or matrix of aligned 4- or 8-byte numbers, however it lies."""
    cdef Layout layout = layout_of(array)
    cdef Strip line = layout.strip
    cdef Py_ssize_t k, n = layout.length, n_lines = layout.width, gap = layout.width_stride
    cdef uint32_t between = 0x9e3779b1u, step = between * <uint32_t>layout.width
    cdef uint64_t total = 0
    if n_lines > 1 and abs(gap) < abs(line.stride):  # it lies by rows
        n, n_lines, line.stride, gap, step, between = n_lines, n, gap, line.stride, between, step
        if gap == n * line.stride:
            n, n_lines = n * n_lines, 1
    with nogil:
        for k in range(n_lines):
            total += checksum_of_line(&line, n, <uint32_t>k * between, step)
            line.data += gap
    return total
