/* Optimizers' updates, of many tensors in one call. A task takes one chunk through all its stages.
 *
 * Replicas must stay alike, so the bits depend on neither the threads nor the instruction set:
 * the operations are Chainer's, in its order, and each is rounded. */

#if ONCE
#include <stdlib.h>

/* In the order of Kind in update.py, which says what each one's coefficients are. */
enum { STAGE_DECAY, STAGE_CLIP, STAGE_SCALE, STAGE_SGD, STAGE_MOMENTUM, STAGE_NESTEROV,
       STAGE_RMSPROP, STAGE_ADAM };
typedef struct { double kind, keeps_denormals, k[8]; } UpdateStage;
/* The arrays are the gradient, the weights and the rule's state: NumPy's objects until
 * `update_layout` has put their data in their place. */
typedef struct { i64 first_chunk, size, first_stage, stages, arrays[5]; } UpdateTensor;
/* Every tensor takes the `shared` stages. With `squares`, that ends in a sum for each chunk,
 * and otherwise in the tensor's own stages. */
typedef struct {
    const UpdateTensor *tensors;
    const UpdateStage *stages;
    i64 count, first_shared, shared;
    double *squares;
} UpdateJob;
/* What follows Python's header in an array and in a dtype, in NumPy 1 and 2 alike. */
typedef struct { void *data; int ndim; const intptr_t *shape, *strides; char *base, *dtype; int flags; } NumpyArray;
typedef struct { void *scalar; char kind, letter, order; } NumpyType;
#define NUMPY_CARRAY 0x501
typedef struct { i64 start, end; } UpdateSpan;
static int by_start(const void *a, const void *b) {
    const i64 first = ((const UpdateSpan *)a)->start, second = ((const UpdateSpan *)b)->start;
    return (first > second) - (first < second);
}
#define UPDATE_CHUNK 16384
#define UPDATE_SUMS (128 / REAL_BYTES) /* As many running sums on every instruction set. */

/* The moments of a unit that has died decay into denormals and stay there, where some processors
 * take a hundred times as long. */
#if defined(__x86_64__)
#define WITHOUT_DENORMALS 0x8040
#define READ_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode))
#define WRITE_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
#define WITHOUT_DENORMALS (1 << 24)
#define READ_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define WRITE_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#else
#define WITHOUT_DENORMALS 0
#define READ_MODE(mode) (void)(mode)
#define WRITE_MODE(mode) (void)(mode)
#endif
#endif

/* Keeps a product from being fused with the sum that follows. */
INLINE vec NAME(rounded)(vec product) {
#if defined(__x86_64__) && !defined(EMULATED)
    __asm__("" : "+x"(product));
#elif defined(__aarch64__) && !defined(EMULATED)
    __asm__("" : "+w"(product));
#else
    __asm__("" : "+m"(product));
#endif
    return product;
}
#define TIMES(a, b) NAME(rounded)((a) * (b))

INLINE vec NAME(exact_root)(vec x) {
#if defined(__x86_64__) && !defined(EMULATED) && VECTOR_BYTES == 16
    __asm__(PACKED("sqrt") "%0, %0" : "+x"(x));
#elif defined(__x86_64__) && !defined(EMULATED)
    __asm__(PACKED("vsqrt") "%0, %0" : "+v"(x));
#else
    for (int l = 0; l < LANES; l++) x[l] = REAL_BYTES == 4 ? sqrtf(x[l]) : sqrt(x[l]);
#endif
    return x;
}

