/* Pooling, unpooling and resizing, over up to three axes.
 *
 * A task transposes a band of LANES planes, so that a vector is one position in all of them. Then
 * every window, stride and size takes the same loops on whole vectors, led by a table for each axis. */

#if ONCE
/* Output i has the terms from starts[i] to starts[i + 1]. Each has a position among the `length` of
 * the input, and a weight. Under max pooling that is a whole number: this axis's part of the tap's. */
typedef struct { i64 length, out; const i64 *starts, *sources; const void *weights; } Terms;
/* A task makes a `band`: whole rows, or a part of a plane's only row. Each thread has `scratch`
 * vectors. */
typedef struct { i64 kind, planes, scratch; Pair band; Terms z, y, x; } Sweep;

/* The outputs that a band makes along an axis, and the inputs that it reads. */
typedef struct { i64 start, made, first, read; } Range;
INLINE Range range_of(const Terms terms, i64 index, i64 band) {
    const i64 start = index * band, made = MIN(band, terms.out - start);
    const i64 from = terms.starts[start], to = terms.starts[start + made];
    if (from == to) return (Range){start, made, 0, 0};
    return (Range){start, made, terms.sources[from], terms.sources[to - 1] + 1 - terms.sources[from]};
}

enum { WEIGHTED_SUM, MAXIMUM, MAXIMUM_GRADIENT };
#define AHEAD 256 /* Bytes. Not every processor follows so many streams by itself. */
#endif

typedef int16_t NAME(taps) __attribute__((vector_size(2 * LANES), aligned(2)));
typedef ivec NAME(any_ivec) __attribute__((may_alias));
typedef struct { Sweep s; real *in, *out; NAME(taps) *winners; vec *scratch; } NAME(SweepJob);

/* Between `n` vectors and as many values of each plane. The last plane fills the spare lanes. */
static __attribute__((noinline)) void NAME(exchange_lanes)(int stores, vec *vectors, real *values,
                                                           i64 area, i64 planes, i64 n) {
    real *plane[LANES];
    for (int l = 0; l < LANES; l++) plane[l] = values + MIN(l, planes - 1) * area;
    if (n < LANES) {
        for (int l = 0; l < LANES; l++)
            for (int i = 0; i < n; i++) {
                if (stores) plane[l][i] = vectors[i][l];
                else vectors[i][l] = plane[l][i];
            }
    } else if (stores) {
        EACH_OVERLAPPING(i, n) {
            vec v[LANES];
            UNROLL for (int l = 0; l < LANES; l++) v[l] = vectors[i + l];
            NAME(transpose)(v);
            UNROLL for (int l = 0; l < LANES; l++) {
                __builtin_prefetch((char *)(plane[l] + i) + AHEAD, 1);
                AT(plane[l] + i) = v[l];
            }
        }
    } else {
        EACH_OVERLAPPING(i, n) {
            vec v[LANES];
            UNROLL for (int l = 0; l < LANES; l++) {
                __builtin_prefetch((char *)(plane[l] + i) + AHEAD, 0);
                v[l] = AT(plane[l] + i);
            }
            NAME(transpose)(v);
            UNROLL for (int l = 0; l < LANES; l++) vectors[i + l] = v[l];
        }
    }
}

#define EACH_TERM(e, terms, i) \
    for (i64 e = terms.starts[i], stop = terms.starts[(i) + 1]; e < stop; e++)
#define WEIGHT(terms, e) (((const real *)terms.weights)[e])
#define TAP(terms, e) (((const __typeof__(((ivec){0})[0]) *)terms.weights)[e])

/* These three make `n` outputs of one row, whose first is the first in `x`. */

