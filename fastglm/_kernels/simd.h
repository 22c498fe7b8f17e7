/* A vector of doubles, as wide as the instruction set that this unit is compiled for.
 * GCC and Clang give it + - * /, so Cython can treat it as a plain number. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if !(defined(__GNUC__) || defined(__clang__)) || defined(FASTGLM_ONE_LANE)
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15
#define LOWS 0, 8, 2, 10, 4, 12, 6, 14
#define HIGHS 1, 9, 3, 11, 5, 13, 7, 15
#elif defined(__AVX2__)
#define LANES 4
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#define LOWS 0, 4, 2, 6
#define HIGHS 1, 5, 3, 7
#else /* SSE2, NEON */
#define LANES 2
#define EVENS 0, 2
#define ODDS 1, 3
#define LOWS 0, 2
#define HIGHS 1, 3
#endif

#if LANES >= 4
#include <immintrin.h>
#endif

#if LANES == 1
typedef double vec;
typedef uint64_t vec_bits;

static inline vec load_double(const double *p) { return *p; }
static inline vec load_float(const float *p) { return *p; }
static inline vec splat(double x) { return x; }
static inline double total(vec v) { return v; }
static inline vec if_less(vec a, vec b, vec yes, vec no) { return a < b ? yes : no; }
static inline int any_less(vec a, vec b) { return a < b; }
static inline vec evens(vec a, vec b) { return a; }
static inline vec odds(vec a, vec b) { return b; }
static inline void prefetch(const void *p) {}
static inline void prefetch_far(const void *p) {}
#else
typedef double vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef float vec_float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint64_t vec_bits __attribute__((vector_size(8 * LANES)));

static inline vec load_double(const double *p) { return *(const vec *)p; }
static inline vec splat(double x) { return x - (vec){0}; }
/* Without the empty asm, GCC drops calls to any function that does nothing but prefetch. */
static inline void prefetch(const void *p) { __builtin_prefetch(p); __asm__ volatile(""); }
static inline void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); __asm__ volatile(""); } /* into L2 */

#if LANES == 8 /* GCC splits the portable conversion into halves */
static inline vec load_float(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
#elif LANES == 4
static inline vec load_float(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
#else
static inline vec load_float(const float *p) { return __builtin_convertvector(*(const vec_float *)p, vec); }
#endif

static inline double total(vec v) {
#if LANES == 8
    return _mm512_reduce_add_pd(v);
#elif LANES == 4
    return (v[0] + v[2]) + (v[1] + v[3]);
#else
    return v[0] + v[1];
#endif
}

/* a < b ? yes : no, lane by lane. */
static inline vec if_less(vec a, vec b, vec yes, vec no) {
#if LANES == 8 /* GCC turns the mask into a vector and back */
    return _mm512_mask_blend_pd(_mm512_cmp_pd_mask(a, b, _CMP_LT_OQ), no, yes);
#elif LANES == 4
    return _mm256_blendv_pd(no, yes, (vec)(a < b));
#else
    vec_bits mask = (vec_bits)(a < b);
    return (vec)((mask & (vec_bits)yes) | (~mask & (vec_bits)no));
#endif
}

/* Whether a < b in any lane. */
static inline int any_less(vec a, vec b) {
#if LANES == 8
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ) != 0;
#elif LANES == 4
    return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LT_OQ)) != 0;
#else
    return total(if_less(a, b, splat(1), splat(0))) > 0;
#endif
}

/* The even and the odd lanes of a followed by b. */
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (vec_bits){lanes})
#endif
static inline vec evens(vec a, vec b) { return SHUFFLE(a, b, EVENS); }
static inline vec odds(vec a, vec b) { return SHUFFLE(a, b, ODDS); }
#endif

/* Cython has no words for attributes, so they ride on the return type void. It would repeat any other on a local. */
#if LANES == 1
#define FLAT
#define APART
#else
#define FLAT __attribute__((flatten))   /* inline every call in this function */
#define APART __attribute__((noinline)) /* but never this one */
#endif

/* As `prefetch`, but take the line away from other cores. Older x86 processors ignore the instruction. */
static inline void prefetch_to_write(const void *p) {
#if defined(__x86_64__) && LANES > 2
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)p));
#else
    prefetch(p);
#endif
}

static inline void store(double *p, vec v) { *(vec *)p = v; }

