# Stretches of a column in Arrow's layout, taken through the Arrow C stream interface with no copy.
# Offsets and indices are checked as they are followed, since a library can hand over a damaged file's.
#
# Needs matrix/storage, simd/vectors.

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int8_t, int16_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags, n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept
    void* private_data


cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data


cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept
    const char* (*get_last_error)(ArrowArrayStream*) noexcept
    void (*release)(ArrowArrayStream*) noexcept
    void* private_data


cdef enum Format:
    UNKNOWN_FORMAT, NULLS
    BITS, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, FLOAT32, FLOAT64
    UTF8, LARGE_UTF8, UTF8_VIEWS
    POINTERS  # to the text of Python's strings
    WORDS     # any eight bytes, read as a text
    LIST, LARGE_LIST, FIXED_LIST


cdef dict ARROW_FORMATS = {
    b"n": NULLS, b"b": BITS, b"c": INT8, b"C": UINT8, b"s": INT16, b"S": UINT16, b"i": INT32, b"I": UINT32,
    b"l": INT64, b"L": UINT64, b"f": FLOAT32, b"g": FLOAT64, b"u": UTF8, b"U": LARGE_UTF8, b"vu": UTF8_VIEWS,
    b"+l": LIST, b"+L": LARGE_LIST, b"+w": FIXED_LIST,
}


cdef struct Text:
    const char* data
    Py_ssize_t size


cdef struct StringView:
    int32_t size, prefix, buffer, start  # up to INLINE_BYTES stand in the view itself, from `prefix` on


cdef enum:
    INLINE_BYTES = 12
    MOST_DIGITS = 20  # of a 64-bit integer, with its sign


cdef const char* BLANK_TEXT = b"\xff           "  # its one byte, which no UTF-8 has, is a missing value


cdef int damaged() except -1 with gil:
    raise ValueError("X has a damaged Arrow column: an offset or an index points outside its buffer.")


