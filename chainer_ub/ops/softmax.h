/* Softmax, its logarithm and its loss, along the middle axis of (outer, classes, inner).
 *
 * Where inner is 1, a line is one row, and its lanes are joined at the end. Otherwise each lane of
 * a line is a column of its own. A line is read again from the cache for each later step. */

#if ONCE
/* With `has_one_gradient`, all positions share the loss's gradient. */
typedef struct { i64 outer, classes, inner, is_log, ignored, has_one_gradient; } SoftmaxShape;
#endif

typedef struct NAME(SoftmaxJob) NAME(SoftmaxJob);
/* Handles the line at `start`, which serves `lanes` positions in (outer, inner) from `position` on. */
typedef void (*NAME(SoftmaxStep))(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position);
struct NAME(SoftmaxJob) {
    const SoftmaxShape *s;
    NAME(SoftmaxStep) step;
    const real *x, *gy, *weights;
    real *out, *log_sums;
    i64 *labels, lines, run;
};

static void NAME(softmax_task)(const void *job, i64 index, int thread) {
    const NAME(SoftmaxJob) *j = job;
    const i64 classes = j->s->classes, inner = j->s->inner, across = CEIL_DIV(inner, LANES);
    for (i64 i = index * j->run; i < MIN(j->lines, (index + 1) * j->run); i++) {
        const i64 outer = inner == 1 ? i : i / across, column = (i - outer * across) * LANES;
        j->step(j, outer * classes * inner + column, MIN(LANES, inner - column), outer * inner + column);
    }
}

static void NAME(for_each_line)(int threads, NAME(SoftmaxJob) job) {
    const SoftmaxShape *s = job.s;
    job.lines = s->outer * CEIL_DIV(s->inner, LANES);
    job.run = CEIL_DIV(4096, s->classes * MIN(s->inner, LANES));
    ub_parallel(threads, CEIL_DIV(job.lines, job.run), NAME(softmax_task), &job);
}

INLINE VectorLine NAME(softmax_line_at)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes) {
    if (j->s->inner == 1) return NAME(line_of_row)(start, j->s->classes);
    return (VectorLine){start, j->s->classes, j->s->inner, lanes, lanes};
}

INLINE vec NAME(softmax_total)(const NAME(SoftmaxJob) *j, NAME(LineSum) sum) {
    const vec sums = NAME(sums_by_lane)(sum);
    return j->s->inner == 1 ? ALL(NAME(total)(sums)) : sums;
}

/* It passes over NaNs, which spoil the sum of the exponentials instead. */
INLINE vec NAME(softmax_peak)(const NAME(SoftmaxJob) *j, VectorLine line) {
    const real *x = j->x;
    vec peak = ALL(-INFINITY);
    ALONG(line, peak = NAME(at_least)(peak, NAME(load_lanes)(x + at, count, ALL(-INFINITY))))
    if (j->s->inner > 1) return peak;
#if LANES > 8
    peak = NAME(at_least)(peak, SHUFFLE(peak, peak, PARTNER, 8));
#endif
#if LANES > 4
    peak = NAME(at_least)(peak, SHUFFLE(peak, peak, PARTNER, 4));
#endif
#if LANES > 2
    peak = NAME(at_least)(peak, SHUFFLE(peak, peak, PARTNER, 2));
#endif
    return NAME(at_least)(peak, SHUFFLE(peak, peak, PARTNER, 1));
}

/* The sum of exp(x - peak). The terms go to `out`, unless it is NULL. */
INLINE vec NAME(sum_of_exponentials)(const NAME(SoftmaxJob) *j, VectorLine line, vec peak, real *out) {
    const real *x = j->x;
    NAME(LineSum) sum = {ZERO, ZERO};
    ALONG(line, {
        const vec term = NAME(exp_of)(NAME(load_lanes)(x + at, count, ALL(-INFINITY)) - peak);
        NAME(add_along)(&sum, k, term);
        if (out) NAME(store_lanes)(out + at, count, term);
    })
    return NAME(softmax_total)(j, sum);
}

static void NAME(softmax_line)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position) {
    const VectorLine line = NAME(softmax_line_at)(j, start, lanes);
    const real *x = j->x;
    real *y = j->out;
    const vec peak = NAME(softmax_peak)(j, line);
    const vec sum = NAME(sum_of_exponentials)(j, line, peak, j->s->is_log ? NULL : y);
    if (j->s->is_log) {
        const vec log_sum = NAME(log_of)(sum);
        ALONG(line, NAME(store_lanes)(y + at, count, NAME(load_lanes)(x + at, count, ZERO) - peak - log_sum))
    } else {
        const vec inverse = 1 / sum;
        ALONG(line, NAME(store_lanes)(y + at, count, NAME(load_lanes)(y + at, count, ZERO) * inverse))
    }
}

