# The sparse part of a frame's design. Each feature gives its entries for a block of rows, and they are
# spread into the rows. Tokens, whose number varies, come last in each row.
#
# Needs matrix/scans, matrix/storage, simd/vectors, tables/arrow, tables/cells, tables/murmur.

cpdef enum:
    MOST_CROSSED = 8  # columns in one hashed feature


cdef struct EntryBlock:  # one entry for each row of a block
    Py_ssize_t start, count      # of the table's rows
    int32_t[CELL_BLOCK] columns  # ~j is a zero in column j
    double[CELL_BLOCK] values    # only if the feature is weighted


cdef struct TokenRun:  # where a row's tokens go
    int32_t* indices  # NULL if they are only being counted
    Py_ssize_t count


cdef class Placed:
    """Something that writes a term's columns: `reserved` from `first` on, and any others from `later` on."""

    cdef int32_t first, reserved, later

    def place(self, int32_t first, int32_t reserved, int32_t later):
        self.first, self.reserved, self.later = first, reserved, later

    @cython.final
    cdef inline int32_t placed(self, int32_t column) noexcept nogil:
        return column + (self.first if column < self.reserved else self.later - self.reserved)


cdef class Feature(Placed):
    """Entries in a term's first `width` columns. Each row gets one, unless it `is_ragged`."""

    cdef int32_t width
    cdef readonly bint is_ragged, is_weighted
    cdef Py_ssize_t n_rows

    cdef int read(self, EntryBlock* block) except -1 nogil:
        return 0


ctypedef fused level_code:
    int8_t
    int16_t
    int32_t
    int64_t


cdef inline void clip_codes(
    const level_code* codes, Py_ssize_t n, uint32_t last, int32_t* out
) noexcept nogil:
    """A negative code, or one that is too high, becomes `last`."""
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = min(<uint32_t>codes[i], last)


@cython.final
cdef class CodedFeature(Feature):
    """See `Entries`. With no table, the codes are the columns."""

    cdef Strip codes
    cdef const int32_t* table
    cdef Py_ssize_t last
    cdef const double* values
    cdef const double* scales
    cdef object arrays

    def __cinit__(self, int32_t width, codes, table, values, scales):
        cdef Layout layout = layout_of(codes)
        self.arrays, self.width = (codes, table, values, scales), width
        self.codes, self.n_rows, self.last = layout.strip, layout.length, width
        if table is not None:
            self.table, self.last = <const int32_t*>layout_of(table).strip.data, len(table) - 1
        self.values, self.scales = numbers_of(values, self.n_rows), numbers_of(scales, self.last + 1)
        self.is_weighted = self.values or self.scales
        if self.last < 0:
            raise ValueError("expected a table with a column for each code")

    cdef int read(self, EntryBlock* block) except -1 nogil:
        cdef int32_t[CELL_BLOCK] codes
        cdef const char* source = self.codes.data + block.start * self.codes.stride
        cdef const int32_t* table = self.table
        cdef Py_ssize_t i, count = block.count
        cdef int32_t column, sign, highest = 0, last = self.last
        cdef int32_t first = self.first, reserved = self.reserved, shift = self.later - reserved
        if self.codes.stride == 1:
            clip_codes(<const int8_t*>source, count, last, codes)
        elif self.codes.stride == 2:
            clip_codes(<const int16_t*>source, count, last, codes)
        elif self.codes.stride == 4:
            clip_codes(<const int32_t*>source, count, last, codes)
        else:
            clip_codes(<const int64_t*>source, count, last, codes)
        if table:
            for i in range(count):
                block.columns[i] = table[codes[i]]
        else:
            for i in range(count):
                block.columns[i] = codes[i] if codes[i] < last else -1
        for i in range(count):
            sign = block.columns[i] >> 31  # all ones for a zero, so that `^ sign` is `~` or nothing
            column = block.columns[i] ^ sign
            block.columns[i] = (column + (first if column < reserved else shift)) ^ sign
            highest = max(highest, column)
        if self.is_weighted:
            for i in range(count):
                block.values[i] = self.values[block.start + i] if self.values else 1
                block.values[i] *= self.scales[codes[i]] if self.scales else 1
        if highest >= self.width:
            with gil:
                raise ValueError("A term has made a column that it does not have.")
        return 0


