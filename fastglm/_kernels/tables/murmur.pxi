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
    cdef uint32_t whole = <uint32_t>((3 - n_bytes) >> 31)  # all ones, or none
    state ^= murmur_scrambled(word & (whole | <uint32_t>((1 << n_bits) - 1)))
    return state ^ (whole & (state ^ (rotated(state, 13) * 5 + 0xe6546b64u)))


cdef inline uint32_t murmur_short(
    uint32_t a, uint32_t b, uint32_t c, int32_t size, uint32_t seed
) noexcept nogil:
    """`murmur` of a text that fits in three words."""
    seed = murmur_short_step(murmur_short_step(seed, a, size), b, size - 4)
    return murmur_end(murmur_short_step(seed, c, size - 8), size)


cdef void murmur_block(const TextBlock* block, Py_ssize_t count, uint32_t seed, uint32_t* out) noexcept nogil:
    """`murmur` of each text. Short ones are laid side by side, for the compiler to hash in vectors."""
    cdef uint32_t[3][CELL_BLOCK] words
    cdef int32_t[CELL_BLOCK] sizes
    cdef const uint8_t* byte
    cdef Py_ssize_t i
    cdef bint is_any_long = not block.is_padded
    if block.is_padded:
        for i in range(count):
            byte, sizes[i] = <const uint8_t*>block.texts[i].data, <int32_t>block.texts[i].size
            words[0][i], words[1][i], words[2][i] = word_at(byte), word_at(byte + 4), word_at(byte + 8)
            is_any_long |= block.texts[i].size > INLINE_BYTES
        for i in range(count):
            out[i] = murmur_short(words[0][i], words[1][i], words[2][i], sizes[i], seed)
    if is_any_long:
        for i in range(count):
            if block.texts[i].size > INLINE_BYTES or not block.is_padded:
                out[i] = murmur(block.texts[i], seed)


cdef enum:
    VIEWS_A_STEP = 32


cdef inline bint murmur_views(
    const StringView* views, Py_ssize_t count, uint32_t seed, uint32_t* out
) noexcept nogil:
    """Say whether any is too long for that."""
    cdef Py_ssize_t i
    cdef uint32_t longest = 0
    for i in range(count):
        out[i] = murmur_short(views[i].prefix, views[i].buffer, views[i].start, views[i].size, seed)
        longest = max(longest, <uint32_t>views[i].size)
    return longest > INLINE_BYTES


cdef int murmur_cells(
    Cells cells, Py_ssize_t start, Py_ssize_t count, uint32_t seed, uint32_t* out
) except -1 nogil:
    """`murmur` of a block of rows. Short texts that stand in Arrow's views are hashed where they lie."""
    cdef Py_ssize_t i, k = cells.chunk_of(start)
    cdef const StringView* views = (<Chunk>cells.pointers[k]).plain_views(start - cells.starts[k], count)
    cdef uint32_t longest = 0
    cdef TextBlock block
    if views and views[0].size <= INLINE_BYTES:
        for k in range(count // VIEWS_A_STEP):
            for i in range(VIEWS_A_STEP // 4):  # all at once, these would stall the processor
                prefetch_far(views + count + k * VIEWS_A_STEP + 4 * i)
            longest |= murmur_views(views + k * VIEWS_A_STEP, VIEWS_A_STEP, seed, out + k * VIEWS_A_STEP)
        k = count - count % VIEWS_A_STEP
        longest |= murmur_views(views + k, count - k, seed, out + k)
        if not longest:
            return 0
    cells.read_texts(start, count, &block)
    murmur_block(&block, count, seed, out)
    return 0


cdef inline uint32_t murmur_crossed(uint32_t first, uint32_t second) noexcept nogil:
    """The hash of the four little-endian bytes of `second`, with `first` as the seed."""
    return murmur_end(murmur_step(first, second), 4)


cdef inline uint32_t column_seed(key) except? 0:
    """From a column's name, which is x3 for the position 3."""
    cdef bytes encoded = (key if isinstance(key, str) else f"x{key}").encode("utf-8", "surrogatepass")
    return murmur(Text(encoded, len(encoded)), 0)