static void NAME(softmax_gradient_line)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position) {
    const VectorLine line = NAME(softmax_line_at)(j, start, lanes);
    const real *ys = j->x, *gys = j->gy;
    real *gx = j->out;
    const int is_log = j->s->is_log;
    NAME(LineSum) sum = {ZERO, ZERO};
    ALONG(line, {
        const vec gy = NAME(load_lanes)(gys + at, count, ZERO);
        NAME(add_along)(&sum, k, is_log ? gy : gy * NAME(load_lanes)(ys + at, count, ZERO));
    })
    const vec total = NAME(softmax_total)(j, sum);
    ALONG(line, {
        const vec y = NAME(load_lanes)(ys + at, count, ZERO), gy = NAME(load_lanes)(gys + at, count, ZERO);
        NAME(store_lanes)(gx + at, count, is_log ? gy - NAME(exp_of)(y) * total : y * (gy - total));
    })
}

/* Where a position's label has its score, and what its loss weighs. As in Chainer, an ignored
 * position reads the first class and weighs zero. */
INLINE i64 NAME(labelled)(const NAME(SoftmaxJob) *j, i64 start, i64 position, real *weight) {
    const i64 is_used = j->labels[position] != j->s->ignored, label = is_used ? j->labels[position] : 0;
    *weight = (j->weights ? j->weights[label] : 1) * is_used;
    return start + label * j->s->inner;
}

static void NAME(softmax_loss_line)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position) {
    const VectorLine line = NAME(softmax_line_at)(j, start, lanes);
    const vec peak = NAME(softmax_peak)(j, line);
    const vec log_sum = NAME(log_of)(NAME(sum_of_exponentials)(j, line, peak, NULL));
    const i64 positions = j->s->outer * j->s->inner;
    for (int i = 0; i < lanes; i++) {
        real weight, score = j->x[NAME(labelled)(j, start + i, position + i, &weight)];
        j->out[position + i] = (peak[i] - score + log_sum[i]) * weight;
        j->log_sums[position + i] = log_sum[i], j->log_sums[positions + position + i] = peak[i];
    }
}

static void NAME(softmax_loss_gradient_line)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position) {
    const VectorLine line = NAME(softmax_line_at)(j, start, lanes);
    const real *x = j->x, *peaks = j->log_sums + j->s->outer * j->s->inner;
    real *gx = j->out, scales[LANES];
    i64 places[LANES];
    for (int i = 0; i < lanes; i++) {
        places[i] = NAME(labelled)(j, start + i, position + i, scales + i);
        scales[i] *= j->gy[j->s->has_one_gradient ? 0 : position + i];
    }
#define BY_POSITION(values) (lanes == 1 ? ALL(*(values)) : NAME(load_lanes)(values, lanes, ZERO))
    const vec peak = BY_POSITION(peaks + position), log_sum = BY_POSITION(j->log_sums + position);
    const vec scale = BY_POSITION(scales);
#undef BY_POSITION
    ALONG(line, {
        const vec y = NAME(exp_of)(NAME(load_lanes)(x + at, count, peak) - peak - log_sum);
        NAME(store_lanes)(gx + at, count, y * scale);
    })
    for (int i = 0; i < lanes; i++) gx[places[i]] -= scales[i];
}

/* For columns only. As in NumPy, the first NaN wins, or else the first of the greatest. */
static void NAME(best_class_line)(const NAME(SoftmaxJob) *j, i64 start, i64 lanes, i64 position) {
    const VectorLine line = NAME(softmax_line_at)(j, start, lanes);
    vec best = ALL(-INFINITY);
    ivec winner = {0}, candidate = {0};
    ALONG(line, {
        const vec score = NAME(load_lanes)(j->x + at, count, ZERO);
        const ivec wins = ~(score <= best) & (best == best);
        best = CHOOSE(vec, wins, score, best), winner = CHOOSE(ivec, wins, candidate, winner);
        candidate += 1;
    })
    for (int i = 0; i < lanes; i++) j->labels[position + i] = winner[i];
}

EXPORT void NAME(softmax)(int threads, const SoftmaxShape *s, const real *x, real *y) {
    NAME(for_each_line)(threads, (NAME(SoftmaxJob)){s, NAME(softmax_line), x, .out = y});
}

EXPORT void NAME(softmax_gradient)(int threads, const SoftmaxShape *s, const real *y, const real *gy,
                                   real *gx) {
    NAME(for_each_line)(threads, (NAME(SoftmaxJob)){s, NAME(softmax_gradient_line), y, gy, .out = gx});
}

/* `log_sums` gets each position's log(sum(exp(x - peak))), and then each one's peak. */
EXPORT void NAME(softmax_loss)(int threads, const SoftmaxShape *s, const real *x, i64 *labels,
                               const real *weights, real *log_sums, real *losses) {
    NAME(for_each_line)(threads, (NAME(SoftmaxJob)){s, NAME(softmax_loss_line), x, NULL, weights,
                                                    losses, log_sums, labels});
}

EXPORT void NAME(softmax_loss_gradient)(int threads, const SoftmaxShape *s, const real *x, i64 *labels,
                                        const real *weights, real *log_sums, const real *gy, real *gx) {
    NAME(for_each_line)(threads, (NAME(SoftmaxJob)){s, NAME(softmax_loss_gradient_line), x, gy,
                                                    weights, gx, log_sums, labels});
}

EXPORT void NAME(best_class)(int threads, const SoftmaxShape *s, const real *x, i64 *labels) {
    NAME(for_each_line)(threads, (NAME(SoftmaxJob)){s, NAME(best_class_line), x, .labels = labels});
}
