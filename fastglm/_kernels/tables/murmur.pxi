# MurmurHash3_x86_32 (Austin Appleby, 2011). Saved models depend on every bit of it.
#
# Needs simd/vectors, tables/arrow.


cdef inline uint32_t rotated(uint32_t bits, int count) noexcept nogil:
    return bits << count | bits >> (32 - count)


cdef inline uint32_t murmur_scrambled(uint32_t word) noexcept nogil:
    return rotated(word * 0xcc9e2d51u, 15) * 0x1b873593u


cdef inline uint32_t murmur_step(uint32_t state, uint32_t word) noexcept nogil:
    return rotated(state ^ murmur_scrambled(word), 13) * 5 + 0xe6546b64u


cdef inline uint32_t murmur_end(uint32_t state, uint32_t size) noexcept nogil:
    state ^= size
    state = (state ^ state >> 16) * 0x85ebca6bu
    state = (state ^ state >> 13) * 0xc2b2ae35u
    return state ^ state >> 16


cdef inline uint32_t murmur(Text text, uint32_t seed) noexcept nogil:
    cdef const uint8_t* byte = <const uint8_t*>text.data
    cdef const uint8_t* tail = byte + (text.size & ~3)
    cdef Py_ssize_t n_left = text.size & 3
    cdef uint32_t word
    while byte < tail:
        seed = murmur_step(seed, byte[0] | byte[1] << 8 | byte[2] << 16 | <uint32_t>byte[3] << 24)
        byte += 4
    if n_left:  # one to three bytes, some of them read twice, with no branch on their count
        word = tail[0] | tail[n_left // 2] << 8 * (n_left // 2) | tail[n_left - 1] << 8 * (n_left - 1)
        seed ^= murmur_scrambled(word)
    return murmur_end(seed, <uint32_t>text.size)


cdef inline uint32_t murmur_crossed(uint32_t first, uint32_t second) noexcept nogil:
    """The hash of the four little-endian bytes of `second`, with `first` as the seed."""
    return murmur_end(murmur_step(first, second), 4)


cdef inline uint32_t column_seed(key) except? 0:
    """From a column's name, which is x3 for the position 3."""
    cdef bytes encoded = (key if isinstance(key, str) else f"x{key}").encode("utf-8", "surrogatepass")
    return murmur(Text(encoded, len(encoded)), 0)
