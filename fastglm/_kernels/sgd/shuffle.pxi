# The order in which an epoch takes the rows.
#
# Needs simd/vectors.

from libc.stdint cimport uint64_t

cpdef enum:
    MANY_ROWS = 16384  # fewer rows are shuffled one by one

cdef enum:
    RUN = 16     # successive rows that a large shuffle keeps near each other, for the caches' sake
    WINDOW = 32  # runs whose rows take turns. Each is from its own stratum, which mixes sorted data well


cdef void permute(int64_t* items, Py_ssize_t count, uint64_t* seed) noexcept nogil:
    """Fisher and Yates's shuffle of 0 to count - 1, on Steele, Lea and Flood's SplitMix64."""
    cdef Py_ssize_t i, j
    cdef uint64_t bits
    for i in range(count):
        seed[0] += 0x9E3779B97F4A7C15ULL
        bits = (seed[0] ^ (seed[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        j = <Py_ssize_t>(<int64_t>(bits >> 12) * 2.220446049250313e-16 * (i + 1))
        items[i] = items[j]
        items[j] = i


def shuffle_rows(int64_t[::1] order, uint64_t seed):
    """Fill `order` with a random order of its indices."""
    cdef Py_ssize_t window, turn, k, row, count = 0, n_rows = order.shape[0]
    cdef Py_ssize_t n_windows = (n_rows + WINDOW * RUN - 1) // (WINDOW * RUN)
    if n_rows < MANY_ROWS:
        permute(&order[0], n_rows, &seed)
        return
    cdef Scratch scratch = Scratch(WINDOW * n_windows)
    cdef int64_t* runs = <int64_t*>scratch.data  # of each stratum, in a random order
    cdef int64_t[WINDOW] firsts
    with nogil:
        for k in range(WINDOW):
            permute(runs + k * n_windows, n_windows, &seed)
        for window in range(n_windows):
            permute(firsts, WINDOW, &seed)
            for k in range(WINDOW):
                firsts[k] = (firsts[k] * n_windows + runs[firsts[k] * n_windows + window]) * RUN
            for turn in range(RUN):
                for k in range(WINDOW):
                    if (row := firsts[k] + turn) < n_rows:
                        order[count] = row
                        count += 1