@cython.final
cdef class BlankFeature(Feature):
    """1 where a number is missing, in one of the columns."""

    cdef Cells cells
    cdef int32_t column

    def __cinit__(self, Cells cells not None, int32_t column):
        cells.expect_numbers(0, cells.n_rows)
        self.cells, self.n_rows, self.column, self.width = cells, cells.n_rows, column, column + 1

    cdef int read(self, EntryBlock* block) except -1 nogil:
        cdef int32_t column = self.first + self.column
        cdef Py_ssize_t i
        self.cells.read_numbers(block.start, block.count, block.values)
        for i in range(block.count):
            block.columns[i] = ~column if block.values[i] == block.values[i] else column
        return 0


@cython.final
cdef class HashedFeature(Feature):
    """The hash of a column's text, or of several columns' crossed. A list gives an entry for each token."""

    cdef tuple held
    cdef void* columns[MOST_CROSSED]
    cdef uint32_t[MOST_CROSSED] seeds
    cdef Py_ssize_t n_columns

    def __cinit__(self, int bits, keys, columns):
        cdef Cells cells
        cdef Py_ssize_t c
        self.held = tuple(columns)
        self.n_columns, self.n_rows, self.width = len(self.held), self.held[0].n_rows, 1 << bits
        if self.n_columns > MOST_CROSSED:
            raise ValueError(f"A hashed cross takes at most {MOST_CROSSED} columns.")
        for c in range(self.n_columns):
            cells = <Cells?>self.held[c]
            cells.expect(("text", "integers", "blank", "lists"), 0, self.n_rows)
            self.columns[c], self.seeds[c] = <void*>cells, column_seed(keys[c])
            self.is_ragged |= cells.first.format >= LIST

    cdef int read(self, EntryBlock* block) except -1 nogil:
        cdef uint32_t[CELL_BLOCK] hashes, own
        cdef uint32_t mask = self.width - 1
        cdef int32_t first = self.first
        cdef Py_ssize_t i, c, start = block.start, count = block.count
        for c in range(self.n_columns):
            murmur_cells(<Cells>self.columns[c], start, count, self.seeds[c], &own[0] if c else &hashes[0])
            if c:
                for i in range(count):
                    hashes[i] = murmur_crossed(hashes[i], own[i])
        for i in range(count):
            block.columns[i] = first + (hashes[i] & mask)
        return 0

    cdef int add_tokens(self, TokenRun* run, Py_ssize_t i, Py_ssize_t c, uint32_t head) except -1 nogil:
        """Cross `head`, the hash of the columns before c, with each token that row i has in column c."""
        cdef Py_ssize_t k = (<Cells>self.columns[c]).chunk_of(i)
        cdef Py_ssize_t row = i - (<Cells>self.columns[c]).starts[k]
        cdef void* chunk = (<Cells>self.columns[c]).pointers[k]
        cdef Span span = Span(row, row + 1)
        cdef Text text
        cdef char[MOST_DIGITS] digits
        cdef uint32_t hash
        cdef bint is_last = c + 1 == self.n_columns
        if (<Chunk>chunk).format >= LIST and not (<Chunk>chunk).is_null(row):
            (<Chunk>chunk).find_items(row, &span)
            chunk = <void*>(<Chunk>chunk).inner
        if is_last and not run.indices:
            run.count += span.stop - span.start
            return 0
        for k in range(span.start, span.stop):
            (<Chunk>chunk).read_texts(k, 1, &text, digits)
            hash = murmur(text, self.seeds[c])
            hash = murmur_crossed(head, hash) if c else hash
            if is_last:
                run.indices[run.count] = self.first + (hash & (self.width - 1))
                run.count += 1
            else:
                self.add_tokens(run, i, c + 1, hash)
        return 0