/* The first n lanes only, 0 < n <= LANES. The other lanes load as zero and their memory is not touched. */
#if LANES == 8
#define FIRST(n) (__mmask8)((1u << (n)) - 1)
static inline vec load_first_double(const double *p, ptrdiff_t n) { return _mm512_maskz_loadu_pd(FIRST(n), p); }
static inline void store_first(double *p, vec v, ptrdiff_t n) { _mm512_mask_storeu_pd(p, FIRST(n), v); }
static inline vec load_first_float(const float *p, ptrdiff_t n) {
    return _mm512_cvtps_pd(_mm512_castps512_ps256(_mm512_maskz_loadu_ps(FIRST(n), p)));
}
static inline vec square_root(vec v) { return _mm512_sqrt_pd(v); }
#elif LANES == 4
#define FIRST(n) _mm256_cmpgt_epi64(_mm256_set1_epi64x(n), _mm256_setr_epi64x(0, 1, 2, 3))
static inline vec load_first_double(const double *p, ptrdiff_t n) { return _mm256_maskload_pd(p, FIRST(n)); }
static inline void store_first(double *p, vec v, ptrdiff_t n) {
    if (n == LANES) store(p, v);
    else _mm256_maskstore_pd(p, FIRST(n), v);
}
static inline vec load_first_float(const float *p, ptrdiff_t n) {
    return _mm256_cvtps_pd(_mm_maskload_ps(p, _mm_cmpgt_epi32(_mm_set1_epi32(n), _mm_setr_epi32(0, 1, 2, 3))));
}
static inline vec square_root(vec v) { return _mm256_sqrt_pd(v); }
#else
static inline vec load_first_double(const double *p, ptrdiff_t n) { return n == LANES ? load_double(p) : (vec){*p}; }
static inline vec load_first_float(const float *p, ptrdiff_t n) { return n == LANES ? load_float(p) : (vec){*p}; }
static inline void store_first(double *p, vec v, ptrdiff_t n) {
    if (n == LANES) store(p, v);
    else memcpy(p, &v, sizeof(double));
}
static inline vec square_root(vec v) {
    for (int i = 0; i < LANES; i++) ((double *)&v)[i] = sqrt(((double *)&v)[i]);
    return v;
}
#endif

/* Lane i of v, in every lane. */
#if LANES == 8
static inline vec splat_lane(vec v, ptrdiff_t i) { return _mm512_permutexvar_pd(_mm512_set1_epi64(i), v); }
#else
static inline vec splat_lane(vec v, ptrdiff_t i) { return splat(((double *)&v)[i]); }
#endif

/* v, loaded once: GCC would otherwise load it again for each product that uses it. */
static inline vec in_register(vec v) {
#if LANES >= 4
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* The maximum and the minimum; NaN where a is NaN. */
#if LANES == 8
static inline vec larger(vec a, vec b) { return _mm512_max_pd(b, a); }
static inline vec smaller(vec a, vec b) { return _mm512_min_pd(b, a); }
#elif LANES == 4
static inline vec larger(vec a, vec b) { return _mm256_max_pd(b, a); }
static inline vec smaller(vec a, vec b) { return _mm256_min_pd(b, a); }
#else
static inline vec larger(vec a, vec b) { return if_less(a, b, b, a); }
static inline vec smaller(vec a, vec b) { return if_less(b, a, b, a); }
#endif

static inline vec_bits as_bits(vec v) { vec_bits b; memcpy(&b, &v, sizeof b); return b; }
static inline vec from_bits(vec_bits b) { vec v; memcpy(&v, &b, sizeof v); return v; }

static inline vec magnitude(vec v) { return from_bits(as_bits(v) & 0x7FFFFFFFFFFFFFFF); }

/* counts + 1 where v is not zero. */
static inline vec count_nonzero(vec counts, vec v) {
#if LANES == 8
    return _mm512_mask_add_pd(counts, _mm512_cmp_pd_mask(v, splat(0), _CMP_NEQ_OQ), counts, splat(1));
#else
    return counts + if_less(splat(0), magnitude(v), splat(1), splat(0));
#endif
}

/* A bit for each lane in which a < b, and the place of the lowest bit that is set. */
static inline uint64_t lanes_less(vec a, vec b) {
#if LANES == 8
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif LANES == 4
    return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LT_OQ));
#else
    return (uint64_t)total(if_less(a, b, load_double((const double[]){1, 2}), splat(0)));
#endif
}
static inline int lowest_bit(uint64_t bits) {
#if LANES > 1
    return __builtin_ctzll(bits);
#else
    return (int)log2((double)(bits & (~bits + 1)));
#endif
}

