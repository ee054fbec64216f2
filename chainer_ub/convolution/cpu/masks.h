/* Loading and storing those lanes of a vector whose bit is set. The others' memory is untouched. */

#define FIRST_BITS(n) ((uint32_t)((UINT64_C(1) << (n)) - 1))
#define TO_SIGN(i, s) (8 * REAL_BYTES - 1 - i)

#if defined(TARGET) && VECTOR_BYTES == 32
/* AVX2 reads the lanes' signs. */
INLINE ivec NAME(signs)(uint32_t bits) {
    return ((ivec){0} + (int32_t)(bits & FIRST_BITS(LANES))) << (ivec){EACH_LANE(TO_SIGN, 0)};
}
#endif

/* Those lanes of `rest` must be zero. */
INLINE vec NAME(load_where)(uint32_t bits, const real *from, vec rest) {
#if !defined(TARGET)
    UNROLL for (int l = 0; l < LANES; l++) if (bits >> l & 1) rest[l] = from[l];
    return rest;
#elif VECTOR_BYTES == 64 && REAL_BYTES == 4
    return __builtin_ia32_loadups512_mask((const void *)from, rest, bits);
#elif VECTOR_BYTES == 64
    return __builtin_ia32_loadupd512_mask((const void *)from, rest, bits);
#elif REAL_BYTES == 4
    const vec loaded = __builtin_ia32_maskloadps256((const void *)from, NAME(signs)(bits));
    return (vec)((ivec)rest | (ivec)loaded);
#else
    typedef long long signs __attribute__((vector_size(32)));
    const vec loaded = __builtin_ia32_maskloadpd256((const void *)from, (signs)NAME(signs)(bits));
    return (vec)((ivec)rest | (ivec)loaded);
#endif
}

INLINE void NAME(store_where)(uint32_t bits, real *to, vec value) {
#if !defined(TARGET)
    UNROLL for (int l = 0; l < LANES; l++) if (bits >> l & 1) to[l] = value[l];
#elif VECTOR_BYTES == 64 && REAL_BYTES == 4
    __builtin_ia32_storeups512_mask((void *)to, value, bits);
#elif VECTOR_BYTES == 64
    __builtin_ia32_storeupd512_mask((void *)to, value, bits);
#elif REAL_BYTES == 4
    __builtin_ia32_maskstoreps256((void *)to, NAME(signs)(bits), value);
#else
    typedef long long signs __attribute__((vector_size(32)));
    __builtin_ia32_maskstorepd256((void *)to, (signs)NAME(signs)(bits), value);
#endif
}
