/* Winograd's transforms along lines, on vectors of positions. See signals.py. */

#if ONCE
/* Each channel of an image has `count` lines of `length`. They are laid end to end, `period` rows
 * of tiles each, from position `origin` on. A piece has `columns` tiles, from row `first` on, for
 * each point, channel and phase. */
typedef struct {
    i64 images, channels, count, length, origin, phases, columns, is_source;
    i64 points, dilate, period, thread_step, first;
} Signals;

/* At each point, a pair of channels has `entries` weights. Each is made of `reach` of its `size`
 * taps, whose indices are in `taps`, with -1 for zero. */
typedef struct { i64 pairs, size, points, entries, reach, accumulate; const i64 *taps; } SignalFilter;

#define SIGNAL_TILE 4
#define SIGNAL_PAIRS 128
#endif

typedef struct {
    const Signals *s;
    real *images, *piece, *scratch;
    const real *bias;
} NAME(SignalJob);

/* Between a channel's lines and `n` values of their chain, where the gaps are zeros. */
static void NAME(chain_lines)(const NAME(SignalJob) *j, i64 channel, real *chain, i64 n, int back) {
    const Signals *s = j->s;
    const i64 row = SIGNAL_TILE * s->phases * s->dilate, period = s->period * row;
    i64 line = s->first / s->period, image = line / s->count, own = line % s->count;
    if (!back) memset(chain, 0, n * REAL_BYTES);
    for (i64 at = line * period - s->first * row; at < n && image < s->images; at += period) {
        const i64 zero = at - s->origin, first = MAX(MAX(at, zero), 0);
        const i64 count = MIN(MIN(at + period, zero + s->length), n) - first;
        real *values = j->images + ((image * s->channels + channel) * s->count + own) * s->length;
        if (count > 0 && back) NAME(copy_row)(values + (first - zero), chain + first, count);
        else if (count > 0) NAME(copy_row)(chain + first, values + (first - zero), count);
        if (++own == s->count) own = 0, image++;
    }
}

#define UNZIP_EVEN(i, s) (i / s * 2 * s + i % s)
#define UNZIP_ODD(i, s) (UNZIP_EVEN(i, s) + s)
#define ZIP_LOW(i, s) (i / s % 2 * LANES + i / (2 * s) * s + i % s)
#define ZIP_HIGH(i, s) (ZIP_LOW(i, s) + LANES / 2)

/* Every other run of `width` values to the first half, and the rest to the second; or `back`. */
static void NAME(unzip)(real *to, const real *from, i64 half, i64 width, int back) {
#define HALVES(s)                                                          \
    for (i64 next = 0; width == s && next < half; next += LANES) {         \
        const i64 i = MIN(next, half - LANES);                             \
        if (back) {                                                        \
            const vec even = AT(from + i), odd = AT(from + half + i);      \
            AT(to + 2 * i) = SHUFFLE(even, odd, ZIP_LOW, s);               \
            AT(to + 2 * i + LANES) = SHUFFLE(even, odd, ZIP_HIGH, s);      \
        } else {                                                           \
            const vec low = AT(from + 2 * i), high = AT(from + 2 * i + LANES); \
            AT(to + i) = SHUFFLE(low, high, UNZIP_EVEN, s);                \
            AT(to + half + i) = SHUFFLE(low, high, UNZIP_ODD, s);          \
        }                                                                  \
    }
    HALVES(1)
#if LANES > 2
    HALVES(2)
#endif
#if LANES > 4
    HALVES(4)
#endif
#if LANES > 8
    HALVES(8)
#endif
#undef HALVES
}

/* Sorts the chain's runs by their place in a tile, or `back`. Returns the buffer that has them. */
static real *NAME(sort_places)(const Signals *s, real *from, real *spare, i64 n, int back) {
    const i64 places = SIGNAL_TILE * s->phases, width = s->dilate, each = n / places;
    if (width < LANES && LANES % width == 0) {
        for (i64 sorted = 1; sorted < places; sorted *= 2) {
            real *to = spare;
            NAME(unzip)(to, from, n / 2, width, back);
            spare = from, from = to;
        }
        return from;
    }
    for (i64 at = 0, chained = 0; at < each; at += width)
        for (i64 place = 0; place < places; place++, chained += width) {
            const i64 sorted = place * each + at;
            NAME(copy_row)(spare + (back ? chained : sorted), from + (back ? sorted : chained), width);
        }
    return spare;
}

/* One phase. A source's tile goes on into the next row's. */
INLINE void NAME(transform_places)(const int n, const int back, const Signals *s, real *places,
                                   i64 step, real *points, real bias) {
    const i64 point_step = s->channels * s->phases * s->columns, columns = s->columns;
    const i64 next_row = s->dilate, is_source = s->is_source;
    for (i64 next = 0; next < columns; next += LANES) {
        const i64 at = MIN(next, columns - LANES);
        vec values[MOST_POINTS], made[MOST_POINTS];
        if (back) {
            UNROLL for (int p = 0; p < n; p++) made[p] = AT(points + p * point_step + at);
            NAME(collect)(n, n, SIGNAL_TILE, made, values);
            UNROLL for (int i = 0; i < SIGNAL_TILE; i++) AT(places + i * step + at) = values[i] + bias;
            continue;
        }
        UNROLL for (int i = 0; i < SIGNAL_TILE; i++) values[i] = AT(places + i * step + at);
        if (is_source) {
            UNROLL for (int i = SIGNAL_TILE; i < n; i++)
                values[i] = AT(places + (i - SIGNAL_TILE) * step + next_row + at);
            NAME(spread)(n, n, n, values, made);
        } else NAME(evaluate)(n, SIGNAL_TILE, n, values, made);
        UNROLL for (int p = 0; p < n; p++) AT(points + p * point_step + at) = made[p];
    }
}

