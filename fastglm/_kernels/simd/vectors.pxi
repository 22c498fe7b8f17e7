# The vector type, its elementary functions, and loops over contiguous numbers.

cimport cython
from cython cimport floating
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

import numpy as np

cdef extern from "simd.h" nogil:
    enum: LANES
    ctypedef double vec  # Cython only passes the operators through; C knows the real type
    ctypedef float vec_twins
    ctypedef void own_void "FLAT APART void"
    ctypedef void apart_void "APART void"
    vec load_double(const double*)
    vec load_float(const float*)
    vec load_first_double(const double*, Py_ssize_t)
    vec load_first_float(const float*, Py_ssize_t)
    void store(double*, vec)
    void store_first(double*, vec, Py_ssize_t)
    vec splat(double)
    vec splat_lane(vec, Py_ssize_t)
    vec in_register(vec)
    double total(vec)
    vec if_less(vec, vec, vec, vec)
    bint any_less(vec, vec)
    vec larger(vec, vec)
    vec smaller(vec, vec)
    vec magnitude(vec)
    uint64_t lanes_less(vec, vec)
    int lowest_bit(uint64_t)
    void gather_pairs(double**, vec*, vec*)
    void store_pairs(double**, vec, vec)
    vec count_nonzero(vec, vec)
    vec evens(vec, vec)
    vec odds(vec, vec)
    void add_quad(double*, double, const double*)
    vec twins(vec, vec)
    vec_twins as_twins(vec)
    vec twin_products(vec, vec)
    vec twin_sums(vec_twins)
    vec square_root(vec)
    vec power_of_two(vec)
    vec mantissa(vec)
    vec exponent(vec)
    void prefetch(const void*)
    void prefetch_far(const void*)
    int supported_lanes()

cdef enum:
    CACHE_LINE = 64
    HALVINGS = (LANES > 1) + (LANES > 2) + (LANES > 4)  # log2(LANES)

cdef double[8] ONES = [1, 1, 1, 1, 1, 1, 1, 1]
cdef double[8] LANE_NUMBERS = [0, 1, 2, 3, 4, 5, 6, 7]


def widest_supported():
    """How many doubles the widest vector that this machine can run holds."""
    return supported_lanes()


cdef enum:
    HUGE_SCRATCH = 1 << 19  # numbers


