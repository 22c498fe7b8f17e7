# Entries that a sparse matrix stores more than once.
#
# Needs matrix/storage, simd/vectors.

from libc.stdint cimport INT32_MAX, uint16_t

cdef enum:
    FEWEST_STAMPS = 1 << 14, MOST_STAMPS = 1 << 18  # which fit the first cache, and the second
    SORTED = 256  # rows whose order is checked at a time
    STAMPS_A_PAIR = 8  # of a mean row's entries, so that they seldom share one by chance


cdef inline int32_t count_descents(const integer* j, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t k
    cdef int32_t count = 0
    for k in range(first + 1, stop):
        count += j[k - 1] >= j[k]
    return count


cdef inline bint all_ascend(Strip indices, Strip starts, Py_ssize_t row, Py_ssize_t n_rows) noexcept nogil:
    """Whether the indices fall only between rows. A loop over each row would be mispredicted."""
    cdef Py_ssize_t i, k, first = index_at(&starts, row), stop = index_at(&starts, row + n_rows), count = 0
    if stop - first > INT32_MAX:
        return False
    for i in range(row + 1, row + n_rows):
        k = index_at(&starts, i)
        if index_at(&starts, i - 1) < k < stop:
            count += index_at(&indices, k - 1) >= index_at(&indices, k)
    if indices.narrow:
        return count == count_descents(<const int32_t*>indices.data, first, stop)
    return count == count_descents(<const int64_t*>indices.data, first, stop)


cdef inline bint may_repeat(
    const Strip* indices, Py_ssize_t first, Py_ssize_t stop, uint16_t* stamps, size_t mask, uint16_t stamp
) noexcept nogil:
    """False if a row surely has no index twice."""
    cdef Py_ssize_t k, slot
    cdef bint found = False
    if stamps == NULL:
        return True
    for k in range(first, stop):
        slot = index_at(indices, k) & mask
        found |= stamps[slot] == stamp
        stamps[slot] = stamp
    return found


cdef Py_ssize_t merge_entries(Strip indices, Strip starts, Py_ssize_t n_rows, double* values) except -2:
    cdef Py_ssize_t i, k, j, first, stop, earlier, n_sorted = 0, longest = 0
    with nogil:
        while n_sorted < n_rows and all_ascend(indices, starts, n_sorted, min(n_rows - n_sorted, SORTED)):
            n_sorted += SORTED
    if n_sorted >= n_rows:
        return -1
    for i in range(n_rows):
        longest = max(longest, index_at(&starts, i + 1) - index_at(&starts, i))
    cdef int bits = 12 if n_rows > 16 else 8  # a sparse table seldom mispredicts a branch
    while <Py_ssize_t>1 << bits < 4 * longest:
        bits += 1
    cdef Scratch memory = Scratch(<size_t>1 << bits)
    cdef int64_t* table = <int64_t*>memory.data  # 1 + an entry's place. Those of earlier rows count as empty
    cdef double length = (index_at(&starts, n_rows) - index_at(&starts, 0)) / (n_rows + 1e-9)
    cdef size_t n_stamps = FEWEST_STAMPS
    while n_stamps < min(min(STAMPS_A_PAIR * length, n_rows) * length, MOST_STAMPS):
        n_stamps *= 2
    cdef Scratch stamped = Scratch(n_stamps // 4) if n_rows > 16 else None
    cdef uint16_t* stamps = NULL if stamped is None else <uint16_t*>stamped.data
    cdef size_t slot
    with nogil:
        for i in range(n_sorted, n_rows):
            first, stop = index_at(&starts, i), index_at(&starts, i + 1)
            if not may_repeat(&indices, first, stop, stamps, n_stamps - 1, i + 1):
                continue
            for k in range(first, stop):
                j = index_at(&indices, k)
                slot = j * 0x9E3779B97F4A7C15ULL >> (64 - bits)
                while (earlier := table[slot] - 1) >= first and index_at(&indices, earlier) != j:
                    slot = (slot + 1) & ((<size_t>1 << bits) - 1)
                if earlier < first:
                    table[slot] = k + 1
                elif values == NULL:
                    return i
                else:
                    values[earlier], values[k] = values[k] + values[earlier], 0
    return -1


def merge_duplicates(indices, starts, values):
    """Move the values of each repeated entry of a checked CSR or CSC matrix into the first, and leave zeros.

    Without `values`, return the first row that has such an entry, or -1.
    """
    cdef double* numbers = NULL if values is None else vector_of(values).data
    return merge_entries(layout_of(indices).strip, layout_of(starts).strip, len(starts) - 1, numbers)