/* `n` is a multiple of LANES. */
static __attribute__((noinline)) void NAME(update_vectors)(const UpdateStage *stage,
                                                           real *const *arrays, i64 n) {
    real *g = arrays[0], *w = arrays[1], *m = arrays[2], *v = arrays[3], *most = arrays[4];
    vec k[8];
    UNROLL for (int i = 0; i < 8; i++) k[i] = ALL(stage->k[i]);
#define EACH_UPDATED for (i64 i = 0; i < n; i += LANES)
    switch ((int)stage->kind) {
    case STAGE_DECAY:
        EACH_UPDATED AT(g + i) += TIMES(k[0], AT(w + i));
        break;
    case STAGE_CLIP:
        EACH_UPDATED AT(g + i) = NAME(at_most)(NAME(at_least)(AT(g + i), k[0]), k[1]);
        break;
    case STAGE_SCALE:
        EACH_UPDATED AT(g + i) *= k[0];
        break;
    case STAGE_SGD:
        EACH_UPDATED AT(w + i) -= TIMES(k[0], AT(g + i));
        break;
    case STAGE_MOMENTUM:
        EACH_UPDATED {
            const vec velocity = TIMES(k[0], AT(m + i)) - TIMES(k[1], AT(g + i));
            AT(w + i) += TIMES(k[2], velocity), AT(m + i) = velocity;
        }
        break;
    case STAGE_NESTEROV:
        EACH_UPDATED {
            const vec velocity = TIMES(k[0], AT(m + i)) - TIMES(k[1], AT(g + i));
            AT(w + i) = AT(w + i) + TIMES(k[2], velocity) - TIMES(k[3], AT(g + i));
            AT(m + i) = velocity;
        }
        break;
    case STAGE_RMSPROP:
        EACH_UPDATED {
            const vec x = AT(g + i), square = TIMES(k[0], AT(m + i)) + TIMES(k[1] * x, x);
            AT(w + i) -= k[2] * x / (NAME(exact_root)(square + k[3]) + k[4]), AT(m + i) = square;
        }
        break;
    case STAGE_ADAM:
        EACH_UPDATED {
            for (int a = 0; a < 4; a++) __builtin_prefetch((char *)(arrays[a] + i) + 2048);
            const vec x = AT(g + i), before = AT(w + i);
            vec mean = AT(m + i), square = AT(v + i);
            AT(m + i) = mean += TIMES(k[0], x - mean);
            AT(v + i) = square += TIMES(k[1], TIMES(x, x) - square);
            if (most) {
                const vec old = AT(most + i);
                AT(most + i) = square = CHOOSE(vec, (old >= square) | (old != old), old, square);
            }
            vec rate = k[2] / (NAME(exact_root)(square) + k[3]);
            rate = NAME(at_most)(NAME(at_least)(rate, k[4]), k[5]);
            AT(w + i) = TIMES(k[6], before) + TIMES(k[7], rate * mean);
        }
    }
}

static void NAME(update_stages)(const UpdateStage *stage, i64 count, real *const *arrays, i64 n) {
    if (!count) return;
    uint64_t usual = 0;
    READ_MODE(usual);
    for (; count--; stage++) {
        const uint64_t mode = stage->keeps_denormals ? usual : usual | WITHOUT_DENORMALS;
        WRITE_MODE(mode);
        NAME(update_vectors)(stage, arrays, n);
    }
    WRITE_MODE(usual);
}

static double NAME(sum_of_squares)(const real *g, i64 n) {
    vec sums[UPDATE_SUMS / LANES] = {0};
    real last[UPDATE_SUMS] = {0};
    memcpy(last, g + n - n % UPDATE_SUMS, n % UPDATE_SUMS * REAL_BYTES);
    for (i64 i = 0; i < n; i += UPDATE_SUMS) {
        const real *from = i + UPDATE_SUMS <= n ? g + i : last;
        UNROLL for (int s = 0; s < UPDATE_SUMS / LANES; s++)
            sums[s] += TIMES(AT(from + s * LANES), AT(from + s * LANES));
    }
    double total = 0;
    memcpy(last, sums, sizeof last);
    for (int s = 0; s < UPDATE_SUMS; s++) total += last[s];
    return total;
}

