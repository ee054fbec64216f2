/* Batch normalization, with the activation that follows it. A channel is read for the sums and
 * again, from the cache, for the result.
 *
 * A channel with long rows is summed along them. Channels with short rows go together, with a sum
 * and coefficients for each column. */
#define MOST_COLUMNS 512
#define SHORTEST_ROW 16
/* So many terms are summed as `real` before they join a double. */
#define SHORT_SUM 64

#if ONCE
/* Values up to zero are multiplied by `slope`, and all are then held between `low` and `high`. The
 * gradient is multiplied by `leak` below `first`, and by `beyond` above `last` and at a NaN. */
typedef struct { double slope, low, high, first, last, leak, beyond; } Activation;

/* The middle axis of (outer, channels, inner) is normalized, `run` channels to a task. With
 * `is_fixed`, the statistics are given and do not depend on x. */
typedef struct {
    i64 outer, channels, inner, run, gy_pitch, is_fixed, is_activated;
    double eps;
    Activation activation;
} Normalization;
#endif

/* `scale` and `shift` are the forward pass's, which tell where the activation passed. */
typedef struct {
    const Normalization *n;
    const real *x, *gy;
    real *out;
    const real *gamma, *shift;
    real *mean, *var, *inv_std, *scale, *gamma_gradient, *beta_gradient;
} NAME(NormalJob);

/* With d = x - centre, y is d * scale + shift, and gx is d * drift + offset + gy * gain. */
#if ONCE
enum { CENTRE, SCALE, SHIFT, DRIFT, OFFSET, GAIN, TERMS };
#endif

/* Some channels, as `outer` rows. Each term has a value for each column, or one for all. */
typedef struct {
    i64 first, channels, inner, outer, pitch, gy_pitch;
    const real *x, *gy;
    real *out, terms[TERMS][MOST_COLUMNS];
    double sum[MOST_COLUMNS], product[MOST_COLUMNS];
} NAME(Slab);

typedef struct { vec slope, low, high, first, last, leak, beyond; } NAME(Bends);

INLINE NAME(Bends) NAME(bends)(const Activation *a) {
    return (NAME(Bends)){(real)a->slope - ZERO, (real)a->low - ZERO,  (real)a->high - ZERO,
                         (real)a->first - ZERO, (real)a->last - ZERO, (real)a->leak - ZERO,
                         (real)a->beyond - ZERO};
}

INLINE void NAME(set_term)(NAME(Slab) *s, int term, i64 channel, real value) {
    if (s->inner >= SHORTEST_ROW) s->terms[term][0] = value;
    else NAME(fill)(s->terms[term] + channel * s->inner, value, s->inner);
}

/* What is summed, or scaled by the gain: gy, behind the activation if there is one. */
INLINE vec NAME(incoming)(const int activated, const NAME(Bends) *b, const vec *t, vec d, vec gy) {
    if (!activated) return gy;
    const vec y = d * t[SCALE] + t[SHIFT];
    const vec passed = CHOOSE(vec, y < b->first, gy * b->leak, gy);
    return CHOOSE(vec, y <= b->last, passed, gy * b->beyond);
}

INLINE vec NAME(outgoing)(const int has_gy, const int activated, const NAME(Bends) *b,
                          const vec *t, vec x, vec gy) {
    const vec d = x - t[CENTRE];
    if (has_gy) {
        vec drifted = d * t[DRIFT] + t[OFFSET];
        return NAME(incoming)(activated, b, t, d, gy) * t[GAIN] + drifted;
    }
    vec y = d * t[SCALE] + t[SHIFT];
    if (!activated) return y;
    y = CHOOSE(vec, y <= 0, y * b->slope, y);
    y = CHOOSE(vec, y < b->low, b->low, y);
    return CHOOSE(vec, y > b->high, b->high, y);
}

/* Up to LANES values. */
INLINE vec NAME(load_up_to)(const real *from, i64 count) {
    if (count >= LANES) return AT(from);
    vec v = ZERO;
    memcpy(&v, from, count * REAL_BYTES);
    return v;
}

/* The processor's own prefetching suits only rows of many pages. Shorter ones fetch the next row
 * or the one after, and the shortest the next channel's. */
