/* Depthwise convolution on vectors of channels: see Depthwise.
 *
 * Bands are transposed onto canvases, where a pixel is a vector. Tables of places then stand in for
 * all loops over rows and columns, so no stride, width or size of filter leaves lanes idle. */
#define MOST_TAPS 128
#define PIXELS_AT_ONCE 8
#define TAPS_AT_ONCE 9

typedef struct {
    const Depthwise *d;
    real *source, *target, *filter, *scratch;
    const real *bias;
    i64 is_gradient;
} NAME(DepthwiseJob);

/* A thread's canvas. `pixels` has the place of each of a band's pixels, and `grid` of each grid
 * position. Places count bytes. */
typedef struct { char *start; uint32_t *pixels, *grid; } NAME(Sheet);
#define PIXEL(start, place) (*(vec *)((start) + (place)))

/* Past its end, a table repeats its last place. */
static uint32_t *NAME(list_places)(uint32_t *table, Pair count, i64 first, Pair step) {
    for (i64 y = 0; y < count.y; y++)
        for (i64 x = 0; x < count.x; x++) *table++ = (first + y * step.y + x * step.x) * VECTOR_BYTES;
    for (int l = 0; l < 16; l++, table++) *table = table[-1];
    return table;
}

static NAME(Sheet) NAME(open_sheet)(real *scratch, const Depthwise *d, const Canvas *canvas,
                                    const Planes *planes) {
    NAME(Sheet) s = {(char *)(scratch + canvas->start)};
    const i64 bytes = canvas->size.y * canvas->size.x * VECTOR_BYTES, pitch = canvas->size.x;
    memset(s.start, 0, bytes);
    s.pixels = (uint32_t *)(s.start + bytes);
    s.grid = NAME(list_places)(s.pixels, (Pair){canvas->size.y, planes->plane.x}, -canvas->corner.x,
                               (Pair){pitch, 1});
    NAME(list_places)(s.grid, (Pair){d->band_rows, d->correlation.grid.x}, 0,
                      (Pair){planes->stride.y * pitch, planes->stride.x});
    return s;
}

/* What a canvas shows of one vector's planes: `count` pixels, below `skipped` rows of padding.
 * Lanes past the last channel repeat it. */
typedef struct { real *start; i64 area, lanes, skipped, rows, count; } NAME(Window);

typedef struct { i64 vector, image, band; } NAME(Turn);

INLINE NAME(Window) NAME(window_of)(const Depthwise *d, const Canvas *canvas, const Planes *planes,
                                    real *images, NAME(Turn) t) {
    const i64 top = canvas->corner.y + t.band * d->band_rows * planes->stride.y;
    const i64 first = MAX(top, 0), rows = MAX(0, MIN(top + canvas->size.y, planes->plane.y) - first);
    const i64 area = planes->plane.y * planes->plane.x;
    images += t.image * planes->image_step + t.vector * LANES * area + first * planes->plane.x;
    return (NAME(Window)){images, area, MIN(LANES, d->channels - t.vector * LANES),
                        MIN(first - top, canvas->size.y), rows, rows * planes->plane.x};
}

INLINE void NAME(note_window)(Lines *lines, NAME(Window) b) {
    note_lines(lines, b.start, b.lanes, b.count * REAL_BYTES, b.area * REAL_BYTES);
}

APART void NAME(load_band)(char *canvas, const uint32_t *places, const NAME(Window) *b,
                           Lines *lines, i64 pace) {
    const i64 count = b->count;
    i64 offsets[LANES];
    for (int l = 0; l < LANES; l++) offsets[l] = MIN(l, b->lanes - 1) * b->area;
    for (i64 i = 0; i < count; i += LANES) {
        const real *from = b->start + i;
        vec v[LANES];
        fetch_lines(lines, pace);
        if (count - i >= LANES) {
            UNROLL for (int l = 0; l < LANES; l++) v[l] = AT(from + offsets[l]);
            NAME(transpose)(v);
            UNROLL for (int l = 0; l < LANES; l++) PIXEL(canvas, places[i + l]) = v[l];
        } else if (count - i <= LANES / 8) {
            for (i64 k = i; k < count; k++)
                UNROLL for (int l = 0; l < LANES; l++)
                    ((real *)(canvas + places[k]))[l] = b->start[k + offsets[l]];
        } else {
            UNROLL for (int l = 0; l < LANES; l++)
                v[l] = NAME(load_where)(FIRST_BITS(count - i), from + offsets[l], ZERO);
            NAME(transpose)(v);
            UNROLL for (int l = 0; l < LANES; l++)
                if (i + l < count) PIXEL(canvas, places[i + l]) = v[l];
        }
    }
}

