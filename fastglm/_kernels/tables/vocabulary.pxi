# A hash table from texts to numbers, which is only ever added to. Texts are looked up a block at a time, so
# that the waits for memory overlap.
#
# Needs simd/vectors, tables/arrow, tables/cells, tables/murmur.

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport INT32_MAX, UINT32_MAX
from libc.string cimport memcmp

cpdef enum:
    NO_COLUMN = -1
    UNSEEN = -2
    REFUSED = -3  # a blank, where none is allowed


cdef uint32_t TABLE_SEED = hash("fastglm") % 2**32  # as unforeseeable as Python's own hashes


cdef struct Bucket:
    uint32_t hash
    uint32_t record  # where it starts, in words; 0 if the bucket is empty


cdef struct WordRecord:  # the text follows it
    int32_t number
    uint32_t size


cdef inline Py_ssize_t record_words(Py_ssize_t size) noexcept nogil:
    return (sizeof(WordRecord) + size + 3) // 4


@cython.final
cdef class HashTable:
    """Memory of a fixed size. A reader that holds it is safe while another thread outgrows it."""

    cdef Scratch bucket_memory, word_memory
    cdef Bucket* buckets
    cdef uint32_t* words
    cdef size_t mask, room
    cdef size_t count, n_words  # in use; the first word never is

    def __cinit__(self, size_t n_buckets, size_t room):
        if room > UINT32_MAX:
            raise ValueError("The distinct texts of a column take over 8 GiB. Hash them instead.")
        self.bucket_memory, self.word_memory = Scratch(n_buckets), Scratch(room // 2 + 1)
        self.buckets, self.words = <Bucket*>self.bucket_memory.data, <uint32_t*>self.word_memory.data
        self.mask, self.room, self.n_words = n_buckets - 1, room, 1

    cdef inline bint has_room(self, Py_ssize_t size) noexcept nogil:
        return 2 * self.count < self.mask and self.n_words + record_words(size) <= self.room

    cdef inline Bucket* bucket_of(self, Text text, uint32_t hash) noexcept nogil:
        """The one that holds the text, or else the empty one where it would go."""
        cdef size_t place = hash
        cdef Bucket* bucket
        cdef const WordRecord* record
        while True:
            bucket, place = self.buckets + (place & self.mask), place + 1
            if not bucket.record:
                return bucket
            record = <const WordRecord*>(self.words + bucket.record)
            if bucket.hash == hash and record.size == text.size:
                if not memcmp(record + 1, text.data, text.size):
                    return bucket

    cdef inline int32_t number_of(self, Text text, uint32_t hash, int32_t limit) noexcept nogil:
        cdef uint32_t record = self.bucket_of(text, hash).record
        cdef int32_t number = (<const WordRecord*>(self.words + record)).number
        return number if record and number < limit else UNSEEN

    cdef void find(
        self, const TextBlock* block, Py_ssize_t count, int32_t limit, int32_t* out
    ) noexcept nogil:
        cdef uint32_t[CELL_BLOCK] hashes
        cdef Py_ssize_t i
        murmur_block(block, count, TABLE_SEED, hashes)
        for i in range(count):
            prefetch(self.buckets + (hashes[i] & self.mask))
        for i in range(count):
            prefetch(self.words + self.buckets[hashes[i] & self.mask].record)
        for i in range(count):
            out[i] = self.number_of(block.texts[i], hashes[i], limit)

    cdef inline int32_t enter(self, Text text, int32_t number) noexcept nogil:
        """The number that the text has, or else gets. There must be room."""
        cdef uint32_t hash = murmur(text, TABLE_SEED)
        cdef Bucket* bucket = self.bucket_of(text, hash)
        cdef WordRecord* record = <WordRecord*>(self.words + self.n_words)
        if not bucket.record:
            record[0] = WordRecord(number, text.size)
            memcpy(record + 1, text.data, text.size)
            bucket[0] = Bucket(hash, self.n_words)
            self.count, self.n_words = self.count + 1, self.n_words + record_words(text.size)
        return (<const WordRecord*>(self.words + bucket.record)).number

    cdef HashTable larger(self, Py_ssize_t size):
        """A copy with room for twice as much, and a text of this size."""
        cdef size_t k, place, n_buckets = (self.mask + 1) * (1 + (4 * self.count > self.mask))
        cdef HashTable table = HashTable(n_buckets, max(self.room, 2 * self.n_words + record_words(size)))
        memcpy(table.words, self.words, 4 * self.n_words)
        table.count, table.n_words = self.count, self.n_words
        for k in range(self.mask + 1):
            if self.buckets[k].record:
                place = self.buckets[k].hash
                while table.buckets[place & table.mask].record:
                    place += 1
                table.buckets[place & table.mask] = self.buckets[k]
        return table


cdef inline bint has_unseen(const int32_t* numbers, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef int found = 0
    for i in range(count):
        found |= numbers[i] == UNSEEN
    return found


@cython.final
cdef class Vocabulary:
    """A number for each text, and for a blank. Those from a `limit` on count as UNSEEN."""

    cdef HashTable table
    cdef bint is_growing

    def __cinit__(self):
        self.table = HashTable(64, 256)

    def __len__(self):
        return self.table.count

    cdef int32_t enter(self, Text text, int32_t number) except? -4 nogil:
        if not self.table.has_room(text.size):
            with gil:
                self.table = self.table.larger(text.size)
        return self.table.enter(text, number)

    cdef int start_growing(self) except -1:
        if self.is_growing:
            raise RuntimeError("Two threads are training one model.")
        self.is_growing = True
        return 0

    def assign(self, Cells cells not None, const int32_t[::1] numbers):
        """Give each of the cells its number."""
        cdef TextBlock block
        cdef Py_ssize_t i, n = numbers.shape[0]
        cells.expect_texts(0, n)
        self.start_growing()
        try:
            for i in range(n):
                if i % CELL_BLOCK == 0:
                    cells.read_texts(i, min(<Py_ssize_t>CELL_BLOCK, n - i), &block)
                self.enter(block.texts[i % CELL_BLOCK], numbers[i])
        finally:
            self.is_growing = False

    def find(self, Cells cells not None, int32_t limit, int32_t[::1] out, Py_ssize_t start, Py_ssize_t stop):
        """Write the numbers of some rows."""
        cdef HashTable table = self.table
        cdef TextBlock block
        cdef Py_ssize_t count
        cells.expect_texts(start, stop)
        with nogil:
            while start < min(stop, out.shape[0]):
                count = min(<Py_ssize_t>CELL_BLOCK, min(stop, out.shape[0]) - start)
                cells.read_texts(start, count, &block)
                table.find(&block, count, limit, &out[start])
                start += count

    def add(
        self, Cells cells not None, int32_t[::1] numbers, int64_t first, Py_ssize_t start, Py_ssize_t stop
    ):
        """Number the new texts from `first` on, in the rows whose `numbers` are UNSEEN. Return the next."""
        cdef TextBlock block
        cdef int32_t[CELL_BLOCK] found
        cdef Py_ssize_t i, n, count
        cells.expect_texts(start, stop)
        if stop > numbers.shape[0] or first + stop - start >= INT32_MAX:
            raise ValueError("There are too many levels. Hash them instead.")
        self.start_growing()
        try:
            with nogil:
                while start < stop:
                    count, n = min(<Py_ssize_t>CELL_BLOCK, stop - start), 0
                    if not has_unseen(&numbers[start], count):
                        start += count
                        continue
                    cells.read_texts(start, count, &block)
                    for i in range(count):
                        block.texts[n] = block.texts[i]
                        n += numbers[start + i] == UNSEEN
                    self.table.find(&block, n, INT32_MAX, found)
                    for i in range(n):
                        if found[i] == UNSEEN:
                            found[i] = self.enter(block.texts[i], first)
                            first += found[i] == first
                    n = 0
                    for i in range(count):
                        if numbers[start + i] == UNSEEN:
                            numbers[start + i], n = found[n], n + 1
                    start += count
        finally:
            self.is_growing = False
        return first

    def items(self, int32_t limit, *, bint as_bytes=False):
        """The texts that have numbers from 0 to `limit`, as they came, and those numbers. A blank is None."""
        cdef HashTable table = self.table
        cdef const WordRecord* record
        cdef const char* data
        cdef size_t word = 1
        number_array, texts = np.empty(table.count, np.int32), []
        cdef int32_t[::1] numbers = number_array
        while word < table.n_words and len(texts) < numbers.shape[0]:
            record = <const WordRecord*>(table.words + word)
            data, word = <const char*>(record + 1), word + record_words(record.size)
            if not 0 <= record.number < limit:
                continue
            numbers[len(texts)] = record.number
            if as_bytes:
                texts.append(data[:record.size])
            elif record.size == 1 and data[0] == BLANK_TEXT[0]:
                texts.append(None)
            else:
                texts.append(PyUnicode_DecodeUTF8(<char*>data, record.size, "surrogatepass"))
        return texts, number_array[:len(texts)]
