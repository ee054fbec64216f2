/* The one-dimensional transforms of Winograd's algorithms, on vectors of channels.
 *
 * With n points, they are 0, n/2 - 1 pairs of opposite values, a lone value if n is odd, and
 * infinity. The values are exact in binary. For six points, 5/8 and 3/2 round far less than the
 * textbook's 1 and 2. */
#define MOST_POINTS 8
#define PAIRS(n) (n / 2 - 1)
#define VALUE(n, j) ((real)(n <= 6 ? (j ? 1.5 : 0.625) : j == 0 ? 0.5 : j))
#define LONE(n) VALUE(n, PAIRS(n))
#define SQUARE(n, j) (VALUE(n, j) * VALUE(n, j))

INLINE real NAME(power)(real value, const int exponent) {
    real result = 1;
    UNROLL for (int i = 0; i < exponent; i++) result *= value;
    return result;
}

INLINE double NAME(point_value)(int n, int point) {
    const int pair = (point - 1) / 2;
    return !point ? 0 : point % 2 ? VALUE(n, pair) : -VALUE(n, pair);
}

/* The inverse of a point's Lagrange denominator. It goes with the inputs. */
INLINE real NAME(point_scale)(int n, int point) {
    double product = 1;
    UNROLL for (int other = 0; other < n - 1; other++)
        if (other != point) product *= NAME(point_value)(n, point) - NAME(point_value)(n, other);
    return 1 / product;
}

/* Pairs every other value of `d` with the polynomial whose roots are all pairs but `spared`. */
INLINE vec NAME(vanish)(const int n, const int spared, const vec *d) {
    vec terms[MOST_POINTS / 2];
    int count = PAIRS(n) + (spared < 0);
    UNROLL for (int i = 0; i < count; i++) terms[i] = d[2 * i];
    UNROLL for (int j = 0; j < PAIRS(n); j++) {
        if (j == spared) continue;
        count--;
        UNROLL for (int i = 0; i < MOST_POINTS / 2 - 1; i++)
            if (i < count) terms[i] = terms[i + 1] - SQUARE(n, j) * terms[i];
    }
    return terms[0];
}

/* A tile of n inputs, to the points. A lone value is a root for every point but its own. */
INLINE void NAME(spread)(const int n, const int ins, const int outs, const vec *d, vec *t) {
    vec factored[MOST_POINTS];
    if (n % 2) {
        t[n - 2] = NAME(point_scale)(n, n - 2) * NAME(vanish)(n, -1, d + 1);
        UNROLL for (int i = 0; i < n - 1; i++) factored[i] = d[i + 1] - LONE(n) * d[i];
        d = factored;
    }
    t[0] = NAME(point_scale)(n, 0) * NAME(vanish)(n, -1, d), t[n - 1] = NAME(vanish)(n, -1, d + 1);
    UNROLL for (int j = 0; j < PAIRS(n); j++) {
        vec odd = NAME(vanish)(n, j, d + 1), even = NAME(vanish)(n, j, d + 2);
        const real plus = NAME(point_scale)(n, 2 * j + 1), minus = NAME(point_scale)(n, 2 * j + 2);
        t[2 * j + 1] = plus * (even + VALUE(n, j) * odd);
        t[2 * j + 2] = minus * (even - VALUE(n, j) * odd);
    }
}

/* A filter, or a tile of the output's gradient, evaluated as a polynomial at the points. */
INLINE void NAME(evaluate)(const int n, const int ins, const int outs, const vec *y, vec *t) {
    t[0] = y[0], t[n - 1] = y[ins - 1];
    UNROLL for (int j = 0; j < PAIRS(n) + n % 2; j++) {
        vec sums[2] = {y[0], y[1]};
        UNROLL for (int i = 2; i < ins; i++) sums[i % 2] += NAME(power)(SQUARE(n, j), i / 2) * y[i];
        t[2 * j + 1] = sums[0] + VALUE(n, j) * sums[1];
        if (j < PAIRS(n)) t[2 * j + 2] = sums[0] - VALUE(n, j) * sums[1];
    }
}

