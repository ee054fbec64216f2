/* The error function and the normal distribution function, on vectors. */

/* erfc(x) for x >= 0, as exp(-x^2) P(t) / (x + K) with t = (x - K) / (x + K). P is the Chebyshev fit,
 * up to where erfc underflows. The rounding of x^2 costs about x^2 units in the last place. */
INLINE vec NAME(tail_of)(vec x) {
    static const real terms[] = {
#if REAL_BYTES == 4
        1.6201095e-4, 6.6079006e-4, -5.3133380e-4, -4.8295852e-3, 8.4190202e-3, 2.8367464e-2,
        -0.17125390, 0.45391354, -0.80465177, 1.0540318
#else
        -6.467026087525946e-9, 7.86454960516532e-9, 1.0510163104629796e-7, -9.40212483991573e-8,
        -8.274394496498864e-7, 1.4453410562461982e-6, 4.684150132715594e-6, -1.887428556150635e-5,
        -3.631858565803546e-6, 1.7681791755409977e-4, -4.5505331789398416e-4,
        -2.8096005016362886e-4, 6.112055725321091e-3, -0.026370053177085746, 0.07638151490515858,
        -0.1740109372522258, 0.33085158787814317, -0.5408538313128114, 0.7732087022652347,
        -0.9765487290808863, 1.095995661000491
#endif
    };
    const real k = BY_TYPE(2.5, 4);
    x = NAME(at_most)(x, ALL(28));
    const vec inverse = 1 / (x + k), t = (x - k) * inverse;
    vec sum = ALL(terms[0]);
    UNROLL for (size_t i = 1; i < sizeof terms / sizeof *terms; i++) sum = sum * t + terms[i];
    return sum * inverse * NAME(exp_of)(-x * x);
}

INLINE vec NAME(erfc_of)(vec x) {
    const vec tail = NAME(tail_of)(NAME(absolute_of)(x));
    return CHOOSE(vec, x < 0, 2 - tail, tail);
}

INLINE vec NAME(ndtr_of)(vec x) { return NAME(erfc_of)(x * (real)-M_SQRT1_2) * (real)0.5; }

/* Near zero, 1 - erfc would cancel, so Taylor's series takes over. */
INLINE vec NAME(erf_of)(vec x) {
    const vec size = NAME(absolute_of)(x), square = x * x;
    vec series = ALL(1);
    UNROLL for (int n = REAL_BYTES == 4 ? 6 : 12; n > 0; n--)
        series = 1 - square * (real)((2. * n - 1) / (n * (2 * n + 1))) * series;
    const vec small = size * (real)M_2_SQRTPI * series;
    return NAME(with_sign_of)(CHOOSE(vec, size < (real)0.5, small, 1 - NAME(tail_of)(size)), x);
}
