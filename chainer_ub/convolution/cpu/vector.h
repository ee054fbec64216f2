/* Vectors of `real`, for the VECTOR_BYTES and REAL_BYTES in force. Included once per type. */
#undef LANES
#undef EACH_LANE
#if VECTOR_BYTES == 2 * REAL_BYTES
#define LANES 2
#define EACH_LANE(f, s) f(0, s), f(1, s)
#elif VECTOR_BYTES == 4 * REAL_BYTES
#define LANES 4
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s)
#elif VECTOR_BYTES == 8 * REAL_BYTES
#define LANES 8
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s)
#else
#define LANES 16
#define EACH_LANE(f, s)                                                                     \
    f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s), f(8, s), f(9, s), \
        f(10, s), f(11, s), f(12, s), f(13, s), f(14, s), f(15, s)
#endif

#define vec NAME(vec)
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef vec NAME(loose) __attribute__((aligned(REAL_BYTES), may_alias));
#define AT(pointer) (*(NAME(loose) *)(pointer))
#define ZERO ((vec){0})

#ifdef __clang__
#define SHUFFLE(a, b, f, s) __builtin_shufflevector(a, b, EACH_LANE(f, s))
#else
typedef __typeof__(__builtin_choose_expr(REAL_BYTES == 4, (int32_t)0, (i64)0)) NAME(mask)
    __attribute__((vector_size(VECTOR_BYTES)));
#define SHUFFLE(a, b, f, s) __builtin_shuffle(a, b, (NAME(mask)){EACH_LANE(f, s)})
#endif

#define EVEN_BLOCKS(i, s) (i & s ? LANES + i - s : i)
#define ODD_BLOCKS(i, s) (i & s ? LANES + i : i + s)
#define PARTNER(i, s) (i ^ s)

#define SWAP_BLOCKS(v, s)                                   \
    UNROLL for (int i = 0; i < LANES; i++) if (!(i & s)) {  \
        vec low = v[i], high = v[i + s];                    \
        v[i] = SHUFFLE(low, high, EVEN_BLOCKS, s);          \
        v[i + s] = SHUFFLE(low, high, ODD_BLOCKS, s);       \
    }

INLINE void NAME(transpose)(vec *v) {
#if LANES > 8
    SWAP_BLOCKS(v, 8)
#endif
#if LANES > 4
    SWAP_BLOCKS(v, 4)
#endif
#if LANES > 2
    SWAP_BLOCKS(v, 2)
#endif
    SWAP_BLOCKS(v, 1)
}

INLINE real NAME(total)(vec v) {
#if LANES > 8
    v += SHUFFLE(v, v, PARTNER, 8);
#endif
#if LANES > 4
    v += SHUFFLE(v, v, PARTNER, 4);
#endif
#if LANES > 2
    v += SHUFFLE(v, v, PARTNER, 2);
#endif
    return v[0] + v[1];
}