INLINE i64 NAME(distance_ahead)(const NAME(Slab) *s, i64 pitch) {
    const i64 bytes = s->inner * REAL_BYTES;
    return bytes < 1024 ? s->inner : bytes < 2048 ? 2 * pitch : bytes < 8192 ? pitch : 0;
}

#define LANE_NUMBER(i, unused) i

INLINE void NAME(sum_along_rows)(const int has_gy, const int activated, NAME(Slab) *s,
                                 const NAME(Bends) *b) {
    vec t[TERMS];
    UNROLL for (int k = 0; k <= SHIFT; k++) t[k] = s->terms[k][0] - ZERO;
    const i64 inner = s->inner, whole = inner - inner % LANES;
    const i64 ahead = NAME(distance_ahead)(s, s->pitch);
    const i64 gy_ahead = NAME(distance_ahead)(s, s->gy_pitch);
    /* A row's last vector overlaps the one before it. */
    const vec newness = (vec){EACH_LANE(LANE_NUMBER, 0)} - (real)(LANES - inner % LANES);
    /* Two of each take turns, so that an addition need not wait for the last. */
    vec sum = ZERO, product = ZERO, other_sum = ZERO, other_product = ZERO;
#define ADD(i, KEPT)                                                              \
    {                                                                             \
        __builtin_prefetch(x + i + ahead);                                        \
        if (has_gy) __builtin_prefetch(gy + i + gy_ahead);                        \
        vec d = AT(x + i) - t[CENTRE];                                            \
        vec a = has_gy ? NAME(incoming)(activated, b, t, d, AT(gy + i)) : d;      \
        a = KEPT(a), d = KEPT(d);                                                 \
        const vec next_sum = sum + a, next_product = product + a * d;             \
        sum = other_sum, product = other_product;                                 \
        other_sum = next_sum, other_product = next_product;                       \
    }
#define IF_NEW(v) CHOOSE(vec, newness >= 0, v, ZERO)
    for (i64 row = 0, terms = 0; row < s->outer; row++) {
        const real *x = s->x + row * s->pitch, *gy = has_gy ? s->gy + row * s->gy_pitch : x;
        if (whole < inner) ADD(inner - LANES, IF_NEW)
        for (i64 i = 0; i < whole;) {
            const i64 stop = MIN(whole, i + 2 * SHORT_SUM * LANES);
            for (terms += stop - i; i < stop; i += LANES) ADD(i, )
            if (terms < SHORT_SUM * LANES && row + 1 < s->outer) continue;
            *s->sum += NAME(total)(sum + other_sum);
            *s->product += NAME(total)(product + other_product);
            sum = product = other_sum = other_product = ZERO, terms = 0;
        }
    }
#undef ADD
#undef IF_NEW
}

INLINE void NAME(sum_down_columns)(const int has_gy, const int activated, NAME(Slab) *s,
                                   const NAME(Bends) *b) {
    const i64 width = s->channels * s->inner;
    real sums[MOST_COLUMNS], products[MOST_COLUMNS];
    for (i64 row = 0; row < s->outer;) {
        for (i64 i = 0; i < width; i += LANES) AT(sums + i) = AT(products + i) = ZERO;
        for (const i64 stop = MIN(s->outer, row + SHORT_SUM); row < stop; row++)
            for (i64 i = 0; i < width; i += LANES) {
                vec t[TERMS];
                UNROLL for (int k = 0; k <= SHIFT; k++) t[k] = AT(s->terms[k] + i);
                vec d = NAME(load_up_to)(s->x + row * s->pitch + i, width - i) - t[CENTRE], a = d;
                if (has_gy) a = NAME(load_up_to)(s->gy + row * s->gy_pitch + i, width - i);
                a = NAME(incoming)(activated, b, t, d, a);
                AT(sums + i) += a, AT(products + i) += a * d;
            }
        for (i64 c = 0, i = 0; c < s->channels; c++)
            for (; i < (c + 1) * s->inner; i++) s->sum[c] += sums[i], s->product[c] += products[i];
    }
}

