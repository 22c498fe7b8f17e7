# Entries that a sparse matrix stores more than once.
#
# Needs matrix/storage, simd/vectors.


cdef inline bint ascends(const Strip* indices, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(first + 1, stop):
        if index_at(indices, k - 1) >= index_at(indices, k):
            return False
    return True


def merge_duplicates(indices, starts, double[::1] values):
    """Move the values of each repeated entry of a checked CSR or CSC matrix into the last, and leave zeros.

    Without `values`, return the first row that has such an entry, or -1.
    """
    cdef Strip index = layout_of(indices).strip, start = layout_of(starts).strip
    cdef Py_ssize_t i, k, first, stop, earlier, longest = 0, n_rows = len(starts) - 1
    cdef bint merges = values is not None
    for i in range(n_rows):
        longest = max(longest, index_at(&start, i + 1) - index_at(&start, i))
    cdef int bits = max(int(4 * longest).bit_length(), 12 if n_rows > 16 else 1)
    cdef Scratch memory = Scratch(<size_t>1 << bits)
    cdef int64_t* table = <int64_t*>memory.data  # 1 + an entry's place. Those of earlier rows count as empty
    cdef size_t slot
    with nogil:
        for i in range(n_rows):
            first, stop = index_at(&start, i), index_at(&start, i + 1)
            for k in range(stop if ascends(&index, first, stop) else first, stop):
                slot = index_at(&index, k) * 0x9E3779B97F4A7C15ULL >> (64 - bits)
                while (earlier := table[slot] - 1) >= first and index_at(&index, earlier) != index_at(&index, k):
                    slot = (slot + 1) & ((<size_t>1 << bits) - 1)
                table[slot] = k + 1
                if earlier >= first and not merges:
                    with gil:
                        return i
                if earlier >= first:
                    values[k], values[earlier] = values[k] + values[earlier], 0
    return -1
