/* Max pooling, vectorized along output rows. A task is one plane.
 *
 * As in NumPy's max and argmax, the first of equal values wins, and so does the first NaN. The
 * padding is minus infinity. */

#if ONCE
typedef struct { i64 planes; Pair plane, out, kernel, stride, pad; } Pooling;
#endif

typedef struct { const Pooling *p; real *x, *y; int8_t *winners; } NAME(PoolJob);
typedef int8_t NAME(bytes) __attribute__((vector_size(LANES)));

/* The windows of the outputs from (row, column) on. `step` is the stride if whole vectors can be
 * read there, and otherwise zero. */
INLINE void NAME(pool_windows)(const int step, const NAME(PoolJob) *j, i64 plane, i64 row,
                               i64 column) {
    const Pooling *p = j->p;
    const i64 top = row * p->stride.y - p->pad.y, left = column * p->stride.x - p->pad.x;
    const i64 count = MIN(LANES, p->out.x - column), width = p->plane.x;
    const int is_inside = left >= 0 && left + (count - 1) * step + p->kernel.x <= width;
    const vec lowest = ZERO - INFINITY;
    const ivec apart = {EACH_LANE(EVERY, step)};
    vec best = lowest;
    ivec winner = {0};
    for (i64 y = MAX(0, -top); y < MIN(p->kernel.y, p->plane.y - top); y++) {
        const i64 start = (plane * p->plane.y + top + y) * width + left;
        ivec tap = (ivec){0} + (int)(y * p->kernel.x);
        for (i64 x = 0; x < p->kernel.x; x++, tap += 1) {
            vec value = step ? NAME(load_apart)(step, j->x + start + x) : lowest;
            if (!step) {
                for (i64 l = 0, at = x; l < count; l++, at += p->stride.x)
                    if ((size_t)(left + at) < (size_t)width) value[l] = j->x[start + at];
            } else if (!is_inside) {
                int from = MIN(2 * LANES, MAX(0, -left - x));
                int to = MAX(0, MIN(2 * LANES, width - left - x));
                value = CHOOSE(vec, (apart >= from) & (apart < to), value, lowest);
            }
            const ivec wins = ~(value <= best) & (best == best);
            best = CHOOSE(vec, wins, value, best), winner = CHOOSE(ivec, wins, tap, winner);
        }
    }
    const i64 at = (plane * p->out.y + row) * p->out.x + column;
    const NAME(bytes) taps = __builtin_convertvector(winner, NAME(bytes));
    /* What spills into the plane's later rows is overwritten. */
    if (row * p->out.x + column + LANES <= p->out.y * p->out.x) {
        AT(j->y + at) = best, memcpy(j->winners + at, &taps, LANES);
    } else {
        for (i64 l = 0; l < count; l++) j->y[at + l] = best[l], j->winners[at + l] = taps[l];
    }
}

static void NAME(pool_task)(const void *job, i64 plane, int thread) {
    const Pooling shape = *((const NAME(PoolJob) *)job)->p, *p = &shape;
    NAME(PoolJob) j = *(const NAME(PoolJob) *)job;
    j.p = p; /* A copy that stores of bytes cannot alias. */
    const i64 area = p->plane.y * p->plane.x;
    for (i64 row = 0; row < p->out.y; row++) {
        const i64 top = MAX(0, row * p->stride.y - p->pad.y), bottom = MIN(p->plane.y,
                                                                           top + p->kernel.y);
        const i64 first = plane * area + top * p->plane.x - p->pad.x;
        const i64 last = first + (bottom - 1 - top) * p->plane.x + p->kernel.x;
        for (i64 column = 0; column < p->out.x; column += LANES) {
            const int is_in_array = first + column * p->stride.x >= 0 &&
                                    last + (column + LANES) * p->stride.x <= p->planes * area;
            if (is_in_array && p->stride.x == 2) NAME(pool_windows)(2, &j, plane, row, column);
            else if (is_in_array && p->stride.x == 1) NAME(pool_windows)(1, &j, plane, row, column);
            else NAME(pool_windows)(0, &j, plane, row, column);
        }
    }
}

static void NAME(pool_gradient_task)(const void *job, i64 plane, int thread) {
    const NAME(PoolJob) *j = job;
    const Pooling p = *j->p;
    real *gx = j->x + plane * p.plane.y * p.plane.x;
    const real *gy = j->y + plane * p.out.y * p.out.x;
    const int8_t *winner = j->winners + plane * p.out.y * p.out.x;
    Pair taps[INT8_MAX + 1], *tap = taps;
    for (i64 y = 0; y < p.kernel.y; y++)
        for (i64 x = 0; x < p.kernel.x; x++) *tap++ = (Pair){y - p.pad.y, x - p.pad.x};
    NAME(fill)(gx, 0, p.plane.y * p.plane.x);
    for (i64 row = 0; row < p.out.y; row++)
        for (i64 column = 0; column < p.out.x; column++, gy++, winner++) {
            size_t y = row * p.stride.y + taps[*winner].y, x = column * p.stride.x + taps[*winner].x;
            if (y < (size_t)p.plane.y && x < (size_t)p.plane.x) gx[y * p.plane.x + x] += *gy;
        }
}

EXPORT void NAME(max_pool)(int threads, const Pooling *p, real *x, real *y, int8_t *winners) {
    NAME(PoolJob) job = {p, x, y, winners};
    ub_parallel(threads, p->planes, NAME(pool_task), &job);
}

EXPORT void NAME(max_pool_gradient)(int threads, const Pooling *p, real *gx, real *gy,
                                    int8_t *winners) {
    NAME(PoolJob) job = {p, gx, gy, winners};
    ub_parallel(threads, p->planes, NAME(pool_gradient_task), &job);
}

#include "copies.h"
#include "update.h"