/* Each channel's sums of a and of a * d, where a is what comes in if there is a gy, or else d. */
INLINE void NAME(moments)(const int has_gy, const int activated, NAME(Slab) *s,
                          const Normalization *n) {
    const NAME(Bends) b = NAME(bends)(&n->activation);
    for (i64 c = 0; c < s->channels; c++) s->sum[c] = s->product[c] = 0;
    if (s->inner >= SHORTEST_ROW) NAME(sum_along_rows)(has_gy, activated, s, &b);
    else NAME(sum_down_columns)(has_gy, activated, s, &b);
}

INLINE void NAME(combine)(const int has_gy, const int activated, const NAME(Slab) *s,
                          const Normalization *n) {
    const NAME(Bends) b = NAME(bends)(&n->activation);
    const i64 width = s->channels * s->inner;
    const int is_long = s->inner >= SHORTEST_ROW;
    const int streams =
        is_long && width * REAL_BYTES % 64 == 0 && NAME(is_streamed)(s->out, s->outer * s->pitch);
    const i64 ahead = NAME(distance_ahead)(s, s->pitch);
    const i64 gy_ahead = NAME(distance_ahead)(s, s->gy_pitch);
    vec t[TERMS];
    UNROLL for (int k = 0; k < TERMS; k++) t[k] = s->terms[k][0] - ZERO;
    for (i64 row = 0; row < s->outer; row++) {
        const real *x = s->x + row * s->pitch, *gy = has_gy ? s->gy + row * s->gy_pitch : x;
        real *out = s->out + row * s->pitch;
        for (i64 next = 0; is_long && next < width; next += LANES) {
            const i64 i = MIN(next, width - LANES);
            __builtin_prefetch(x + i + ahead);
            if (has_gy) __builtin_prefetch(gy + i + gy_ahead);
            if (!streams) __builtin_prefetch(out + i + ahead, 1);
            NAME(store)(streams, out + i,
                        NAME(outgoing)(has_gy, activated, &b, t, AT(x + i), AT(gy + i)));
        }
        for (i64 i = 0; !is_long && i < width; i += LANES) {
            vec u[TERMS];
            UNROLL for (int k = 0; k < TERMS; k++) u[k] = AT(s->terms[k] + i);
            const vec v = NAME(outgoing)(has_gy, activated, &b, u, NAME(load_up_to)(x + i, width - i),
                                         NAME(load_up_to)(gy + i, width - i));
            if (width - i >= LANES) AT(out + i) = v;
            else memcpy(out + i, &v, (width - i) * REAL_BYTES);
        }
    }
    if (streams) END_STREAM();
}

/* One pass gives both statistics. Where the mean is so far from the centre that the variance
 * would cancel, the pass is repeated around that mean. */
static void NAME(find_statistics)(NAME(Slab) *s, const NAME(NormalJob) *j) {
    real *mean = j->mean + s->first, *var = j->var + s->first;
    const double share = 1. / (s->outer * s->inner);
    NAME(fill)(mean, 0, s->channels);
    for (int passes = 3, cancels = 1; passes-- && cancels;) {
        for (i64 c = 0; c < s->channels; c++) NAME(set_term)(s, CENTRE, c, mean[c]);
        NAME(moments)(0, 0, s, j->n);
        cancels = 0;
        for (i64 c = 0; c < s->channels; c++) {
            double offset = s->sum[c] * share, spread = s->product[c] * share - offset * offset;
            cancels |= isfinite(offset) && !(offset * offset <= 8 * spread && isfinite(spread));
            mean[c] = isfinite(mean[c]) ? mean[c] + offset : mean[c];
            var[c] = spread < 0 ? 0 : spread;
        }
    }
}

static void NAME(set_forward_terms)(NAME(Slab) *s, const NAME(NormalJob) *j, int scales) {
    for (i64 c = 0; c < s->channels; c++) {
        NAME(set_term)(s, CENTRE, c, j->mean[s->first + c]);
        if (!scales) continue;
        NAME(set_term)(s, SCALE, c, j->scale[s->first + c]);
        NAME(set_term)(s, SHIFT, c, j->shift[s->first + c]);
    }
}