@cython.final
cdef class Chunk:
    """Row i is element `offset + i` of `data`: a number, an index into `inner`, or where its text lies."""

    cdef Format format
    cdef Py_ssize_t length, offset
    cdef Py_ssize_t stride      # bytes between numbers; items in a list of fixed size
    cdef const uint8_t* valid   # a bit for each element; NULL if none is missing
    cdef const char* data
    cdef const char** texts     # the buffers of text
    cdef const int64_t* text_sizes
    cdef Py_ssize_t n_texts
    cdef Chunk inner            # a dictionary, or the items of the lists
    cdef bint is_coded          # whether `inner` is a dictionary
    cdef ArrowArray imported    # which keeps the memory alive,
    cdef object owner           # or this does

    def __dealloc__(self):
        if self.imported.release:
            self.imported.release(&self.imported)

    cdef int describe(self, const ArrowSchema* schema, const ArrowArray* array) except -1:
        name = <bytes>schema.format
        self.format = ARROW_FORMATS.get(name[:2], UNKNOWN_FORMAT)
        self.length, self.offset = array.length, array.offset
        if self.format <= NULLS:
            return 0
        self.valid = <const uint8_t*>array.buffers[0] if array.null_count else NULL
        self.data = <const char*>array.buffers[1] if array.n_buffers > 1 else NULL
        self.stride = int(name[3:]) if self.format == FIXED_LIST else item_size(self.format)
        if UTF8 <= self.format <= UTF8_VIEWS:
            self.texts, self.n_texts = <const char**>array.buffers + 2, array.n_buffers - 3
            self.text_sizes = <const int64_t*>array.buffers[array.n_buffers - 1]
        self.is_coded = schema.dictionary != NULL
        if self.is_coded or self.format >= LIST:
            self.inner = Chunk.__new__(Chunk)
            if self.is_coded:
                self.inner.describe(schema.dictionary, array.dictionary)
            else:
                self.inner.describe(schema.children[0], array.children[0])
        return 0

    cdef inline bint is_null(self, Py_ssize_t i) noexcept nogil:
        return self.valid and not bit_at(self.valid, self.offset + i)

    cdef inline int64_t integer(self, Py_ssize_t i) noexcept nogil:
        cdef const char* place = self.data + (self.offset + i) * self.stride
        if self.format >= INT64:
            return (<const int64_t*>place)[0]
        if self.format == INT32:
            return (<const int32_t*>place)[0]
        if self.format == UINT32:
            return (<const uint32_t*>place)[0]
        if self.format == INT16:
            return (<const int16_t*>place)[0]
        if self.format == UINT16:
            return (<const uint16_t*>place)[0]
        if self.format == INT8:
            return (<const int8_t*>place)[0]
        if self.format == UINT8:
            return (<const uint8_t*>place)[0]
        return bit_at(<const uint8_t*>self.data, self.offset + i)

    cdef inline int64_t boundary(self, Py_ssize_t i) noexcept nogil:
        """Where the text or the list of row i starts."""
        if self.format == FIXED_LIST:
            return (self.offset + i) * self.stride
        if self.format == UTF8 or self.format == LIST:
            return (<const int32_t*>self.data)[self.offset + i]
        return (<const int64_t*>self.data)[self.offset + i]

    cdef void read_numbers(self, Py_ssize_t start, Py_ssize_t count, double* out) noexcept nogil:
        """With NaN where a value is missing."""
        cdef const char* first = self.data + (self.offset + start) * self.stride
        cdef Py_ssize_t i
        if self.format == FLOAT64:
            widen(<const double*>first, self.stride // 8, count, out)
        elif self.format == FLOAT32:
            widen(<const float*>first, self.stride // 4, count, out)
        elif self.format == UINT64:
            for i in range(count):
                out[i] = <uint64_t>self.integer(start + i)
        else:
            for i in range(count):
                out[i] = NAN if self.format == NULLS else <double>self.integer(start + i)
        if self.valid:
            blank_out(self.valid, self.offset + start, count, out)

    cdef int read_texts(self, Py_ssize_t start, Py_ssize_t count, Text* out, char* digits) except -1 nogil:
        """Integers are spelled in `digits`, which has MOST_DIGITS bytes for each."""
        cdef Py_ssize_t i, first = self.offset + start
        cdef int64_t end = self.boundary(self.length) if count and UTF8 <= self.format <= LARGE_UTF8 else 0
        cdef const StringView* views = <const StringView*>self.data + first
        if self.format == UTF8_VIEWS:
            for i in range(count):
                prefetch_far(views + i + count)
                out[i] = Text(<const char*>&views[i].prefix, <uint32_t>views[i].size)
                if out[i].size > INLINE_BYTES and not self.is_null(start + i):
                    out[i].data = self.viewed_text(views + i)
        elif count and self.format == UTF8:
            cut_texts(self.texts[0], <const int32_t*>self.data + first, count, end, out)
        elif count and self.format == LARGE_UTF8:
            cut_texts(self.texts[0], <const int64_t*>self.data + first, count, end, out)
        elif self.format == POINTERS:
            memcpy(out, <const Text*>self.data + start, count * sizeof(Text))
        else:
            for i in range(count):
                self.read_text(start + i, out + i, digits + i * MOST_DIGITS)
        if self.valid:
            for i in range(count):
                if self.is_null(start + i):
                    out[i] = Text(BLANK_TEXT, 1)
        return 0

    cdef inline const StringView* plain_views(self, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
        """Those of some rows, if the chunk has them all, as views, and none is missing. Else NULL."""
        if self.format != UTF8_VIEWS or self.valid or start + count > self.length:
            return NULL
        return <const StringView*>self.data + self.offset + start

    cdef inline const char* viewed_text(self, const StringView* view) except NULL nogil:
        if not (0 <= view.buffer < self.n_texts and view.start >= 0 and view.size > 0):
            damaged()
        if <int64_t>view.start + view.size > self.text_sizes[view.buffer]:
            damaged()
        return self.texts[view.buffer] + view.start

    cdef inline int read_text(self, Py_ssize_t i, Text* out, char* digits) except -1 nogil:
        """Of the formats that hold no text of their own."""
        cdef int64_t number
        if self.format == NULLS or self.is_null(i):
            out[0] = Text(BLANK_TEXT, 1)
        elif self.format == WORDS:
            out[0] = Text(self.data + i * self.stride, 8)
        elif self.is_coded:
            number = self.integer(i)
            if not 0 <= number < self.inner.length:
                damaged()
            self.inner.read_texts(number, 1, out, digits)
        else:
            number = self.integer(i)
            out[0] = spelled_integer(number, self.format != UINT64 and number < 0, digits)
        return 0

    cdef inline bint pads(self, Py_ssize_t i) noexcept nogil:
        """Whether INLINE_BYTES can be read from the start of each text up to row i, however short it is."""
        if self.format == UTF8 or self.format == LARGE_UTF8:
            return self.boundary(i) + INLINE_BYTES <= self.boundary(self.length)
        return self.format != POINTERS and self.format != WORDS and not self.is_coded

    cdef int find_items(self, Py_ssize_t i, Span* span) except -1 nogil:
        """Where the list of row i lies in `inner`."""
        span[0] = Span(self.boundary(i), self.boundary(i + 1))
        if not 0 <= span.start <= span.stop <= self.inner.length:
            damaged()
        return 0


cdef inline void widen(const floating* first, Py_ssize_t step, Py_ssize_t count, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = first[i * step]


cdef inline void blank_out(const uint8_t* valid, size_t first, Py_ssize_t count, double* out) noexcept nogil:
    """Write NaN where the bits from `first` on are 0. On a word of them, the compiler uses vectors."""
    cdef Py_ssize_t k, size
    cdef uint64_t word
    while count:
        size, word = min(count, 32), 0
        for k in range((first % 8 + size + 7) // 8):
            word |= <uint64_t>valid[first // 8 + k] << 8 * k
        word >>= first % 8
        for k in range(size):
            out[k] = out[k] if word >> k & 1 else NAN
        first, count, out = first + size, count - size, out + size


ctypedef fused text_offset:
    int32_t
    int64_t


cdef inline int cut_texts(
    const char* text, const text_offset* offsets, Py_ssize_t count, int64_t end, Text* out
) except -1 nogil:
    """It asks for the next block too, since the hardware cannot follow a stream for each column."""
    cdef Py_ssize_t i
    cdef bint is_broken = offsets[0] < 0 or offsets[count] > end
    for i in range(count):
        is_broken |= offsets[i + 1] < offsets[i]
    if is_broken:
        return damaged()
    cdef Py_ssize_t ahead = offsets[count] - offsets[0]
    for i in range(count):
        prefetch_far(text + offsets[i] + ahead)
        prefetch_far(offsets + i + count)
        out[i] = Text(text + offsets[i], offsets[i + 1] - offsets[i])
    return 0


cdef inline bint bit_at(const uint8_t* bits, size_t k) noexcept nogil:
    return bits[k // 8] >> (k % 8) & 1


cdef inline Py_ssize_t item_size(Format format) noexcept nogil:
    if INT8 <= format <= UINT64:
        return 1 << (format - INT8) // 2
    return 4 if format == FLOAT32 else 8


cdef inline Text spelled_integer(uint64_t bits, bint is_negative, char* digits) noexcept nogil:
    cdef Py_ssize_t first = MOST_DIGITS
    if is_negative:
        bits = 0 - bits
    while bits or first == MOST_DIGITS:
        first -= 1
        digits[first], bits = c"0" + bits % 10, bits // 10
    if is_negative:
        first -= 1
        digits[first] = c"-"
    return Text(digits + first, MOST_DIGITS - first)


cdef list import_chunks(column):
    """The chunks of anything that has `__arrow_c_stream__`."""
    capsule = column.__arrow_c_stream__()
    cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(capsule, "arrow_array_stream")
    cdef ArrowSchema schema
    cdef Chunk chunk
    chunks = []
    if stream.get_schema(stream, &schema):
        raise ValueError("X has a column that its library cannot hand over.")
    try:
        while True:
            chunk = Chunk.__new__(Chunk)
            if stream.get_next(stream, &chunk.imported):
                raise ValueError("X has a column that its library cannot hand over.")
            if not chunk.imported.release:
                return chunks
            chunk.describe(&schema, &chunk.imported)
            chunks.append(chunk)
    finally:
        schema.release(&schema)
