/* The sums that make a bias gradient. */

typedef struct { const i64 *shape; const real *images; double *sums; } NAME(SumJob);

static void NAME(sum_task)(const void *job, i64 channel, int thread) {
    const NAME(SumJob) *j = job;
    const i64 area = j->shape[2], run = 256 * LANES; /* Short runs keep the rounding small. */
    double sum = 0;
    vec even = ZERO, odd = ZERO;
    for (i64 image = 0, summed = 0; image < j->shape[0]; image++) {
        const real *plane = j->images + (image * j->shape[1] + channel) * area;
        for (i64 i = 0; i < area;) {
            const i64 end = MIN(area, i + run);
            summed += end - i + LANES;
            for (; i + 2 * LANES <= end; i += 2 * LANES)
                even += AT(plane + i), odd += AT(plane + i + LANES);
            if (i + LANES <= end) even += AT(plane + i), i += LANES;
            if (i < end) odd += NAME(load_where)(FIRST_BITS(end - i), plane + i, ZERO), i = end;
            if (summed >= run) sum += NAME(total)(even + odd), even = odd = ZERO, summed = 0;
        }
    }
    j->sums[channel] = sum + NAME(total)(even + odd);
}

/* `shape` is (images, channels, positions). */
EXPORT void NAME(sum_channels)(int threads, const i64 *shape, const real *images, double *sums) {
    NAME(SumJob) job = {shape, images, sums};
    ub_parallel(threads, shape[1], NAME(sum_task), &job);
}