INLINE void NAME(move_signal)(const int back, const NAME(SignalJob) *j, i64 channel, int thread) {
    const Signals *s = j->s;
    const i64 each = s->columns + s->is_source * s->dilate, n = SIGNAL_TILE * s->phases * each;
    real *places = j->scratch + thread * s->thread_step, *spare = places + s->thread_step / 2;
    if (!back) {
        NAME(chain_lines)(j, channel, places, n, 0);
        places = NAME(sort_places)(s, places, spare, n, 0);
    }
    for (i64 phase = 0; phase < s->phases; phase++) {
        real *points = j->piece + (channel * s->phases + phase) * s->columns;
#define WITH_POINTS(count)                                                                   \
    if (s->points == count)                                                                  \
        NAME(transform_places)(count, back, s, places + phase * each, s->phases * each, points, \
                               j->bias ? j->bias[channel] : 0);
        WITH_POINTS(5) WITH_POINTS(6) WITH_POINTS(7) WITH_POINTS(8)
#undef WITH_POINTS
    }
    if (back) NAME(chain_lines)(j, channel, NAME(sort_places)(s, places, spare, n, 1), n, 1);
}

static void NAME(load_signal)(const void *job, i64 channel, int thread) {
    NAME(move_signal)(0, job, channel, thread);
}

static void NAME(store_signal)(const void *job, i64 channel, int thread) {
    NAME(move_signal)(1, job, channel, thread);
}

EXPORT void NAME(load_signals)(int threads, const Signals *s, real *images, real *piece,
                               real *scratch) {
    NAME(SignalJob) job = {s, images, piece, scratch, NULL};
    ub_parallel(threads, s->channels, NAME(load_signal), &job);
}

EXPORT void NAME(store_signals)(int threads, const Signals *s, real *images, real *piece,
                                real *scratch, const real *bias) {
    NAME(SignalJob) job = {s, images, piece, scratch, bias};
    ub_parallel(threads, s->channels, NAME(store_signal), &job);
}

typedef struct {
    const SignalFilter *f;
    real *weights, *points;
    int back;
    real matrix[MOST_POINTS][MOST_POINTS];
} NAME(SignalFilterJob);

/* Some pairs of channels, whose weights pass through rows that have one value for each pair. */
static void NAME(signal_filter_task)(const void *job, i64 index, int thread) {
    const NAME(SignalFilterJob) *j = job;
    const SignalFilter *f = j->f;
    const i64 first = index * SIGNAL_PAIRS, count = MIN(SIGNAL_PAIRS, f->pairs - first);
    const i64 ins = j->back ? f->points : f->reach, outs = j->back ? f->reach : f->points;
    const i64 in_step = j->back ? f->entries : f->size, out_step = j->back ? f->size : f->entries;
    real rows[MOST_POINTS][SIGNAL_PAIRS], sums[SIGNAL_PAIRS];
    for (i64 entry = 0; entry < f->entries; entry++) {
        const i64 *taps = f->taps + entry * f->reach;
        real *weights = j->weights + first * f->size, *points = j->points + first * f->entries + entry;
        for (i64 i = 0; i < ins; i++) {
            if (!j->back && taps[i] < 0) continue;
            const real *from = j->back ? points + i * f->pairs * f->entries : weights + taps[i];
            if (in_step == 1) NAME(copy_row)(rows[i], from, count);
            else for (i64 pair = 0; pair < count; pair++) rows[i][pair] = from[pair * in_step];
        }
        for (i64 o = 0; o < outs; o++) {
            if (j->back && taps[o] < 0) continue;
            NAME(Terms) terms;
            terms.count = 0;
            for (i64 i = 0; i < ins; i++) {
                terms.from[terms.count] = rows[i];
                terms.factor[terms.count] = j->back ? j->matrix[i][o] : j->matrix[o][i];
                terms.count += j->back || taps[i] >= 0;
            }
            real *to = j->back ? weights + taps[o] : points + o * f->pairs * f->entries;
            NAME(add_terms)(out_step == 1 ? to : sums, &terms, 0, count, 0, 0);
            if (f->accumulate)
                for (i64 pair = 0; pair < count; pair++) to[pair * out_step] += sums[pair];
            else if (out_step > 1)
                for (i64 pair = 0; pair < count; pair++) to[pair * out_step] = sums[pair];
        }
    }
}

/* The filter to the points or, with `back`, their gradient to the filter's. */
EXPORT void NAME(signal_filter)(int threads, const SignalFilter *f, real *weights, real *points,
                                int back) {
    NAME(SignalFilterJob) job = {f, weights, points, back, {{0}}};
    for (int p = 0; p < f->points - 1; p++) {
        double value = 1;
        for (int i = 0; i < f->reach; i++)
            job.matrix[p][i] = value, value *= NAME(point_value)(f->points, p);
    }
    job.matrix[f->points - 1][f->reach - 1] = 1;
    ub_parallel(threads, CEIL_DIV(f->pairs, SIGNAL_PAIRS), NAME(signal_filter_task), &job);
}
