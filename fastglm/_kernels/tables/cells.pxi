# A column of a frame, whatever library it comes from, read a block at a time as numbers or as texts.
#
# Needs matrix/storage, simd/vectors, tables/arrow.

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.unicode cimport PyUnicode_AsUTF8AndSize

import numpy as np

cdef enum:
    CELL_BLOCK = 128  # rows, so that what is read or written for all columns stays in the first cache


cdef dict NUMPY_FORMATS = {
    np.dtype(name): format
    for name, format in zip("i1 u1 i2 u2 i4 u4 i8 u8 f4 f8".split(), range(INT8, FLOAT64 + 1))
}


cdef struct TextBlock:
    Text[CELL_BLOCK] texts
    char[CELL_BLOCK * MOST_DIGITS + INLINE_BYTES] digits
    bint is_padded  # see `Chunk.pads`


@cython.final
cdef class Cells:
    """Chunks of one type, end to end."""

    cdef list chunks
    cdef Chunk first
    cdef void** pointers  # to the chunks, for use without the GIL
    cdef Py_ssize_t* starts
    cdef Py_ssize_t n_chunks
    cdef readonly Py_ssize_t n_rows

    def __cinit__(self, list chunks not None):
        cdef Chunk chunk
        cdef Py_ssize_t k
        self.chunks, self.first, self.n_chunks = chunks, <Chunk?>chunks[0], len(chunks)
        self.pointers = <void**>calloc(self.n_chunks, sizeof(void*))
        self.starts = <Py_ssize_t*>calloc(self.n_chunks, sizeof(Py_ssize_t))
        if not (self.pointers and self.starts):
            raise MemoryError(f"no memory for {self.n_chunks} chunks")
        for k, chunk in enumerate(chunks):
            self.pointers[k], self.starts[k] = <void*>chunk, self.n_rows
            self.n_rows += chunk.length

    def __dealloc__(self):
        free(self.pointers)
        free(self.starts)

    @staticmethod
    def of_arrow(column):
        return Cells(import_chunks(column) or [Chunk.__new__(Chunk)])

    @staticmethod
    def of_array(array, missing=None, *, bint as_words=False):
        """Aligned numbers, and which are `missing`. `as_words` reads the eight bytes of each as a text."""
        cdef Chunk chunk = array_chunk(array, missing)
        if as_words and array.itemsize == 8:
            chunk.format = WORDS
        return Cells([chunk])

    @staticmethod
    def of_codes(codes, Cells dictionary not None):
        """Integers that stand for the cells of one chunk, or else None. A negative one is missing."""
        if dictionary.n_chunks > 1:
            return None
        cdef Chunk chunk = array_chunk(codes, codes < 0)
        chunk.inner, chunk.is_coded = dictionary.first, True
        return Cells([chunk])

    @staticmethod
    def of_lists(const int64_t[::1] starts, Cells items not None, missing):
        """Row i is the items of one chunk from `starts[i]` to `starts[i + 1]`."""
        cdef Chunk chunk = array_chunk(starts.base, missing)
        chunk.format, chunk.length, chunk.inner = LARGE_LIST, starts.shape[0] - 1, items.first
        return Cells([chunk])

    @staticmethod
    def of_strings(values):
        """Python's strings, with None or NaN for a missing one. None if there is anything else."""
        cdef Chunk chunk = Chunk.__new__(Chunk)
        cdef tuple held = tuple(values)
        cdef Scratch memory = Scratch(2 * len(held))
        cdef Text* texts = <Text*>memory.data
        cdef Py_ssize_t i
        encoded = []
        for i, value in enumerate(held):
            if isinstance(value, str):
                texts[i] = text_of(value, encoded)
            elif is_blank(value):
                texts[i] = Text(BLANK_TEXT, 1)
            else:
                return None
        chunk.format, chunk.length, chunk.data = POINTERS, len(held), <const char*>texts
        chunk.owner = held, memory, encoded
        return Cells([chunk])

    @property
    def kind(self):
        """"blank", "flags", "integers", "floats", "text", "lists" (of texts or integers) or "other"."""
        return kind_of(self.first)

    @property
    def is_coded(self):
        return self.first.is_coded

    cdef inline Py_ssize_t chunk_of(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t middle, low = 0, high = self.n_chunks
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.starts[middle] <= row else (low, middle)
        return low

    cdef inline Py_ssize_t chunk_end(self, Py_ssize_t k) noexcept nogil:
        return self.starts[k] + (<Chunk>self.pointers[k]).length

    cdef void read_numbers(self, Py_ssize_t start, Py_ssize_t count, double* out) noexcept nogil:
        cdef Py_ssize_t k, n, done = 0
        while done < count:
            k = self.chunk_of(start + done)
            n = min(count - done, self.chunk_end(k) - start - done)
            (<Chunk>self.pointers[k]).read_numbers(start + done - self.starts[k], n, out + done)
            done += n

    cdef int read_texts(self, Py_ssize_t start, Py_ssize_t count, TextBlock* out) except -1 nogil:
        cdef Py_ssize_t k, n, done = 0
        out.is_padded = True
        while done < count:
            k = self.chunk_of(start + done)
            n = min(count - done, self.chunk_end(k) - start - done)
            out.is_padded &= (<Chunk>self.pointers[k]).pads(start + done - self.starts[k] + n - 1)
            (<Chunk>self.pointers[k]).read_texts(
                start + done - self.starts[k], n, out.texts + done, out.digits + done * MOST_DIGITS
            )
            done += n
        return 0

    cdef int expect(self, tuple kinds, Py_ssize_t start, Py_ssize_t stop) except -1:
        if kind_of(self.first) not in kinds or not 0 <= start <= stop <= self.n_rows:
            raise ValueError(f"expected {stop} cells of the kinds {kinds}")
        return 0

    cdef int expect_numbers(self, Py_ssize_t start, Py_ssize_t stop) except -1:
        kinds = () if self.first.is_coded else ("floats", "integers", "flags", "blank")
        return self.expect(kinds, start, stop)

    cdef int expect_texts(self, Py_ssize_t start, Py_ssize_t stop) except -1:
        return self.expect(("text", "integers", "blank"), start, stop)

    def has_blanks(self):
        """Whether a column of numbers has a null or a NaN."""
        cdef double[CELL_BLOCK] block
        cdef Py_ssize_t i, count, start = 0
        cdef bint found = False
        self.expect_numbers(0, self.n_rows)
        with nogil:
            while start < self.n_rows and not found:
                count = min(<Py_ssize_t>CELL_BLOCK, self.n_rows - start)
                self.read_numbers(start, count, block)
                for i in range(count):
                    found |= block[i] != block[i]
                start += count
        return found

    def in_place(self):
        """The floats as an array that shares their memory, or None if they do not lie so."""
        cdef Chunk chunk = self.first
        if self.n_chunks > 1 or chunk.valid or not FLOAT32 <= chunk.format <= FLOAT64:
            return None
        if not chunk.imported.release:
            return chunk.owner[0]
        return None if <uintptr_t>chunk.data % chunk.stride else np.frombuffer(self, self.dtype)

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Chunk chunk = self.first
        if not (chunk.imported.release and FLOAT32 <= chunk.format <= FLOAT64):
            raise BufferError("expected floats from Arrow")
        cdef char* data = <char*>chunk.data + chunk.offset * chunk.stride
        PyBuffer_FillInfo(view, self, data, chunk.length * chunk.stride, True, flags)

    @property
    def dtype(self):
        """The narrower float type that holds the numbers exactly, or as well as any."""
        return np.float32 if self.first.format <= UINT16 or self.first.format == FLOAT32 else np.float64

    def write_numbers(self, out, double blank, Py_ssize_t start, Py_ssize_t stop):
        """Write the numbers of some rows, with `blank` for those that have none."""
        cdef Layout layout = layout_of(out)
        cdef double[CELL_BLOCK] block
        cdef Py_ssize_t i, count
        cdef float* narrow = <float*>layout.strip.data
        cdef double* wide = <double*>layout.strip.data
        self.expect_numbers(start, stop)
        if not (stop <= layout.length and layout.strip.stride == (4 if layout.strip.narrow else 8)):
            raise ValueError(f"expected room for {stop} floats")
        with nogil:
            while start < stop:
                count = min(<Py_ssize_t>CELL_BLOCK, stop - start)
                self.read_numbers(start, count, block)
                for i in range(count):
                    block[i] = block[i] if block[i] == block[i] else blank
                if layout.strip.narrow:
                    for i in range(count):
                        narrow[start + i] = <float>block[i]
                else:
                    memcpy(wide + start, block, count * sizeof(double))
                start += count


cdef str kind_of(Chunk chunk):
    if chunk.is_coded:
        return kind_of(chunk.inner) if kind_of(chunk.inner) in ("text", "integers") else "other"
    if chunk.format >= LIST:
        return "lists" if kind_of(chunk.inner) in ("text", "integers", "blank") else "other"
    if chunk.format >= UTF8:
        return "text"
    if chunk.format >= INT8:
        return "floats" if chunk.format >= FLOAT32 else "integers"
    return "flags" if chunk.format == BITS else "blank" if chunk.format == NULLS else "other"


cdef Chunk array_chunk(array, missing):
    cdef Chunk chunk = Chunk.__new__(Chunk)
    cdef Layout layout = layout_of(array)
    chunk.format = NUMPY_FORMATS[array.dtype]
    chunk.data, chunk.stride, chunk.length = layout.strip.data, layout.strip.stride, layout.length
    bits = None if missing is None or not missing.any() else np.packbits(~missing, bitorder="little")
    if bits is not None:
        chunk.valid = <const uint8_t*>layout_of(bits).strip.data
    chunk.owner = array, bits
    return chunk


cdef inline bint is_blank(value) except -1:
    return value is None or (isinstance(value, float) and <double>value != <double>value)


cdef inline Text text_of(value, list encoded) except *:
    """A string in UTF-8. Half of a surrogate pair has none, so it gets a copy, which `encoded` keeps."""
    cdef Text text
    try:
        text.data = PyUnicode_AsUTF8AndSize(value, &text.size)
    except UnicodeEncodeError:
        encoded.append(str.encode(value, "utf-8", "surrogatepass"))
        text = Text(<bytes>encoded[len(encoded) - 1], len(<bytes>encoded[len(encoded) - 1]))
    return text