/* As in NumPy's max and argmax, the first of equal values wins, and so does the first NaN. */
INLINE void NAME(challenge)(const int has_nan, const Terms x, i64 n, const vec *in, ivec first_tap,
                            vec *bests, NAME(any_ivec) *winners) {
    for (i64 i = 0; i < n; i++) {
        vec best = bests[i];
        ivec winner = winners[i];
        EACH_TERM(e, x, i) {
            const vec value = in[x.sources[e]];
            const ivec wins = has_nan ? ~(value <= best) & (best == best) : value > best;
            best = has_nan ? CHOOSE(vec, wins, value, best) : NAME(at_least)(best, value);
            winner = CHOOSE(ivec, wins, first_tap + TAP(x, e), winner);
        }
        bests[i] = best, winners[i] = winner;
    }
}

INLINE void NAME(reward)(const Terms x, i64 n, const vec *gy, const NAME(taps) *winners,
                         ivec first_tap, vec *gx) {
    for (i64 i = 0; i < n; i++) {
        vec sum = gx[i];
        EACH_TERM(e, x, i) {
            ivec winner;
#if REAL_BYTES == 4 && VECTOR_BYTES > 16 && !defined(EMULATED) /* GCC takes four instructions. */
            __asm__("vpmovsxwd %1, %0" : "=v"(winner) : "m"(winners[x.sources[e]]));
#else
            winner = __builtin_convertvector(winners[x.sources[e]], ivec);
#endif
            sum += CHOOSE(vec, winner == first_tap + TAP(x, e), gy[x.sources[e]], ZERO);
        }
        gx[i] = sum;
    }
}

INLINE void NAME(weigh)(const Terms x, i64 n, const vec *in, vec *out) {
    for (i64 i = 0; i < n; i++) {
        vec sum = ZERO;
        EACH_TERM(e, x, i) sum += WEIGHT(x, e) * in[x.sources[e]];
        out[i] = sum;
    }
}

INLINE int NAME(any_nan)(const vec *values, i64 n) {
    ivec is_nan = {0};
    for (i64 i = 0; i < n; i++) is_nan |= values[i] != values[i];
    return NAME(total)((vec)is_nan) != 0;
}

static void NAME(sweep_task)(const void *job, i64 task, int thread) {
    const NAME(SweepJob) *j = job;
    const Terms z = j->s.z, y = j->s.y;
    Terms x = j->s.x;
    const i64 in_area = z.length * y.length * x.length, out_area = z.out * y.out * x.out;
    const i64 bands = CEIL_DIV(y.out, j->s.band.y), cuts = CEIL_DIV(x.out, j->s.band.x);
    const i64 slice = task / cuts / bands % z.out, group = task / cuts / bands / z.out;
    const i64 planes = j->s.planes - group * LANES;
    const Range rows = range_of(y, task / cuts % bands, j->s.band.y);
    Range columns = range_of(x, task % cuts, j->s.band.x);
    if (cuts == 1) columns.first = 0, columns.read = x.length;
    const i64 count = rows.read * columns.read, n = columns.made;
    const i64 corner = (slice * y.out + rows.start) * x.out + columns.start;
    x.starts += columns.start;

    vec *made = j->scratch + thread * j->s.scratch, *line = made + rows.made * n;
    vec *loaded = line + MAX(n, columns.read), *end = loaded;
    EACH_TERM(ez, z, slice) {
        const i64 at = (z.sources[ez] * y.length + rows.first) * x.length + columns.first;
        NAME(exchange_lanes)(0, end, j->in + group * LANES * in_area + at, in_area, planes, count);
        end += count;
    }
    const int has_nan = j->s.kind == MAXIMUM && NAME(any_nan)(loaded, end - loaded);
    for (i64 row = 0; row < rows.made; row++) {
        vec *out = made + row * n;
        i64 terms = 0;
        if (j->s.kind == MAXIMUM) for (i64 i = 0; i < n; i++) out[i] = ZERO - INFINITY, line[i] = ZERO;
        if (j->s.kind == MAXIMUM_GRADIENT) for (i64 i = 0; i < n; i++) out[i] = ZERO;
        EACH_TERM(ez, z, slice) EACH_TERM(ey, y, rows.start + row) {
            const vec *in = loaded + (ez - z.starts[slice]) * count;
            in += (y.sources[ey] - rows.first) * columns.read;
            if (j->s.kind == WEIGHTED_SUM) {
                const real weight = WEIGHT(z, ez) * WEIGHT(y, ey);
                if (terms++) for (i64 i = 0; i < columns.read; i++) line[i] += weight * in[i];
                else for (i64 i = 0; i < columns.read; i++) line[i] = weight * in[i];
                continue;
            }
            ivec tap = (ivec){0} + (TAP(z, ez) + TAP(y, ey));
            IN_REGISTER(tap);
            const i64 at = group * in_area + (z.sources[ez] * y.length + y.sources[ey]) * x.length;
            in -= columns.first;
            if (j->s.kind == MAXIMUM_GRADIENT) NAME(reward)(x, n, in, j->winners + at, tap, out);
            else if (has_nan) NAME(challenge)(1, x, n, in, tap, out, (NAME(any_ivec) *)line);
            else NAME(challenge)(0, x, n, in, tap, out, (NAME(any_ivec) *)line);
        }
        if (j->s.kind == MAXIMUM) {
            NAME(taps) *winners = j->winners + group * out_area + corner + row * n;
            for (i64 i = 0; i < n; i++) winners[i] = __builtin_convertvector((ivec)line[i], NAME(taps));
        } else if (j->s.kind == WEIGHTED_SUM) {
            if (!terms) for (i64 i = 0; i < n; i++) out[i] = ZERO;
            else NAME(weigh)(x, n, line - columns.first, out);
        }
    }
    real *to = j->out + group * LANES * out_area + corner;
    NAME(exchange_lanes)(1, made, to, out_area, planes, rows.made * n);
}