/* The first two numbers of LANES records: read them, or write them from the last to the first. */
#define TWO_RECORDS(a, b) _mm256_loadu2_m128d(records[b], records[a])
static inline void gather_pairs(double **records, vec *firsts, vec *seconds) {
#if LANES == 8
    vec even = _mm512_insertf64x4(_mm512_castpd256_pd512(TWO_RECORDS(0, 2)), TWO_RECORDS(4, 6), 1);
    vec odd = _mm512_insertf64x4(_mm512_castpd256_pd512(TWO_RECORDS(1, 3)), TWO_RECORDS(5, 7), 1);
    *firsts = _mm512_unpacklo_pd(even, odd), *seconds = _mm512_unpackhi_pd(even, odd);
#elif LANES == 4
    vec even = TWO_RECORDS(0, 2), odd = TWO_RECORDS(1, 3);
    *firsts = _mm256_unpacklo_pd(even, odd), *seconds = _mm256_unpackhi_pd(even, odd);
#else
    vec a = load_double(records[0]), b = load_double(records[LANES - 1] + (LANES == 1));
    *firsts = evens(a, b), *seconds = odds(a, b);
#endif
}
static inline void store_pairs(double **records, vec firsts, vec seconds) {
#if LANES == 1
    records[0][0] = firsts, records[0][1] = seconds;
#else
    typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
    pair evens[LANES / 2], odds[LANES / 2];
    *(vec *)evens = SHUFFLE(firsts, seconds, LOWS), *(vec *)odds = SHUFFLE(firsts, seconds, HIGHS);
    for (int i = LANES / 2; i--;) *(pair *)records[2 * i + 1] = odds[i], *(pair *)records[2 * i] = evens[i];
#endif
}

/* p[:4] += a * x[:4], in one step. */
static inline void add_quad(double *p, double a, const double *x) {
#if LANES == 1
    for (int i = 0; i < 4; i++) p[i] += a * x[i];
#else
    typedef double quad __attribute__((vector_size(32), aligned(8), may_alias));
    *(quad *)p += a * (quad){x[0], x[1], x[2], x[3]};
#endif
}

/* Twins: two floats in the room of each double. One instruction multiplies twice as many, to seven digits. */
#if LANES == 1 /* never used */
typedef double vec_twins;
static inline vec twins(vec a, vec b) { return a; }
static inline vec twin_sums(vec_twins v) { return v; }
#else
typedef float vec_twins __attribute__((vector_size(8 * LANES)));
typedef uint32_t vec_words __attribute__((vector_size(4 * LANES)));
static inline vec_bits float_bits(vec v) {
    return __builtin_convertvector((vec_words)__builtin_convertvector(v, vec_float), vec_bits);
}
static inline vec twins(vec a, vec b) { return from_bits(float_bits(a) | float_bits(b) << 32); }
static inline vec twin_sums(vec_twins v) {
    vec_words sums = __builtin_convertvector((vec_bits)(v + (vec_twins)((vec_bits)v >> 32)), vec_words);
    return load_float((const float *)&sums);
}
#endif
static inline vec_twins as_twins(vec v) { return (vec_twins)v; }
static inline vec twin_products(vec a, vec b) { return (vec)(as_twins(a) * as_twins(b)); }

/* 2**k, where the low bits of `rounded` hold the integer k. */
static inline vec power_of_two(vec rounded) { return from_bits((as_bits(rounded) + 1023) << 52); }

/* A positive normal number is mantissa * 2**exponent, with the mantissa in [1, 2). */
static inline vec mantissa(vec v) { return from_bits((as_bits(v) & 0xFFFFFFFFFFFFF) | 0x3FF0000000000000); }
static inline vec exponent(vec v) { return from_bits(as_bits(v) >> 52 | 0x4330000000000000) - (0x1p52 + 1023); }

/* The lanes of the widest build that both the processor and the operating system support. */
#if defined(__x86_64__) && LANES > 1
#include <cpuid.h>
static inline int supported_lanes(void) {
    const unsigned needed = bit_FMA | bit_OSXSAVE | bit_AVX, wide = bit_AVX512F | bit_AVX512DQ;
    unsigned a, b, c, d, saved_registers;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & needed) != needed) return 2;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || (saved_registers & 0x06) != 0x06) return 2;
    return (b & wide) == wide && (saved_registers & 0xE0) == 0xE0 ? 8 : 4;
}
#else
static inline int supported_lanes(void) { return LANES; }
#endif
