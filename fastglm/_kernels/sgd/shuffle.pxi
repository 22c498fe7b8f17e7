# The order in which an epoch takes the rows.
#
# Needs simd/vectors.

from libc.stdint cimport uint64_t

cpdef enum:
    MANY_ROWS = 16384  # fewer rows are shuffled one by one

cdef enum:
    RUN = 16     # successive rows that a large shuffle keeps near each other, for the caches' sake
    WINDOW = 32  # runs whose rows take turns, so that sorted data is still well mixed


cdef void permute(int64_t* items, Py_ssize_t count, uint64_t seed) noexcept nogil:
    """Fisher and Yates's shuffle of 0 to count - 1, on Steele, Lea and Flood's SplitMix64."""
    cdef Py_ssize_t i, j
    cdef uint64_t bits
    for i in range(count):
        seed += 0x9E3779B97F4A7C15ULL
        bits = (seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        j = <Py_ssize_t>(<int64_t>(bits >> 12) * 2.220446049250313e-16 * (i + 1))
        items[i] = items[j]
        items[j] = i


def shuffle_rows(int64_t[::1] order, uint64_t seed):
    """Fill `order` with a random order of its indices."""
    cdef Py_ssize_t window, turn, r, row, count = 0, n_rows = order.shape[0]
    cdef Py_ssize_t n_runs = (n_rows + RUN - 1) // RUN
    if n_rows < MANY_ROWS:
        permute(&order[0], n_rows, seed)
        return
    cdef Scratch scratch = Scratch(n_runs)
    cdef int64_t* runs = <int64_t*>scratch.data
    with nogil:
        permute(runs, n_runs, seed)
        for window in range((n_runs + WINDOW - 1) // WINDOW):
            for turn in range(RUN):
                for r in range(window * WINDOW, min((window + 1) * WINDOW, n_runs)):
                    row = runs[r] * RUN + turn
                    if row < n_rows:
                        order[count] = row
                        count += 1
