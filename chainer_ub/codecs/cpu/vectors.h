/* Vectors of WIDTH values, taken a block of 32 values at a time. Zeros fill a group's last block.
   Sums of floats run in 8, 16 or 32 lanes whatever the width, so that payloads do not depend on it. */
typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int Ints __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef u32 Words __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

enum { BLOCK = 32, VECTORS = BLOCK / WIDTH };

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define FLOATS(at) (*(Floats *)(at))
#define INTS(at) (*(Ints *)(at))
#define EIGHT(at) (*(Eight *)(at))
#define ALL(value) ((Ints){0} + (int)(value))
#define SIGN_BIT (-SIZE_BITS - 1)
#define EACH_VECTOR(j) _Pragma("GCC unroll 8") for (i64 j = 0; j < VECTORS; j++)

#if WIDTH == 4
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s)
#elif WIDTH == 8
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s)
#else
#define EACH_LANE(f, s)                                                                     \
    f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s), f(8, s), f(9, s), \
        f(10, s), f(11, s), f(12, s), f(13, s), f(14, s), f(15, s)
#endif
#define TIMES(i, s) (i * s)
#define PARTNER(i, s) (i ^ s)
#define PLACE(i, first) (1u << (i + first))
/* Each lane gets the value of the one whose number differs in bit `s`. */
#ifdef __clang__
#define SWAPPED(v, s) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, s))
#else
#define SWAPPED(v, s) __builtin_shuffle(v, (Ints){EACH_LANE(PARTNER, s)})
#endif

/* A mask says yes or no for each lane. `mask_from` reads vector j's share of a block's bits. */
#if WIDTH == 16
typedef __mmask16 Mask;
INLINE Mask exceeds(Ints a, Ints b) { return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b); }
INLINE Mask is_negative(Floats a) { return _mm512_cmp_ps_mask(a, _mm512_setzero_ps(), _CMP_LT_OQ); }
INLINE Mask mask_from(u32 bits, int j) { return bits >> 16 * j; }
INLINE u32 bits_from(Mask mask) { return mask; }
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE Ints pick(Mask mask, Ints yes, Ints no) {
    return (Ints)_mm512_mask_blend_epi32(mask, (__m512i)no, (__m512i)yes);
}

INLINE Ints count_in(Ints counts, Mask mask) {
    return (Ints)_mm512_mask_sub_epi32((__m512i)counts, mask, (__m512i)counts, (__m512i)ALL(-1));
}
#else
typedef Ints Mask;
INLINE Mask exceeds(Ints a, Ints b) { return a > b; }
INLINE Mask is_negative(Floats a) { return a < 0; }
INLINE Ints pick(Mask mask, Ints yes, Ints no) { return no ^ ((yes ^ no) & mask); }
INLINE Ints count_in(Ints counts, Mask mask) { return counts - mask; }

INLINE Mask mask_from(u32 bits, int j) {
    Words places = {EACH_LANE(PLACE, WIDTH * j)};
    return (places & bits) == places;
}

#if WIDTH == 8
INLINE u32 bits_from(Mask mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
#else
INLINE Ints larger(Ints a, Ints b) { return pick(a > b, a, b); }

INLINE u32 bits_from(Mask mask) {
    mask &= (Ints){1, 2, 4, 8};
    mask |= SWAPPED(mask, 2);
    return mask[0] | mask[1];
}
#endif
#endif

INLINE Ints plus(Ints a, Ints b) { return a + b; }

#define ACROSS_LANES(combine, v) \
    (v = combine(v, SWAPPED(v, 1)), v = combine(v, SWAPPED(v, 2)), \
     v = WIDTH > 4 ? combine(v, SWAPPED(v, 4 % WIDTH)) : v, v = WIDTH > 8 ? combine(v, SWAPPED(v, 8 % WIDTH)) : v, v[0])

INLINE int largest_lane(Ints v) { return ACROSS_LANES(larger, v); }
INLINE int total_count(Ints v) { return ACROSS_LANES(plus, v); }
INLINE float sum_eight(Eight v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
INLINE i64 whole_blocks(i64 size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

/* For the block at value i. Called while a group is coded, so that memory works meanwhile. */
INLINE void fetch_ahead(i64 address, i64 i) {
    __builtin_prefetch((const void *)(address + 4 * i));
    __builtin_prefetch((const void *)(address + 4 * i + 64));
}

/* A vector of x + residual, which also goes to `sum`. Either of the two may be null. */
INLINE Floats add_at(const float *x, const float *residual, i64 i, float *sum) {
    Floats values = FLOATS(x + i);
    if (residual) values += FLOATS(residual + i);
    if (sum) FLOATS(sum + i) = values;
    return values;
}

/* Where a group's decoded values go, in whole blocks: `scale` times each is written or added. */
typedef struct {
    float *values, scale;
    int accumulate;
} Sink;

INLINE void put_scaled(Sink sink, i64 i, Floats scaled) {
    if (sink.accumulate) FLOATS(sink.values + i) += scaled;
    else FLOATS(sink.values + i) = scaled;
}

INLINE void put(Sink sink, i64 i, Floats values) { put_scaled(sink, i, values * sink.scale); }

INLINE float sum_squares(const float *v, Group group) {
    Floats sums[VECTORS] = {{0}};
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[0], i), i += BLOCK)
        EACH_VECTOR(j) {
            Floats scaled = FLOATS(v + i + WIDTH * j) * group.inverse;
            sums[j] += scaled * scaled;
        }
    const Eight *eights = (const Eight *)sums;
    return sum_eight((eights[0] + eights[1]) + (eights[2] + eights[3]));
}