@cython.final
cdef class Scratch:
    """Zeroed doubles that start on a cache line and are freed with their owner."""

    cdef void* memory
    cdef double[::1] array
    cdef double* data

    def __cinit__(self, Py_ssize_t size):
        cdef void* start
        size += CACHE_LINE // sizeof(double)
        if size >= HUGE_SCRATCH:  # NumPy asks for huge pages, which spare faults and misses of the TLB
            self.array = np.zeros(size)
            start = &self.array[0]
        else:
            start = self.memory = calloc(size, sizeof(double))
        if start == NULL:
            raise MemoryError(f"no memory for {size} numbers")
        self.data = <double*>((<uintptr_t>start + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)

    def __dealloc__(self):
        free(self.memory)


cdef inline Py_ssize_t padded(Py_ssize_t n) noexcept nogil:
    """n, rounded up to whole vectors."""
    return (n + LANES - 1) // LANES * LANES


cdef inline vec load(const floating* p) noexcept nogil:
    if floating is float:
        return load_float(p)
    else:
        return load_double(p)


cdef inline vec load_first(const floating* p, Py_ssize_t n) noexcept nogil:
    if floating is float:
        return load_first_float(p, n)
    else:
        return load_first_double(p, n)


cdef inline vec load_below(const double* p, Py_ssize_t n) noexcept nogil:
    """A whole vector, with zeros from lane n on."""
    return if_less(load(&LANE_NUMBERS[0]), splat(n), load(p), splat(0))


cdef inline double first_lane(vec x) noexcept nogil:
    return (<double*>&x)[0]


cdef inline double largest_lane(vec x) noexcept nogil:
    cdef int _
    for _ in range(HALVINGS):
        x = larger(evens(x, x), odds(x, x))
    return first_lane(x)


cdef inline vec reciprocal(vec x) noexcept nogil:
    return splat(1) / x


cdef inline vec vec_exp(vec x) noexcept nogil:
    """exp(x), with x held at -708 or above so that the result stays a normal number."""
    return if_less(splat(709), x, splat(INFINITY), finite_exp(larger(x, splat(-708))))


cdef inline vec finite_exp(vec x) noexcept nogil:
    """exp(x), for x from -708 to 709."""
    cdef vec shift = splat(6755399441055744.0)  # adding it rounds to an integer
    cdef vec rounded = x * 1.4426950408889634 + shift
    cdef vec k = rounded - shift
    cdef vec r = x - k * 0.6931471803691238 - k * 1.9082149292705877e-10
    # Taylor's series to r**13, in Estrin's order: the chain is four products deep, not thirteen.
    cdef vec r2 = r * r
    cdef vec r4 = r2 * r2
    cdef vec low = (r * (1.0 / 6) + 0.5) + r2 * (r * (1.0 / 120) + 1.0 / 24)
    cdef vec middle = (r * (1.0 / 5040) + 1.0 / 720) + r2 * (r * (1.0 / 362880) + 1.0 / 40320)
    cdef vec high = (r * (1.0 / 39916800) + 1.0 / 3628800) + r2 * (r * (1 / 6227020800.0) + 1.0 / 479001600)
    cdef vec series = (r + 1.0) + r2 * (low + r4 * middle + (r4 * r4) * high)
    return series * power_of_two(rounded)


cdef inline vec vec_log(vec x) noexcept nogil:
    """log(x), from x = m * 2**k with m near 1 and log(m) = 2 atanh((m - 1) / (m + 1))."""
    cdef vec root_two = splat(1.4142135623730951), m = mantissa(x), k = exponent(x)
    k = if_less(root_two, m, k + 1.0, k)
    m = if_less(root_two, m, m * 0.5, m)
    cdef vec s = (m - 1.0) / (m + 1.0)
    cdef vec s2 = s * s
    cdef vec s4 = s2 * s2
    cdef vec s8 = s4 * s4
    cdef vec low = (s2 * (2.0 / 5) + 2.0 / 3) + s4 * (s2 * (2.0 / 9) + 2.0 / 7)
    cdef vec high = (s2 * (2.0 / 13) + 2.0 / 11) + s4 * (s2 * (2.0 / 17) + 2.0 / 15) + s8 * (2.0 / 19)
    cdef vec result = k * 0.6931471805599453 + s * (s2 * (low + s8 * high) + 2.0)
    result = if_less(splat(0), x, result, if_less(x, splat(0), splat(NAN), splat(-INFINITY)))
    return if_less(x, splat(INFINITY), result, x)


cdef inline vec vec_log1p(vec x) noexcept nogil:
    """log(1 + x); the second term restores what rounding 1 + x lost."""
    cdef vec rounded = x + 1.0
    return vec_log(rounded) + (x - (rounded - 1.0)) / rounded


cdef inline void transpose(vec* square) noexcept nogil:
    """Turn LANES vectors about their diagonal."""
    cdef vec[LANES] turned
    cdef int i, _
    for _ in range(HALVINGS):
        for i in range(LANES // 2):
            turned[i] = evens(square[2 * i], square[2 * i + 1])
            turned[i + LANES // 2] = odds(square[2 * i], square[2 * i + 1])
        for i in range(LANES):
            square[i] = turned[i]


cdef inline vec totals(vec* sums) noexcept nogil:
    """The vector of the totals of LANES vectors, which it overwrites."""
    cdef int i, level
    for level in range(HALVINGS):
        for i in range(LANES // 2):  # a constant count, so that the compiler unrolls it
            if i < LANES >> (level + 1):
                sums[i] = evens(sums[2 * i], sums[2 * i + 1]) + odds(sums[2 * i], sums[2 * i + 1])
    return sums[0]


cdef inline void fetch(const void* start, Py_ssize_t n_bytes) noexcept nogil:
    """Ask for a span of memory ahead of its use. Where it starts decides no branch."""
    cdef Py_ssize_t k = 0
    while k < n_bytes:
        prefetch(<const char*>start + k)
        k += CACHE_LINE
    prefetch(<const char*>start + n_bytes - 1)


cdef struct Lookahead:  # memory that will be wanted next, asked for a little at a time during arithmetic
    const char* next
    const char* end


cdef inline void nudge(Lookahead* ahead, int n_lines) noexcept nogil:
    cdef int line
    if ahead.next < ahead.end:
        for line in range(n_lines):
            prefetch_far(ahead.next + line * CACHE_LINE)
        ahead.next += n_lines * CACHE_LINE


cdef inline void fetch_far(const void* start, Py_ssize_t n_bytes) noexcept nogil:
    """fetch into the second cache, for a span that is wanted much later."""
    cdef const char* line = <const char*>start - <uintptr_t>start % CACHE_LINE
    while line < <const char*>start + n_bytes:
        prefetch_far(line)
        line += CACHE_LINE


cdef inline bint are_finite(const double* x, Py_ssize_t n) noexcept nogil:
    """Zero times any other number is NaN. There are four sums, since each addition waits for the last."""
    cdef vec[4] sums
    cdef Py_ssize_t k, j = 0
    for k in range(4):
        sums[k] = splat(0)
    while j + 4 * LANES <= n:
        for k in range(4):
            prefetch_far(x + j + k * LANES + 512)
            sums[k] += load(x + j + k * LANES) * 0.0
        j += 4 * LANES
    while j < n:
        sums[0] += load_first(x + j, min(<Py_ssize_t>LANES, n - j)) * 0.0
        j += LANES
    return total(sums[0] + sums[1] + sums[2] + sums[3]) == 0


cdef inline double dot(const floating* x, const double* w, Py_ssize_t n) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Py_ssize_t j = 0
    while j + 2 * LANES <= n:
        even += load(x + j) * load(w + j)
        odd += load(x + j + LANES) * load(w + j + LANES)
        j += 2 * LANES
    if j + LANES <= n:
        even += load(x + j) * load(w + j)
        j += LANES
    if j < n:
        odd += load_first(x + j, n - j) * load_first(w + j, n - j)
    return total(even + odd)


cdef inline void add_scaled(double* w, double a, const floating* x, Py_ssize_t n) noexcept nogil:
    """w += a * x."""
    cdef Py_ssize_t j = 0
    while j + LANES <= n:
        store(w + j, load(w + j) + splat(a) * load(x + j))
        j += LANES
    if j < n:
        store_first(w + j, load_first(w + j, n - j) + splat(a) * load_first(x + j, n - j), n - j)