static void NAME(normalize_slab)(NAME(Slab) *s, const NAME(NormalJob) *j) {
    if (!j->n->is_fixed) NAME(find_statistics)(s, j);
    for (i64 c = s->first; j->gamma && c < s->first + s->channels; c++) {
        j->inv_std[c] = 1 / sqrt(j->var[c] + j->n->eps);
        j->scale[c] = j->gamma[c] * j->inv_std[c];
    }
    NAME(set_forward_terms)(s, j, 1);
    if (j->n->is_activated) NAME(combine)(0, 1, s, j->n);
    else NAME(combine)(0, 0, s, j->n);
}

static void NAME(normalize_gradient_slab)(NAME(Slab) *s, const NAME(NormalJob) *j) {
    const double share = 1. / (s->outer * s->inner);
    NAME(set_forward_terms)(s, j, j->n->is_activated);
    if (j->n->is_activated) NAME(moments)(1, 1, s, j->n);
    else NAME(moments)(1, 0, s, j->n);
    for (i64 c = 0; c < s->channels; c++) {
        const double inv_std = j->inv_std[s->first + c];
        const real gain = j->gamma[s->first + c] * inv_std;
        j->beta_gradient[s->first + c] = s->sum[c];
        j->gamma_gradient[s->first + c] = s->product[c] * inv_std;
        NAME(set_term)(s, GAIN, c, gain);
        NAME(set_term)(s, DRIFT, c, -gain * s->product[c] * inv_std * inv_std * share);
        NAME(set_term)(s, OFFSET, c, -gain * s->sum[c] * share);
        if (!j->n->is_fixed) continue;
        NAME(set_term)(s, CENTRE, c, 0), NAME(set_term)(s, SHIFT, c, 0);
        NAME(set_term)(s, SCALE, c, gain);
    }
    if (j->n->is_fixed) { /* Then gx is gy * gain alone. */
        s->x = s->gy;
        NAME(combine)(0, 0, s, j->n);
    } else if (j->n->is_activated) NAME(combine)(1, 1, s, j->n);
    else NAME(combine)(1, 0, s, j->n);
}

static void NAME(normalization_task)(const void *job, i64 index, int thread) {
    const NAME(NormalJob) *j = job;
    const Normalization *n = j->n;
    const i64 end = MIN(n->channels, (index + 1) * n->run);
    NAME(Slab) s;
    s.inner = n->inner, s.outer = n->outer;
    s.pitch = n->channels * n->inner, s.gy_pitch = n->gy_pitch;
    /* Unused lanes might hold denormals, which are slow. */
    if (n->inner < SHORTEST_ROW) memset(s.terms, 0, sizeof s.terms);
    for (s.first = index * n->run; s.first < end; s.first += s.channels) {
        const i64 start = s.first * n->inner;
        s.channels = n->inner < SHORTEST_ROW ? end - s.first : 1;
        s.x = j->x + start, s.out = j->out + start, s.gy = j->gy ? j->gy + start : NULL;
        if (j->gy) NAME(normalize_gradient_slab)(&s, j);
        else NAME(normalize_slab)(&s, j);
    }
}

/* Writes y, inv_std, the scale and, unless they are fixed, the mean and the variance. Without a
 * gamma, the scale is given too. */
EXPORT void NAME(normalize)(int threads, const Normalization *n, const real *x, real *y,
                            const real *gamma, const real *beta, real *mean, real *var,
                            real *inv_std, real *scale) {
    NAME(NormalJob) job = {n, x, NULL, y, gamma, beta, mean, var, inv_std, scale};
    ub_parallel(threads, CEIL_DIV(n->channels, n->run), NAME(normalization_task), &job);
}

/* With fixed statistics, there is no activation and gy is dense. */
EXPORT void NAME(normalize_gradient)(int threads, const Normalization *n, const real *x,
                                     const real *gy, real *gx, const real *gamma, real *mean,
                                     real *inv_std, real *gamma_gradient, real *beta_gradient,
                                     real *scale, const real *shift) {
    NAME(NormalJob) job = {n,    x,    gy,      gx,    gamma,          shift,
                           mean, NULL, inv_std, scale, gamma_gradient, beta_gradient};
    ub_parallel(threads, CEIL_DIV(n->channels, n->run), NAME(normalization_task), &job);
}