static void NAME(update_task)(const void *job, i64 chunk, int thread) {
    const UpdateJob *j = job;
    const UpdateTensor *t = j->tensors;
    for (i64 left = j->count; left > 1; left -= left / 2)
        if (t[left / 2].first_chunk <= chunk) t += left / 2;
    const i64 start = (chunk - t->first_chunk) * UPDATE_CHUNK, n = MIN(UPDATE_CHUNK, t->size - start);
    const i64 whole = n - n % LANES, own = j->squares ? 0 : t->stages;
    real *arrays[5], *ends[5], padded[5][LANES];
    for (int a = 0; a < 5; a++) arrays[a] = t->arrays[a] ? (real *)t->arrays[a] + start : NULL;
    NAME(update_stages)(j->stages + j->first_shared, j->shared, arrays, whole);
    NAME(update_stages)(j->stages + t->first_stage, own, arrays, whole);
    if (whole < n && j->shared + own) {
        const i64 bytes = (n - whole) * REAL_BYTES;
        memset(padded, 0, sizeof padded);
        for (int a = 0; a < 5; a++)
            ends[a] = arrays[a] ? memcpy(padded[a], arrays[a] + whole, bytes) : NULL;
        NAME(update_stages)(j->stages + j->first_shared, j->shared, ends, LANES);
        NAME(update_stages)(j->stages + t->first_stage, own, ends, LANES);
        for (int a = 0; a < 5; a++) /* A gradient that no stage changes may be read-only. */
            if (arrays[a] && memcmp(arrays[a] + whole, padded[a], bytes))
                memcpy(arrays[a] + whole, padded[a], bytes);
    }
    if (j->squares) j->squares[chunk] = NAME(sum_of_squares)(arrays[0], n);
}

/* Python would take longer over each array than a small one's update does. `sizes` has the count of
 * tensors, the size of Python's header and NumPy's class, and gets the values and the chunks.
 * Returns zero, or the number of an obstacle in update.py. */
EXPORT int NAME(update_layout)(int threads, i64 *sizes, UpdateTensor *tensors, UpdateSpan *spans) {
    const i64 header = sizes[1];
    UpdateSpan *span = spans;
    for (UpdateTensor *t = tensors; t < tensors + sizes[0]; t++) {
        const NumpyArray *first = (NumpyArray *)(t->arrays[0] + header);
        for (int a = 0; a < 5 && t->arrays[a]; a++) {
            const NumpyArray *array = (NumpyArray *)(t->arrays[a] + header);
            if (((const intptr_t *)array)[-1] != sizes[2]) return 1;
            const NumpyType *type = (NumpyType *)(array->dtype + header);
            if (type->letter != (REAL_BYTES == 4 ? 'f' : 'd') || type->order != '=') return 1;
            if (array->ndim != first->ndim) return 2;
            t->size = 1;
            for (int axis = 0; axis < array->ndim; t->size *= array->shape[axis++])
                if (array->shape[axis] != first->shape[axis]) return 2;
            if ((array->flags & NUMPY_CARRAY) != NUMPY_CARRAY) return 3;
            t->arrays[a] = (intptr_t)array->data;
            if (t->size) *span++ = (UpdateSpan){t->arrays[a], t->arrays[a] + t->size * REAL_BYTES};
        }
        t->first_chunk = sizes[4];
        sizes[3] += t->size, sizes[4] += CEIL_DIV(t->size, UPDATE_CHUNK);
    }
    qsort(spans, span - spans, sizeof *span, by_start);
    for (; spans + 1 < span; spans++)
        if (spans[1].start < spans[0].end) return 4;
    return 0;
}

EXPORT void NAME(update)(int threads, const i64 *sizes, const UpdateTensor *tensors,
                         const UpdateStage *stages, double *squares) {
    UpdateJob job = {tensors, stages, sizes[0], sizes[1], sizes[2], squares};
    ub_parallel(threads, sizes[3], NAME(update_task), &job);
}