APART void NAME(store_band)(const char *canvas, const uint32_t *places, const NAME(Window) *b,
                            Lines *lines, i64 pace, int is_large) {
    const i64 count = b->count;
    real *const start = b->start;
    const int streams = VECTOR_BYTES == 64 && is_large && (uintptr_t)start % 64 == 0 &&
                        (count | b->area) % LANES == 0;
    i64 offsets[LANES];
    for (int l = 0; l < LANES; l++) offsets[l] = MIN(l, b->lanes - 1) * b->area;
    for (i64 next = 0; next < count; next += LANES) {
        const i64 i = MAX(0, MIN(next, count - LANES));
        vec v[LANES];
        fetch_lines(lines, pace);
        UNROLL for (int l = 0; l < LANES; l++) v[l] = PIXEL(canvas, places[i + l]);
        NAME(transpose)(v);
        if (streams) UNROLL for (int l = 0; l < LANES; l++) STREAM(start + i + offsets[l], v[l]);
        else if (count >= LANES) UNROLL for (int l = 0; l < LANES; l++) AT(start + i + offsets[l]) = v[l];
        else UNROLL for (int l = 0; l < LANES; l++)
            NAME(store_where)(FIRST_BITS(count), start + offsets[l], v[l]);
    }
}

/* `count` grid positions of one phase. */
APART void NAME(correlate_pixels)(NAME(Sheet) in, NAME(Sheet) out, i64 count, i64 taps,
                                  const i64 *shifts, const vec *weights, const vec *bias,
                                  Lines *lines, i64 pace) {
    for (i64 first = 0; first < count; first += PIXELS_AT_ONCE) {
        const char *from[PIXELS_AT_ONCE];
        vec sums[PIXELS_AT_ONCE];
        fetch_lines(lines, pace);
        UNROLL for (int i = 0; i < PIXELS_AT_ONCE; i++)
            from[i] = in.start + in.grid[first + i], sums[i] = *bias;
        _Pragma("GCC unroll 1") for (i64 t = 0; t < taps; t++) {
            vec weight = weights[t];
            IN_REGISTER(weight);
            UNROLL for (int i = 0; i < PIXELS_AT_ONCE; i++) sums[i] += weight * PIXEL(from[i], shifts[t]);
        }
        UNROLL for (int i = 0; i < PIXELS_AT_ONCE; i++) PIXEL(out.start, out.grid[first + i]) = sums[i];
    }
}

/* Adds to TAPS_AT_ONCE of the filter's gradients. */
APART void NAME(sum_pixels)(NAME(Sheet) in, const vec *gradients, i64 count, const i64 *shifts,
                            vec *totals, Lines *lines, i64 pace) {
    const char *from[TAPS_AT_ONCE];
    vec sums[TAPS_AT_ONCE];
    UNROLL for (int t = 0; t < TAPS_AT_ONCE; t++) from[t] = in.start + shifts[t], sums[t] = ZERO;
    for (i64 first = 0; first < count; first += PIXELS_AT_ONCE) {
        fetch_lines(lines, pace);
        _Pragma("GCC unroll 1") for (i64 i = first; i < MIN(count, first + PIXELS_AT_ONCE); i++) {
            vec gradient = gradients[i];
            IN_REGISTER(gradient);
            UNROLL for (int t = 0; t < TAPS_AT_ONCE; t++) sums[t] += gradient * PIXEL(from[t], in.grid[i]);
        }
    }
    UNROLL for (int t = 0; t < TAPS_AT_ONCE; t++) totals[t] += sums[t];
}

/* Moves a vector of channels' weights into `vectors`, in the shifts' order, or adds them back. */
static void NAME(move_weights)(const NAME(DepthwiseJob) *j, i64 vector, vec *vectors, i64 count) {
    const Correlation *c = &j->d->correlation;
    const i64 first = vector * LANES, lanes = MIN(LANES, j->d->channels - first);
    for (i64 t = 0; t < count; t++) {
        real *weight = j->filter + first * c->taps + c->shifts[t].weight, *own = (real *)(vectors + t);
        if (j->is_gradient) for (i64 l = 0; l < lanes; l++) weight[l * c->taps] += own[l];
        else for (i64 l = 0; l < LANES; l++) own[l] = weight[MIN(l, lanes - 1) * c->taps];
    }
}

