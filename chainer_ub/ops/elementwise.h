/* Formulas of up to three arrays: activations, arithmetic, and their gradients. A gradient's last
 * array is the output's gradient. elementwise.py has each one again, in array code. */

#include "exponential.h"

#include "broadcast.h"
#include "error_function.h"

/* A product with this lets NaNs through, as one with NumPy's booleans does. */
#define ONE_IF(condition) ((vec)((condition) & (ivec)ALL(1)))

INLINE vec NAME(clip_of)(vec x, real least, real most) {
    return NAME(at_most)(NAME(at_least)(x, ALL(least)), ALL(most));
}

INLINE vec NAME(root_of)(vec x) {
#if VECTOR_BYTES > 16 && !defined(EMULATED)
    __asm__(PACKED("vsqrt") "%1, %0" : "=v"(x) : "v"(x));
#else
    for (int i = 0; i < LANES; i++) x[i] = REAL_BYTES == 4 ? sqrtf(x[i]) : sqrt(x[i]);
#endif
    return x;
}

INLINE vec NAME(whole_power_of)(vec x, int exponent) {
    const vec base = exponent < 0 ? 1 / x : x;
    vec power = ALL(1);
    for (int left = exponent < 0 ? -exponent : exponent; left; left--) power *= base;
    return power;
}

/* log(1 + exp(-|x|)), as 2 atanh(s) with s at most a third. */
INLINE vec NAME(softplus_excess_of)(vec x) {
    const vec small = NAME(exp_of)((vec)((ivec)x | SIGN_BIT)), s = small / (2 + small), square = s * s;
    vec sum = ZERO;
    UNROLL for (int k = REAL_BYTES == 4 ? 6 : 16; k >= 0; k--) sum = sum * square + (real)(2. / (2 * k + 1));
    return sum * s;
}

INLINE vec NAME(swish_gradient_of)(vec scaled) {
    const vec gate = NAME(sigmoid_of)(scaled);
    return gate + scaled * gate * (1 - gate);
}

INLINE vec NAME(swish_beta_gradient_of)(vec x, vec beta) {
    const vec y = x * NAME(sigmoid_of)(beta * x);
    return y * (x - y);
}

EVALUATION(identity, NULL)
FORMULA(add, a + b)
FORMULA(subtract, a - b)
FORMULA(times, a * b)
FORMULA(divide, a / b)
FORMULA(divisor_gradient, -(c / b) * a / b)
FORMULA(where, CHOOSE(vec, a != 0, b, c))

FORMULA(negative, -a)
FORMULA(plus_constant, a + p)
FORMULA(from_constant, p - a)
FORMULA(times_constant, a * p)
FORMULA(under_constant, p / a)
FORMULA(under_constant_gradient, -p * b / (a * a))
FORMULA(power, NAME(whole_power_of)(a, p))
FORMULA(power_gradient, p * NAME(whole_power_of)(a, p - 1) * b)
FORMULA(sqrt, NAME(root_of)(a))
FORMULA(sqrt_gradient, b / (2 * a))
FORMULA(absolute, NAME(absolute_of)(a))
FORMULA(absolute_gradient, CHOOSE(vec, a == a, ONE_IF(a > 0) - ONE_IF(a < 0), a) * b)
FORMULA(exp, NAME(exp_of)(a))
FORMULA(log, NAME(log_of)(a))
FORMULA(erf, NAME(erf_of)(a))
FORMULA(erfc, NAME(erfc_of)(a))
FORMULA(ndtr, NAME(ndtr_of)(a))
FORMULA(bell_gradient, p * NAME(exp_of)(q * a * a) * b)

FORMULA(relu, NAME(at_least)(a, ZERO))
FORMULA(relu_gradient, b * ONE_IF(a > 0))
FORMULA(leaky_relu, CHOOSE(vec, a <= 0, a * p, a))
FORMULA(leaky_relu_gradient, CHOOSE(vec, a <= 0, b * p, b))
FORMULA(clip, NAME(clip_of)(a, p, q))
FORMULA(clip_gradient, b * ONE_IF((a >= p) & (a <= q)))
FORMULA(clipped_relu_gradient, b * ONE_IF((a > p) & (a < q)))
FORMULA(hard_sigmoid, NAME(clip_of)(a * (real)0.2 + (real)0.5, 0, 1))
FORMULA(hard_sigmoid_gradient, b * ONE_IF(NAME(absolute_of)(a) < (real)2.5) * (real)0.2)
FORMULA(elu, CHOOSE(vec, a <= 0, p * NAME(expm1_of)(NAME(at_most)(a, ZERO)), a))
FORMULA(elu_gradient, CHOOSE(vec, a > 0, ALL(1), a + p) * b)
FORMULA(sigmoid, NAME(sigmoid_of)(a))
FORMULA(sigmoid_gradient, b * a * (1 - a))
FORMULA(tanh, NAME(tanh_of)(a))
FORMULA(tanh_gradient, b * (1 - a * a))
FORMULA(softplus, (NAME(at_least)(p * a, ZERO) + NAME(softplus_excess_of)(p * a)) * q)
FORMULA(softplus_gradient, NAME(sigmoid_of)(p * a) * b)
FORMULA(silu, a * NAME(sigmoid_of)(a))
FORMULA(silu_gradient, NAME(swish_gradient_of)(a) * b)
FORMULA(swish, a * NAME(sigmoid_of)(a * b))
FORMULA(swish_gradient, NAME(swish_gradient_of)(a * b) * c)
FORMULA(swish_beta_gradient, NAME(swish_beta_gradient_of)(a, b) * c)
FORMULA(prelu, CHOOSE(vec, a >= 0, a, a * b))
FORMULA(prelu_gradient, CHOOSE(vec, a >= 0, c, c * b))
FORMULA(prelu_slope_gradient, CHOOSE(vec, a >= 0, ZERO, a * b))
FORMULA(ndtr_gate_gradient, c * b + c * a * p * NAME(exp_of)(q * a * a))

FORMULA(squared_error, (a - b) * (a - b))
FORMULA(squared_error_gradient, c * (a - b) * p)
FORMULA(sigmoid_loss, ONE_IF(b != p) * (NAME(softplus_excess_of)(a) - a * (b - ONE_IF(a >= 0))))
FORMULA(sigmoid_loss_gradient, c * ONE_IF(b != p) * (NAME(sigmoid_of)(a) - b) * q)
