/* ReLU, its gradient, and the sums that join a residual network's branches. */

#include "exponential.h"

#define ELEMENT_RUN (65536 / REAL_BYTES)

typedef struct { i64 size; const real *a, *b; real *out; } NAME(ElementJob);

/* NaNs pass through both, as they do in NumPy's maximum and product. */
INLINE vec NAME(relu_of)(vec x, vec unused) { return CHOOSE(vec, x <= 0, ZERO, x); }
INLINE vec NAME(relu_gradient_of)(vec y, vec gy) { return gy * CHOOSE(vec, y > 0, ZERO + 1, ZERO); }
INLINE vec NAME(add_of)(vec a, vec b) { return a + b; }

#define ELEMENTWISE(name)                                                                        \
    static void NAME(name##_task)(const void *job, i64 index, int thread) {                      \
        const NAME(ElementJob) j = *(const NAME(ElementJob) *)job;                               \
        const int streams = NAME(is_streamed)(j.out, j.size);                                    \
        i64 i = index * ELEMENT_RUN, end = MIN(j.size, i + ELEMENT_RUN);                         \
        for (; i + LANES <= end; i += LANES)                                                     \
            NAME(store)(streams, j.out + i, NAME(name##_of)(AT(j.a + i), AT(j.b + i)));          \
        for (; i < end; i++) j.out[i] = NAME(name##_of)((vec){j.a[i]}, (vec){j.b[i]})[0];        \
        if (streams) END_STREAM();                                                               \
    }                                                                                            \
    EXPORT void NAME(name)(int threads, const i64 *size, const real *a, const real *b, real *out) { \
        NAME(ElementJob) job = {*size, a, b, out};                                               \
        ub_parallel(threads, CEIL_DIV(*size, ELEMENT_RUN), NAME(name##_task), &job);             \
    }

ELEMENTWISE(relu)
ELEMENTWISE(relu_gradient)
ELEMENTWISE(add)
