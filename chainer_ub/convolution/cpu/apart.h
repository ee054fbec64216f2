/* Runs recorded calls of kernels, a list on each thread. See apart.py. */
#if ONCE
/* Every kernel takes up to eight pointers and ints, which all our platforms pass as whole words. */
typedef void Recorded(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
#define CALL_WORDS 9
#define ARRAY_SHIFT 56

/* `words` has where each list starts, where the last ends, and then the calls: a kernel, its
 * threads, its job, and arguments whose top byte says which of the arrays they point into. */
typedef struct { const i64 *words; intptr_t arrays[6]; } Replay;
#endif

static void NAME(replay_task)(const void *job, i64 list, int thread) {
    const Replay *r = job;
    for (i64 at = r->words[list]; at < r->words[list + 1]; at += CALL_WORDS) {
        const i64 *call = r->words + at;
        intptr_t a[CALL_WORDS];
        for (int i = 3; i < CALL_WORDS; i++)
            a[i] = r->arrays[call[i] >> ARRAY_SHIFT] + call[i] % ((i64)1 << ARRAY_SHIFT);
        ((Recorded *)(intptr_t)call[0])(call[1], call[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    }
}

EXPORT void NAME(replay)(int threads, const i64 *words, real *x, real *w, real *y, real *bias,
                         real *scratch) {
    Replay job = {words, {0, (intptr_t)x, (intptr_t)w, (intptr_t)y, (intptr_t)bias, (intptr_t)scratch}};
    ub_parallel(threads, words[0] - 1, NAME(replay_task), &job);
}

/* A kernel, so that it can be recorded. */
EXPORT void NAME(clear)(int threads, const i64 *count, real *values) {
    memset(values, 0, *count * REAL_BYTES);
}
