/* Eight values at a time. Zeros follow a group's values, up to a multiple of 32. */
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int Ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef u32 Words __attribute__((vector_size(32), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define FLOATS(at) (*(Floats *)(at))
#define INTS(at) (*(Ints *)(at))
#define LANES ((Words){0, 1, 2, 3, 4, 5, 6, 7})
#define SIGN_BIT (-SIZE_BITS - 1)
#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
#define SHUFFLE(v, ...) __builtin_shuffle(v, (Ints){__VA_ARGS__})
#endif

/* For 32 values from i. Called while a group is coded, so that memory works meanwhile. */
INLINE void fetch_ahead(i64 address, int i) {
    __builtin_prefetch((const void *)(address + 4 * i), 0, 2);
    __builtin_prefetch((const void *)(address + 4 * i + 64), 0, 2);
}

INLINE Ints pick(Ints mask, Ints yes, Ints no) { return (yes & mask) | (no & ~mask); }

INLINE Ints larger(Ints a, Ints b) {
#ifdef WITH_AVX2
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return pick(a > b, a, b);
#endif
}

INLINE u32 bits_from(Ints mask) {
#ifdef WITH_AVX2
    return _mm256_movemask_ps((__m256)mask);
#else
    mask &= (Ints){1, 2, 4, 8, 16, 32, 64, 128};
    return (mask[0] | mask[1]) | (mask[2] | mask[3]) | (mask[4] | mask[5]) | (mask[6] | mask[7]);
#endif
}

INLINE Ints mask_from(u32 bits) {
    const Ints places = {1, 2, 4, 8, 16, 32, 64, 128};
    return (places & (int)bits) == places;
}

#define SUM_LANES(v) (((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])))

INLINE float sum_squares(const float *v, const Group *group) {
    Floats sums[4] = {{0}};
    for (int i = 0; i < group->size; fetch_ahead(group->ahead[0], i), i += 32)
        for (int j = 0; j < 4; j++) {
            Floats scaled = FLOATS(v + i + 8 * j) * group->inverse;
            sums[j] += scaled * scaled;
        }
    Floats total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return SUM_LANES(total);
}
