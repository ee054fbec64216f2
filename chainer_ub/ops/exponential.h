/* The exponential and its relatives on vectors, to a few units in the last place. Infinities, NaNs,
 * overflow and underflow give what the C library gives. */

#if ONCE
#define BY_TYPE(for_float, for_double) ((real)(REAL_BYTES == 4 ? (for_float) : (for_double)))
#define MANTISSA_BITS (REAL_BYTES == 4 ? 23 : 52)
/* Adding this rounds to a whole number, and leaves that number in the lowest bits. */
#define ROUNDER BY_TYPE(0x1.8p23, 0x1.8p52)
/* The first part is short, so its product with any exponent is exact. */
#define LN2_HIGH BY_TYPE(0x1.62e4p-1, 0x1.62e42feep-1)
#define LN2_LOW BY_TYPE(1.4286068203094172e-6, 1.9082149292705877e-10)
#define ALL(value) ((real)(value) - ZERO)
#define SIGN_BIT ((ivec)ALL(-0.0))
#endif

INLINE vec NAME(absolute_of)(vec x) { return (vec)((ivec)x & ~SIGN_BIT); }
/* For a `size` that is not negative. */
INLINE vec NAME(with_sign_of)(vec size, vec x) { return (vec)((ivec)size | ((ivec)x & SIGN_BIT)); }

#undef PACKED
#if REAL_BYTES == 4
#define PACKED(instruction) instruction "ps "
#else
#define PACKED(instruction) instruction "pd "
#endif

/* A NaN in x passes through both. */
#if VECTOR_BYTES > 16 && !defined(EMULATED)
INLINE vec NAME(at_most)(vec x, vec most) {
    __asm__(PACKED("vmin") "%2, %1, %0" : "=v"(x) : "v"(most), "v"(x));
    return x;
}
INLINE vec NAME(at_least)(vec x, vec least) {
    __asm__(PACKED("vmax") "%2, %1, %0" : "=v"(x) : "v"(least), "v"(x));
    return x;
}
#else
INLINE vec NAME(at_most)(vec x, vec most) { return CHOOSE(vec, x > most, most, x); }
INLINE vec NAME(at_least)(vec x, vec least) { return CHOOSE(vec, x < least, least, x); }
#endif

/* 2 to the whole number in the lowest bits of `exponent`. */
INLINE vec NAME(power_of_two)(ivec exponent) {
    return (vec)((exponent << MANTISSA_BITS) + (ivec)ALL(1));
}

/* Splits x into n ln 2 + r. Gives exp(r) - 1, by Taylor's series, and n + ROUNDER. */
INLINE vec NAME(reduced_expm1)(vec x, vec *rounded) {
    static const real terms[] = {1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                                 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600,
                                 1. / 6227020800};
    const int last = REAL_BYTES == 4 ? 5 : 11;
    *rounded = x * (real)M_LOG2E + ROUNDER;
    const vec n = *rounded - ROUNDER, r = x - n * LN2_HIGH - n * LN2_LOW;
    const vec square = r * r;
    vec sum = r * terms[last] + terms[last - 1]; /* Terms go in pairs, for a shorter chain. */
    UNROLL for (int i = last - 2; i > 0; i -= 2) sum = sum * square + (r * terms[i] + terms[i - 1]);
    return sum * square + r;
}

INLINE vec NAME(exp_of)(vec x) {
    /* To reach zero by underflow is slow on some processors, and masked scores all would. */
    const ivec vanishes = x < BY_TYPE(-104, -746);
    x = NAME(at_most)((vec)((ivec)x & ~vanishes), ALL(BY_TYPE(89, 710)));
    vec rounded, y = NAME(reduced_expm1)(x, &rounded) + 1;
#if VECTOR_BYTES == 64 && !defined(EMULATED)
    __asm__(PACKED("vscalef") "%2, %1, %0" : "=v"(y) : "v"(y), "v"(rounded - ROUNDER));
#else /* In two halves, since the whole power may be out of range. */
    const ivec half = (ivec)((rounded - ROUNDER) * (real)0.5 + ROUNDER);
    y = y * NAME(power_of_two)(half) * NAME(power_of_two)((ivec)rounded - half);
#endif
    return (vec)((ivec)y & ~vanishes);
}

/* exp(x) - 1, for x up to 80. */
INLINE vec NAME(expm1_of)(vec x) {
    vec rounded, y = NAME(reduced_expm1)(NAME(at_least)(x, ALL(-40)), &rounded);
    const vec power = NAME(power_of_two)((ivec)rounded);
    return y * power + (power - 1);
}

INLINE vec NAME(sigmoid_of)(vec x) {
    const vec small = NAME(exp_of)((vec)((ivec)x | SIGN_BIT));
    return CHOOSE(vec, x < 0, small, ALL(1)) / (1 + small);
}

INLINE vec NAME(tanh_of)(vec x) {
    const vec grown = NAME(expm1_of)(NAME(at_most)(2 * NAME(absolute_of)(x), ALL(40)));
    return NAME(with_sign_of)(grown / (grown + 2), x);
}

/* With x = m 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec NAME(log_of)(vec x) {
    const ivec is_tiny = x < BY_TYPE(0x1p-126, 0x1p-1022);
    const ivec bits = (ivec)CHOOSE(vec, is_tiny, x * (real)0x1p54, x);
    const ivec exponent = (bits - (ivec)ALL(M_SQRT1_2)) >> MANTISSA_BITS;
    const vec m = (vec)(bits - (exponent << MANTISSA_BITS));
    const vec n = (vec)(exponent + (ivec)ALL(ROUNDER)) - ROUNDER - CHOOSE(vec, is_tiny, ALL(54), ZERO);
    const vec s = (m - 1) / (m + 1), square = s * s;
    vec sum = ZERO;
    UNROLL for (int k = REAL_BYTES == 4 ? 4 : 10; k > 0; k--)
        sum = (sum + (real)(2. / (2 * k + 1))) * square;
    const vec y = n * LN2_HIGH + (2 * s + (s * sum + n * LN2_LOW));
    const vec edge = CHOOSE(vec, x == 0, ALL(-INFINITY), CHOOSE(vec, x < 0, ALL(NAN), x));
    return CHOOSE(vec, (x > 0) & (x < (real)INFINITY), y, edge);
}

/* log(1 + x), for a finite x above -1. The quotient restores what the sum rounded away. */
INLINE vec NAME(log1p_of)(vec x) {
    const vec sum = 1 + x;
    return NAME(log_of)(sum) + (x - (sum - 1)) / sum;
}