@cython.final
cdef class RowWriter:
    """Writes the CSR arrays of any range of a table's rows, whose first is row `origin`."""

    cdef tuple held
    cdef Scratch memory
    cdef void** features
    cdef Py_ssize_t n_features, n_rows, n_plain
    cdef readonly bint is_ragged, is_weighted

    def __cinit__(self, features, Py_ssize_t n_rows):
        cdef Feature feature
        cdef Py_ssize_t f
        self.held = tuple([x for x in features if not x.is_ragged] + [x for x in features if x.is_ragged])
        self.n_features, self.n_rows, self.memory = len(self.held), n_rows, Scratch(len(self.held))
        self.features = <void**>self.memory.data
        for f in range(self.n_features):
            feature = <Feature?>self.held[f]
            if feature.n_rows != n_rows:
                raise ValueError(f"A term has made {feature.n_rows} rows of {n_rows}.")
            self.features[f] = <void*>feature
            self.n_plain += not feature.is_ragged
            self.is_weighted |= feature.is_weighted
        self.is_ragged = self.n_plain < self.n_features

    cdef int check(self, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t room) except -1:
        if not (0 <= origin and 0 <= start <= stop <= min(room, self.n_rows - origin)):
            raise ValueError(f"The table has no rows from {origin + start} to {origin + stop}.")
        return 0

    cdef Py_ssize_t add_tokens(self, Py_ssize_t row, int32_t* indices) except -1 nogil:
        cdef TokenRun run = TokenRun(indices, 0)
        cdef Py_ssize_t f
        for f in range(self.n_plain, self.n_features):
            (<HashedFeature>self.features[f]).add_tokens(&run, row, 0, 0)
        return run.count

    def count(self, int64_t[::1] counts, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop):
        """Write the number of entries in each row."""
        cdef Py_ssize_t i
        self.check(origin, start, stop, counts.shape[0])
        with nogil:
            for i in range(start, stop):
                counts[i] = self.n_plain + self.add_tokens(origin + i, NULL)

    def write(self, values, indices, starts, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop):
        """Write the values and int32 indices of each row, at the `starts` that `count` has led to."""
        cdef Strip value = layout_of(values).strip, bounds = layout_of(starts).strip
        cdef int32_t* index = <int32_t*>layout_of(indices).strip.data
        cdef int64_t[CELL_BLOCK + 1] firsts
        cdef Py_ssize_t i, count
        self.check(origin, start, stop, len(starts) - 1)
        with nogil:
            while start < stop:
                count = min(<Py_ssize_t>CELL_BLOCK, stop - start)
                for i in range(count + 1):
                    firsts[i] = index_at(&bounds, start + i)
                if value.narrow:
                    write_entries(self, origin + start, count, firsts, index, <float*>value.data)
                else:
                    write_entries(self, origin + start, count, firsts, index, <double*>value.data)
                start += count


cdef int write_entries(
    RowWriter writer, Py_ssize_t row, Py_ssize_t n, const int64_t* firsts, int32_t* indices, floating* values
) except -1 nogil:
    """Of n rows. The indices keep their signs at first, so that one straight loop can set the values."""
    cdef EntryBlock block
    cdef Py_ssize_t i, k, f
    block.start, block.count = row, n
    for f in range(writer.n_plain):
        (<Feature>writer.features[f]).read(&block)
        for i in range(n):
            indices[firsts[i] + f] = block.columns[i]
        if (<Feature>writer.features[f]).is_weighted:
            for i in range(n):
                values[firsts[i] + f] = block.values[i]
        elif writer.is_weighted:
            for i in range(n):
                values[firsts[i] + f] = 1
    if writer.is_ragged:
        for i in range(n):
            writer.add_tokens(row + i, indices + firsts[i] + writer.n_plain)
            for k in range(firsts[i] + writer.n_plain, firsts[i + 1]):
                values[k] = 1
    if writer.is_weighted:
        for k in range(firsts[0], firsts[n]):
            values[k], indices[k] = values[k] * (indices[k] >= 0), max(indices[k], ~indices[k])
    else:
        for k in range(firsts[0], firsts[n]):
            values[k], indices[k] = indices[k] >= 0, max(indices[k], ~indices[k])
    return 0


def fingerprints(Cells cells not None):
    """The hash of each text, or of each token followed by where each list ends."""
    cdef Py_ssize_t n_rows = cells.n_rows
    writer = RowWriter([HashedFeature(30, [""], [cells])], n_rows)
    starts = np.zeros(n_rows + 1, np.int64)
    writer.count(starts[1:], 0, 0, n_rows)
    size = starts.cumsum(out=starts)[n_rows]
    hashes = np.empty(size, np.int32)
    writer.write(np.empty(size, np.float32), hashes, starts, 0, 0, n_rows)
    return np.concatenate([hashes, starts]) if writer.is_ragged else hashes