/* The winning taps are kept as the kernel has them: (groups, positions, LANES). */
EXPORT void NAME(sweep_planes)(int threads, const Sweep *s, real *in, real *out, void *winners,
                               char *scratch) {
    NAME(SweepJob) job = {*s, in, out, winners, (vec *)(scratch + -(uintptr_t)scratch % 64)};
    const i64 bands = CEIL_DIV(s->y.out, s->band.y) * CEIL_DIV(s->x.out, s->band.x);
    ub_parallel(threads, CEIL_DIV(s->planes, LANES) * s->z.out * bands, NAME(sweep_task), &job);
}

typedef struct { i64 planes, area, per_task; const real *x; real *y; } NAME(PlaneJob);

static void NAME(plane_means_task)(const void *job, i64 task, int thread) {
    const NAME(PlaneJob) j = *(const NAME(PlaneJob) *)job;
    const ivec is_new = (ivec){EACH_LANE(EVERY, 1)} >= (int)(LANES - j.area % LANES);
    for (i64 plane = task * j.per_task; plane < MIN(j.planes, (task + 1) * j.per_task); plane++) {
        const real *x = j.x + plane * j.area;
        vec total = CHOOSE(vec, is_new, AT(x + j.area - LANES), ZERO);
        for (i64 i = 0; i + LANES <= j.area;) { /* In runs, so that a long sum rounds little. */
            const i64 last = MIN(j.area - LANES, i + 255 * LANES);
            vec even = ZERO, odd = ZERO;
            for (; i + LANES <= last; i += 2 * LANES) even += AT(x + i), odd += AT(x + i + LANES);
            if (i <= last) even += AT(x + i), i += LANES;
            total += even + odd;
        }
        j.y[plane] = NAME(total)(total) / j.area;
    }
}

/* Global average pooling, of planes that have at least LANES values. */
EXPORT void NAME(plane_means)(int threads, const Pair *shape, const real *x, real *y) {
    NAME(PlaneJob) job = {shape->y, shape->x, CEIL_DIV(16384, shape->x), x, y};
    ub_parallel(threads, CEIL_DIV(job.planes, job.per_task), NAME(plane_means_task), &job);
}
