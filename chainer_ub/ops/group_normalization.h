/* Normalizes each group of each sample in (samples, groups, channels, inner), with a scale and a
 * shift for each channel. Layer normalization has one group, and an inner of 1.
 *
 * A group is read from memory for its mean, and from the cache after that. */

#if ONCE
/* A task is one group of `run` samples. `channels` is a group's. */
typedef struct { i64 samples, groups, channels, inner, run; double eps; } GroupShape;
#endif

typedef struct {
    const GroupShape *s;
    const real *x, *gy, *gamma, *beta;
    real *out, *moments, *partial_sums;
} NAME(GroupJob);

/* A group is cut into lines along which a parameter is constant or, if inner is 1, is a vector. */
INLINE vec NAME(group_parameter)(const int is_flat, const real *values, i64 line, i64 k, int count) {
    return is_flat ? NAME(load_lanes)(values + k * LANES, count, ZERO) : ALL(values[line]);
}

/* The mean of x - centre, or of its square. */
INLINE double NAME(group_moment)(const int is_squared, const real *x, i64 size, real centre) {
    double total = 0;
    for (i64 start = 0; start < size; start += 1024 * LANES) {
        const VectorLine line = NAME(line_of_row)(start, MIN(1024 * LANES, size - start));
        NAME(LineSum) sum = {ZERO, ZERO};
        ALONG(line, {
            const vec d = NAME(load_lanes)(x + at, count, ALL(centre)) - centre;
            NAME(add_along)(&sum, k, is_squared ? d * d : d);
        })
        total += NAME(total)(NAME(sums_by_lane)(sum));
    }
    return total / size;
}

static void NAME(normalize_groups_task)(const void *job, i64 index, int thread) {
    const NAME(GroupJob) j = *(const NAME(GroupJob) *)job;
    const GroupShape s = *j.s;
    const i64 group = index % s.groups, first = index / s.groups * s.run, size = s.channels * s.inner;
    const i64 is_flat = s.inner == 1, length = is_flat ? size : s.inner, lines = size / length;
    const real *gamma = j.gamma + group * s.channels, *beta = j.beta + group * s.channels;
    for (i64 sample = first; sample < MIN(s.samples, first + s.run); sample++) {
        const i64 row = sample * s.groups + group;
        const real mean = NAME(group_moment)(0, j.x + row * size, size, 0);
        const real inv_std = 1 / sqrt(NAME(group_moment)(1, j.x + row * size, size, mean) + s.eps);
        j.moments[row] = mean, j.moments[s.samples * s.groups + row] = inv_std;
        for (i64 c = 0; c < lines; c++) {
            const VectorLine line = NAME(line_of_row)(row * size + c * length, length);
            ALONG(line, {
                const vec unit = (NAME(load_lanes)(j.x + at, count, ZERO) - mean) * inv_std;
                const vec scaled = unit * NAME(group_parameter)(is_flat, gamma, c, k, count);
                NAME(store_lanes)(j.out + at, count, scaled + NAME(group_parameter)(is_flat, beta, c, k, count));
            })
        }
    }
}

INLINE void NAME(add_lanes)(real *to, int count, vec term) {
    NAME(store_lanes)(to, count, NAME(load_lanes)(to, count, ZERO) + term);
}

static void NAME(normalize_groups_gradient_task)(const void *job, i64 index, int thread) {
    const NAME(GroupJob) j = *(const NAME(GroupJob) *)job;
    const GroupShape s = *j.s;
    const i64 group = index % s.groups, part = index / s.groups, size = s.channels * s.inner;
    const i64 is_flat = s.inner == 1, length = is_flat ? size : s.inner, lines = size / length;
    const real *gamma = j.gamma + group * s.channels;
    real *ggamma = j.partial_sums + (2 * part * s.groups + group) * s.channels;
    real *gbeta = ggamma + s.groups * s.channels;
    memset(ggamma, 0, s.channels * REAL_BYTES), memset(gbeta, 0, s.channels * REAL_BYTES);
    for (i64 sample = part * s.run; sample < MIN(s.samples, (part + 1) * s.run); sample++) {
        const i64 row = sample * s.groups + group;
        const real mean = j.moments[row], inv_std = j.moments[s.samples * s.groups + row];
        double sum = 0, product = 0; /* Of gy * gamma, and of that times the normalized x. */
        for (i64 c = 0; c < lines; c++) {
            const VectorLine line = NAME(line_of_row)(row * size + c * length, length);
            NAME(LineSum) sums = {ZERO, ZERO}, products = {ZERO, ZERO};
            ALONG(line, {
                const vec unit = (NAME(load_lanes)(j.x + at, count, ALL(mean)) - mean) * inv_std;
                vec gy = NAME(load_lanes)(j.gy + at, count, ZERO);
                if (is_flat) {
                    NAME(add_lanes)(ggamma + k * LANES, count, gy * unit);
                    NAME(add_lanes)(gbeta + k * LANES, count, gy);
                    gy *= NAME(group_parameter)(1, gamma, c, k, count);
                }
                NAME(add_along)(&sums, k, gy), NAME(add_along)(&products, k, gy * unit);
            })
            const real own_sum = NAME(total)(NAME(sums_by_lane)(sums));
            const real own_product = NAME(total)(NAME(sums_by_lane)(products));
            if (!is_flat) ggamma[c] += own_product, gbeta[c] += own_sum;
            sum += own_sum * (is_flat ? 1 : gamma[c]), product += own_product * (is_flat ? 1 : gamma[c]);
        }
        const real shift = sum / size, slope = product / size * inv_std;
        for (i64 c = 0; c < lines; c++) {
            const VectorLine line = NAME(line_of_row)(row * size + c * length, length);
            ALONG(line, {
                const vec centred = NAME(load_lanes)(j.x + at, count, ZERO) - mean;
                const vec gy = NAME(load_lanes)(j.gy + at, count, ZERO);
                const vec scaled = gy * NAME(group_parameter)(is_flat, gamma, c, k, count);
                NAME(store_lanes)(j.out + at, count, (scaled - shift - centred * slope) * inv_std);
            })
        }
    }
}

/* `moments` gets each group's mean, and then each one's inv_std. */
EXPORT void NAME(normalize_groups)(int threads, const GroupShape *s, const real *x, const real *gamma,
                                   const real *beta, real *moments, real *y) {
    NAME(GroupJob) job = {s, x, NULL, gamma, beta, y, moments};
    ub_parallel(threads, CEIL_DIV(s->samples, s->run) * s->groups, NAME(normalize_groups_task), &job);
}

/* `partial_sums` gets the gradients of gamma and of beta, for each run of samples. */
EXPORT void NAME(normalize_groups_gradient)(int threads, const GroupShape *s, const real *x,
                                            const real *gy, const real *gamma, real *moments,
                                            real *partial_sums, real *gx) {
    NAME(GroupJob) job = {s, x, gy, gamma, NULL, gx, moments, partial_sums};
    ub_parallel(threads, CEIL_DIV(s->samples, s->run) * s->groups,
                NAME(normalize_groups_gradient_task), &job);
}
