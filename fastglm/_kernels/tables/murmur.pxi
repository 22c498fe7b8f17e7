# MurmurHash3_x86_32 (Austin Appleby, 2011). Saved models depend on every bit of it.
#
# Needs simd/vectors, tables/arrow, tables/cells.


cdef inline uint32_t rotated(uint32_t bits, int count) noexcept nogil:
    return bits << count | bits >> (32 - count)


cdef inline uint32_t word_at(const uint8_t* byte) noexcept nogil:
    """Little-endian, as every processor that the kernels are built for is."""
    cdef uint32_t word
    memcpy(&word, byte, 4)
    return word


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
        seed = murmur_step(seed, word_at(byte))
        byte += 4
    if n_left:  # one to three bytes, some of them read twice, with no branch on their count
        word = tail[0] | tail[n_left // 2] << 8 * (n_left // 2) | tail[n_left - 1] << 8 * (n_left - 1)
        seed ^= murmur_scrambled(word)
    return murmur_end(seed, <uint32_t>text.size)


cdef inline uint32_t murmur_short_step(uint32_t state, uint32_t word, int32_t n_bytes) noexcept nogil:
    """Take in a word of which the text has `n_bytes`: four or more, a tail, or none. It has no branch."""
    cdef int32_t n_bits = 8 * min(max(n_bytes, 0), 3)
    cdef uint32_t tail = word & <uint32_t>((1 << n_bits) - 1)
    state ^= murmur_scrambled(word if n_bytes >= 4 else tail)
    return rotated(state, 13) * 5 + 0xe6546b64u if n_bytes >= 4 else state


cdef void murmur_block(const TextBlock* block, Py_ssize_t count, uint32_t seed, uint32_t* out) noexcept nogil:
    """`murmur` of each text. Short ones are laid side by side, for the compiler to hash in vectors."""
    cdef uint32_t[3][CELL_BLOCK] words
    cdef int32_t[CELL_BLOCK] sizes
    cdef const uint8_t* byte
    cdef uint32_t state
    cdef Py_ssize_t i
    cdef bint is_any_long = not block.is_padded
    if block.is_padded:
        for i in range(count):
            byte, sizes[i] = <const uint8_t*>block.texts[i].data, <int32_t>block.texts[i].size
            words[0][i], words[1][i], words[2][i] = word_at(byte), word_at(byte + 4), word_at(byte + 8)
            is_any_long |= block.texts[i].size > INLINE_BYTES
        for i in range(count):
            state = murmur_short_step(seed, words[0][i], sizes[i])
            state = murmur_short_step(state, words[1][i], sizes[i] - 4)
            out[i] = murmur_end(murmur_short_step(state, words[2][i], sizes[i] - 8), sizes[i])
    if is_any_long:
        for i in range(count):
            if block.texts[i].size > INLINE_BYTES or not block.is_padded:
                out[i] = murmur(block.texts[i], seed)


cdef inline uint32_t murmur_crossed(uint32_t first, uint32_t second) noexcept nogil:
    """The hash of the four little-endian bytes of `second`, with `first` as the seed."""
    return murmur_end(murmur_step(first, second), 4)


cdef inline uint32_t column_seed(key) except? 0:
    """From a column's name, which is x3 for the position 3."""
    cdef bytes encoded = (key if isinstance(key, str) else f"x{key}").encode("utf-8", "surrogatepass")
    return murmur(Text(encoded, len(encoded)), 0)
