/* The error function and the normal distribution function, on vectors. */

/* erfc(x) for x >= 0, as exp(-x^2) P(t) / (x + K) with t = (x - K) / (x + K). P is the Chebyshev fit,
 * up to where erfc underflows. The rounding of x^2 costs about x^2 units in the last place. */
INLINE vec NAME(tail_of)(vec x) {
    static const real terms[] = {
#if REAL_BYTES == 4
        1.6201095e-4, 6.6079006e-4, -5.3133380e-4, -4.8295852e-3, 8.4190202e-3, 2.8367464e-2,
        -0.17125390, 0.45391354, -0.80465177, 1.0540318
#else
        -3.2839499158483595e-9, -1.5083592087969977e-8, 1.0248395890965648e-8,
        1.2776745639836033e-7, -8.635000002048332e-8, -8.525345427254414e-7, 1.4310068521243716e-6,
        4.6993630237758395e-6, -1.8863428529868883e-5, -3.6373663676526492e-6,
        1.7681338806103107e-4, -4.5505209629396505e-4, -2.809589392482563e-4, 6.1120555609089485e-3,
        -0.02637005333542001, 0.07638151491806539, -0.17401093724004835, 0.3308515878776003,
        -0.5408538313132365, 0.7732087022652446, -0.976548729080882, 1.095995661000491
#endif
    };
    const real k = BY_TYPE(2.5, 4);
    x = NAME(at_most)(x, ALL(28));
    const vec inverse = 1 / (x + k), t = (x - k) * inverse;
    vec sum = t * terms[0] + terms[1]; /* Terms go in pairs, for a shorter chain. */
    UNROLL for (size_t i = 2; i < sizeof terms / sizeof *terms; i += 2)
        sum = sum * (t * t) + (t * terms[i] + terms[i + 1]);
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