static void NAME(depthwise_task)(const void *job, i64 share, int thread) {
    NAME(DepthwiseJob) j = *(const NAME(DepthwiseJob) *)job;
    const Depthwise *d = j.d;
    const Correlation *c = &d->correlation;
    const i64 bands = CEIL_DIV(c->grid.y, d->band_rows), pitch = d->source.size.x;
    const i64 each = c->images * bands;
    const Range turns = NAME(part_of)(CEIL_DIV(d->channels, LANES) * each, 1, share, d->shares);
    const Phase *last = c->phases + c->phase_count - 1;
    const i64 taps = last->first_shift + last->taps;
    j.scratch += thread * d->thread_step;
    if (j.is_gradient) j.filter += share * d->channels * c->taps;
    const NAME(Sheet) in = NAME(open_sheet)(j.scratch, d, &d->source, &c->source);
    const NAME(Sheet) out = NAME(open_sheet)(j.scratch, d, &d->target, &c->target);
    i64 shifts[MOST_TAPS + TAPS_AT_ONCE] = {0};
    for (i64 t = 0; t < taps; t++) {
        const Pair at = c->shifts[t].origin, corner = d->source.corner;
        shifts[t] = ((at.y - corner.y) * pitch + at.x - corner.x) * VECTOR_BYTES;
    }
    vec weights[MOST_TAPS + TAPS_AT_ONCE], bias = ZERO;
    const int is_large = NAME(is_streamed)(j.target, c->images * c->target.image_step);
    Lines lines;
    NAME(Turn) next = {turns.first / each, turns.first % each / bands, turns.first % bands};
    for (i64 left = turns.count, vector = -1; left--;) {
        const NAME(Turn) t = next;
        if (++next.band == bands && (next.band = 0, ++next.image == c->images))
            next.image = 0, next.vector++;
        const NAME(Window) source = NAME(window_of)(d, &d->source, &c->source, j.source, t);
        const NAME(Window) target = NAME(window_of)(d, &d->target, &c->target, j.target, t);
        if (t.vector != vector) {
            vector = t.vector;
            if (j.is_gradient) memset(weights, 0, (taps + TAPS_AT_ONCE) * VECTOR_BYTES);
            else NAME(move_weights)(&j, vector, weights, taps);
            for (int l = 0; j.bias && l < LANES; l++)
                bias[l] = j.bias[vector * LANES + MIN(l, source.lanes - 1)];
        }
        if (bands > 1) { /* Padding takes the place of another band's rows. */
            const i64 below = source.skipped + source.rows, row = pitch * VECTOR_BYTES;
            memset(in.start, 0, source.skipped * row);
            memset(in.start + below * row, 0, (d->source.size.y - below) * row);
        }
        lines.count = 0;
        if (left) NAME(note_window)(&lines, NAME(window_of)(d, &d->source, &c->source, j.source, next));
        if (left && (j.is_gradient || (bands == 1 && !is_large))) /* A large band's would crowd the cache. */
            NAME(note_window)(&lines, NAME(window_of)(d, &d->target, &c->target, j.target, next));
        const i64 count = MIN(d->band_rows, c->grid.y - t.band * d->band_rows) * c->grid.x;
        const i64 sweeps = j.is_gradient ? CEIL_DIV(taps, TAPS_AT_ONCE) : c->phase_count;
        const i64 moves = (source.count + target.count) / LANES;
        const i64 pace = CEIL_DIV(lines.count, sweeps * CEIL_DIV(count, PIXELS_AT_ONCE) + moves);
        const uint32_t *places = in.pixels + source.skipped * c->source.plane.x;
        NAME(load_band)(in.start, places, &source, &lines, pace);
        if (j.is_gradient) {
            NAME(load_band)(out.start, out.pixels, &target, &lines, pace);
            for (i64 k = 0; k < taps; k += TAPS_AT_ONCE)
                NAME(sum_pixels)(in, (vec *)out.start, count, shifts + k, weights + k, &lines, pace);
            if (!left || next.vector != vector) NAME(move_weights)(&j, vector, weights, taps);
            continue;
        }
        for (const Phase *p = c->phases; p <= last; p++) {
            NAME(Sheet) shifted = out;
            shifted.start += (p->origin.y * d->target.size.x + p->origin.x) * VECTOR_BYTES;
            NAME(correlate_pixels)(in, shifted, count, p->taps, shifts + p->first_shift,
                                   weights + p->first_shift, &bias, &lines, pace);
        }
        NAME(store_band)(out.start, out.pixels, &target, &lines, pace, is_large);
    }
    END_STREAM();
}

EXPORT void NAME(depthwise)(int threads, const Depthwise *d, real *source, real *target,
                            real *filter, real *scratch, const real *bias) {
    NAME(DepthwiseJob) job = {d, source, target, filter, scratch, bias, 0};
    ub_parallel(threads, d->shares, NAME(depthwise_task), &job);
}

/* Adds to `shares` consecutive copies of the filter. */
EXPORT void NAME(depthwise_filter)(int threads, const Depthwise *d, real *source, real *target,
                                   real *filter, real *scratch) {
    NAME(DepthwiseJob) job = {d, source, target, filter, scratch, NULL, 1};
    ub_parallel(threads, d->shares, NAME(depthwise_task), &job);
}
