/* Walks a line of vectors, of which some are not full, and sums along it. */

#if ONCE
/* `steps` vectors, `step` apart. Each has `lanes` values, but the last has `last`. */
typedef struct { i64 start, steps, step, lanes, last; } VectorLine;

/* Runs the statements for each vector: number `k`, with `count` values from `at` on. */
#define ALONG(line, ...)                                                             \
    for (i64 k = 0, at = (line).start; k < (line).steps; k++, at += (line).step) {   \
        const int count = k + 1 < (line).steps ? (line).lanes : (line).last;         \
        __VA_ARGS__;                                                                 \
    }
#define LANE_NUMBER(i, unused) i
#endif

INLINE VectorLine NAME(line_of_row)(i64 start, i64 size) {
    return (VectorLine){start, CEIL_DIV(size, LANES), LANES, LANES, (size - 1) % LANES + 1};
}

/* The lanes from `count` on are `rest`'s, and their memory is not touched. */
INLINE vec NAME(load_lanes)(const real *from, int count, vec rest) {
    if (__builtin_expect(count == LANES, 1)) return AT(from);
#if VECTOR_BYTES == 64 && !defined(EMULATED)
    __asm__(PACKED("vmovu") "%1, %0%{%2%}" : "+v"(rest) : "m"(AT(from)), "Yk"((uint16_t)((1 << count) - 1)));
#elif VECTOR_BYTES == 32 && !defined(EMULATED)
    const ivec is_used = (vec){EACH_LANE(LANE_NUMBER, 0)} < (real)count;
    vec used;
    __asm__(PACKED("vmaskmov") "%1, %2, %0" : "=x"(used) : "m"(AT(from)), "x"(is_used));
    rest = CHOOSE(vec, is_used, used, rest);
#else
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < count) rest[i] = from[i];
#endif
    return rest;
}

INLINE void NAME(store_lanes)(real *to, int count, vec value) {
    if (__builtin_expect(count == LANES, 1)) {
        AT(to) = value;
        return;
    }
#if VECTOR_BYTES == 64 && !defined(EMULATED)
    __asm__(PACKED("vmovu") "%1, %0%{%2%}" : "+m"(AT(to)) : "v"(value), "Yk"((uint16_t)((1 << count) - 1)));
#else /* AVX2's masked store is slow on AMD's processors. */
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = value[i];
#endif
}

/* A sum in two levels, which keeps a long one accurate. */
typedef struct { vec recent, earlier; } NAME(LineSum);

INLINE void NAME(add_along)(NAME(LineSum) *sum, i64 k, vec term) {
    sum->recent += term;
    if (__builtin_expect((k & 31) == 31, 0)) sum->earlier += sum->recent, sum->recent = ZERO;
}

INLINE vec NAME(sums_by_lane)(NAME(LineSum) sum) { return sum.earlier + sum.recent; }
