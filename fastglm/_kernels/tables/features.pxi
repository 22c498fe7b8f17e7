# The sparse part of a frame's design. Each feature adds its entries to a block of rows in turn.
#
# Needs simd/vectors, matrix/storage, matrix/scans, tables/arrow, tables/cells, tables/murmur.

cpdef enum:
    MOST_CROSSED = 8  # columns in one hashed feature


cdef struct RowBlock:
    Py_ssize_t start, count    # of the table's rows
    int64_t[CELL_BLOCK] ends   # of the entries so far in each row
    int32_t* indices           # NULL if the entries are only being counted
    float* narrow              # the values, which start as ones; NULL if they are `wide`
    double* wide


cdef inline Py_ssize_t append_entry(RowBlock* block, Py_ssize_t i, int32_t column) noexcept nogil:
    cdef Py_ssize_t k = block.ends[i]
    block.ends[i] = k + 1
    block.indices[k] = column
    return k


cdef inline void set_value(RowBlock* block, Py_ssize_t k, double value) noexcept nogil:
    if block.narrow:
        block.narrow[k] = <float>value
    else:
        block.wide[k] = value


cdef class Placed:
    """Something that writes a term's columns: `reserved` from `first` on, and any others from `later` on."""

    cdef int32_t first, reserved, later

    def place(self, int32_t first, int32_t reserved, int32_t later):
        self.first, self.reserved, self.later = first, reserved, later

    @cython.final
    cdef inline int32_t placed(self, int32_t column) noexcept nogil:
        return column + (self.first if column < self.reserved else self.later - self.reserved)


cdef class Feature(Placed):
    """Entries in a term's first `width` columns. Unless it `is_ragged`, each row gets one."""

    cdef int32_t width
    cdef readonly bint is_ragged, is_weighted
    cdef Py_ssize_t n_rows

    cdef int write(self, RowBlock* block) except -1 nogil:
        return 0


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

    cdef int write(self, RowBlock* block) except -1 nogil:
        cdef Strip codes = self.codes
        cdef Py_ssize_t i, k, code, last = self.last
        cdef int32_t column, highest = 0
        cdef double value
        for i in range(block.count):
            code = code_at(&codes, block.start + i, last)
            column = self.table[code] if self.table else code if code < last else -1
            k = append_entry(block, i, self.placed(max(column, ~column)))
            highest = max(highest, column, ~column)
            value = column >= 0
            if self.is_weighted:
                value *= self.values[block.start + i] if self.values else 1
                value *= self.scales[code] if self.scales else 1
            set_value(block, k, value)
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

    cdef int write(self, RowBlock* block) except -1 nogil:
        cdef double[CELL_BLOCK] numbers
        cdef int32_t column = self.first + self.column
        cdef Py_ssize_t i
        self.cells.read_numbers(block.start, block.count, numbers)
        for i in range(block.count):
            set_value(block, append_entry(block, i, column), numbers[i] != numbers[i])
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

    cdef int write(self, RowBlock* block) except -1 nogil:
        cdef TextBlock read
        cdef uint32_t[CELL_BLOCK] hashes
        cdef uint32_t seed, mask = self.width - 1
        cdef int32_t first = self.first
        cdef Py_ssize_t i, c, count = block.count
        if self.is_ragged:
            for i in range(count):
                self.write_crossed(block, i, 0, 0)
            return 0
        for c in range(self.n_columns):
            (<Cells>self.columns[c]).read_texts(block.start, count, &read)
            seed = self.seeds[c]
            if c == 0:
                for i in range(count):
                    hashes[i] = murmur(read.texts[i], seed)
            else:
                for i in range(count):
                    hashes[i] = murmur_crossed(hashes[i], murmur(read.texts[i], seed))
        for i in range(count):
            append_entry(block, i, first + (hashes[i] & mask))
        return 0

    cdef int write_crossed(self, RowBlock* block, Py_ssize_t i, Py_ssize_t c, uint32_t head) except -1 nogil:
        """Cross `head`, the hash of the columns before c, with each token that row i has in column c."""
        cdef Py_ssize_t k = (<Cells>self.columns[c]).chunk_of(block.start + i)
        cdef Py_ssize_t row = block.start + i - (<Cells>self.columns[c]).starts[k]
        cdef void* chunk = (<Cells>self.columns[c]).pointers[k]
        cdef Span span = Span(row, row + 1)
        cdef Text text
        cdef char[MOST_DIGITS] digits
        cdef uint32_t hash
        cdef bint is_last = c + 1 == self.n_columns
        if (<Chunk>chunk).format >= LIST and not (<Chunk>chunk).is_null(row):
            (<Chunk>chunk).find_items(row, &span)
            chunk = <void*>(<Chunk>chunk).inner
        if is_last and not block.indices:
            block.ends[i] += span.stop - span.start
            return 0
        for k in range(span.start, span.stop):
            (<Chunk>chunk).read_texts(k, 1, &text, digits)
            hash = murmur(text, self.seeds[c])
            hash = murmur_crossed(head, hash) if c else hash
            if is_last:
                append_entry(block, i, self.first + (hash & (self.width - 1)))
            else:
                self.write_crossed(block, i, c + 1, hash)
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
        self.held = tuple(features)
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

    def count(self, int64_t[::1] counts, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop):
        """Write the number of entries in each row."""
        cdef RowBlock block
        cdef Py_ssize_t i, f
        self.check(origin, start, stop, counts.shape[0])
        block.indices = NULL
        with nogil:
            while start < stop:
                block.start, block.count = origin + start, min(<Py_ssize_t>CELL_BLOCK, stop - start)
                for i in range(block.count):
                    block.ends[i] = self.n_plain
                for f in range(self.n_features):
                    if (<Feature>self.features[f]).is_ragged:
                        (<Feature>self.features[f]).write(&block)
                memcpy(&counts[start], block.ends, block.count * sizeof(int64_t))
                start += block.count

    def write(self, values, indices, starts, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop):
        """Write the values and int32 indices of each row, at the `starts` that `count` has led to."""
        cdef Strip value = layout_of(values).strip, bounds = layout_of(starts).strip
        cdef RowBlock block
        cdef Py_ssize_t i, f, first, n
        self.check(origin, start, stop, len(starts) - 1)
        block.indices = <int32_t*>layout_of(indices).strip.data
        block.narrow, block.wide = <float*>value.data if value.narrow else NULL, <double*>value.data
        with nogil:
            while start < stop:
                block.start, block.count = origin + start, min(<Py_ssize_t>CELL_BLOCK, stop - start)
                for i in range(block.count):
                    block.ends[i] = index_at(&bounds, start + i)
                first, n = block.ends[0], index_at(&bounds, start + block.count) - block.ends[0]
                if value.narrow:
                    fill_with_ones(<float*>value.data + first, n)
                else:
                    fill_with_ones(<double*>value.data + first, n)
                for f in range(self.n_features):
                    (<Feature>self.features[f]).write(&block)
                start += block.count


cdef inline void fill_with_ones(floating* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(count):
        values[k] = 1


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