/* The adjoint of evaluate: from the points to a tile of output, or to a filter's gradient. */
INLINE void NAME(collect)(const int n, const int ins, const int outs, const vec *t, vec *y) {
    UNROLL for (int j = 0; j < PAIRS(n); j++) {
        vec sums[2] = {t[2 * j + 1] + t[2 * j + 2], t[2 * j + 1] - t[2 * j + 2]};
        UNROLL for (int i = 0; i < outs; i++) {
            vec term = NAME(power)(VALUE(n, j), i) * sums[i % 2];
            y[i] = j ? y[i] + term : term;
        }
    }
    UNROLL for (int i = 0; i < outs; i++) if (n % 2) y[i] += NAME(power)(LONE(n), i) * t[n - 2];
    y[0] += t[0], y[outs - 1] += t[n - 1];
}

/* An axis with one tap has one point. */
INLINE void NAME(keep)(const int n, const int ins, const int outs, const vec *from, vec *to) {
    to[0] = from[0];
}

/* A transform's values are `step` apart, and the next transform's start `advance` further on. */
typedef struct { real *start; i64 step, advance; } NAME(Run);
#define RUN(start, step, advance) ((NAME(Run)){(real *)(start), step, advance})

/* Applies a transform `count` times. It may work in place. */
typedef void NAME(Transform)(const NAME(Run) *from, const NAME(Run) *to, i64 count);

#define TRANSFORM(kind, n, ins, outs)                                                          \
    static void NAME(kind##_##ins##_##outs)(const NAME(Run) *from, const NAME(Run) *to,        \
                                            i64 count) {                                       \
        NAME(Run) in = *from, out = *to;                                                       \
        for (; count--; in.start += in.advance, out.start += out.advance) {                    \
            vec given[ins], made[outs];                                                        \
            UNROLL for (int i = 0; i < ins; i++) given[i] = AT(in.start + i * in.step);        \
            NAME(kind)(n, ins, outs, given, made);                                             \
            UNROLL for (int i = 0; i < outs; i++) AT(out.start + i * out.step) = made[i];      \
        }                                                                                      \
    }
#define EACH_COUNT(f) f(4) f(5) f(6) f(7) f(8)
#define EACH_SIZE(f)                                                    \
    f(4, 2) f(4, 3) f(5, 2) f(5, 4) f(6, 2) f(6, 3) f(6, 4) f(6, 5)     \
    f(7, 2) f(7, 3) f(7, 5) f(7, 6) f(8, 2) f(8, 3) f(8, 4) f(8, 5) f(8, 6) f(8, 7)
#define DEFINE_SPREAD(n) TRANSFORM(spread, n, n, n)
#define DEFINE_PAIR(n, k) TRANSFORM(evaluate, n, k, n) TRANSFORM(collect, n, n, k)
#define LIST_SPREAD(n) [n][n] = NAME(spread_##n##_##n),
#define LIST_EVALUATE(n, k) [n][k] = NAME(evaluate_##k##_##n),
#define LIST_COLLECT(n, k) [n][k] = NAME(collect_##n##_##k),

TRANSFORM(keep, 1, 1, 1)
EACH_COUNT(DEFINE_SPREAD)
EACH_SIZE(DEFINE_PAIR)

/* By the number of points, and of values on the other side. */
static NAME(Transform) *const NAME(to_points)[MOST_POINTS + 1][MOST_POINTS + 1] = {
    [1][1] = NAME(keep_1_1), EACH_SIZE(LIST_EVALUATE) EACH_COUNT(LIST_SPREAD)};
static NAME(Transform) *const NAME(from_points)[MOST_POINTS + 1][MOST_POINTS + 1] = {
    [1][1] = NAME(keep_1_1), EACH_SIZE(LIST_COLLECT)};
