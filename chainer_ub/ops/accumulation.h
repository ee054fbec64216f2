/* total += term, where the term's rows are `pitch` apart. */
#define ACCUMULATED_RUN (32768 / REAL_BYTES)

#if ONCE
typedef struct { i64 rows, width, pitch; } Accumulation;
#endif

typedef struct { const Accumulation *a; real *total; const real *term; } NAME(AccumulationJob);

static void NAME(accumulate_task)(const void *job, i64 index, int thread) {
    const NAME(AccumulationJob) *j = job;
    const i64 width = j->a->width, end = MIN(j->a->rows * width, (index + 1) * ACCUMULATED_RUN);
    for (i64 at = index * ACCUMULATED_RUN, count; at < end; at += count) {
        real *restrict total = j->total + at;
        const real *restrict term = j->term + at / width * j->a->pitch + at % width;
        count = MIN(end - at, width - at % width);
        i64 i = 0;
        for (; i + LANES <= count; i += LANES) AT(total + i) += AT(term + i);
        for (; i < count; i++) total[i] += term[i];
    }
}

EXPORT void NAME(accumulate)(int threads, const Accumulation *a, real *total, const real *term) {
    NAME(AccumulationJob) job = {a, total, term};
    const i64 tasks = CEIL_DIV(a->rows * a->width, ACCUMULATED_RUN);
    ub_parallel(threads, tasks, NAME(accumulate_task), &job);
}
