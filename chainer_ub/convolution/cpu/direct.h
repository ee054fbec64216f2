/* Direct convolution, vectorized over the flat positions of a packed band: see Direct. */

/* Target channels per register block; with three vectors of positions they fill the registers. */
#define BLOCK (VECTOR_REGISTERS / 4)

typedef struct {
    const Direct *d;
    real *source, *target, *filter, *scratch;
    const real *bias;
} NAME(DirectJob);

/* `group` counts through all images. Returns the flat positions to compute, in whole vectors. */
static i64 NAME(pack_band)(real *packed, const NAME(DirectJob) *j, i64 group, i64 top, i64 rows) {
    const Direct *d = j->d;
    const i64 area = d->source_plane.y * d->source_plane.x;
    const i64 used = (rows + d->halo.y) * d->pitch;
    for (i64 c = 0; c < d->source_channels; c++)
        for (i64 p = 0; p < d->phase_count; p++) {
            real *to = packed + c * d->channel_step + p * d->phase_step;
            Pair origin = {d->phases[p].y + top * d->source_stride.y, d->phases[p].x};
            Lattice lattice = {d->source_plane, origin, d->source_stride,
                               {rows + d->halo.y, d->pitch}};
            NAME(read_lattice)(to, d->pitch, j->source + (group * d->source_channels + c) * area,
                               &lattice);
            AT(to + used) = ZERO; /* The last vector reads this far. */
        }
    return CEIL_DIV(rows * d->pitch - d->halo.x, LANES) * LANES;
}

INLINE void NAME(correlate_block)(const int channels, const int vectors, const Direct *d,
                                  const Tap *taps, i64 tap_count, const real *packed,
                                  const real *filter, const real *bias, real *out) {
    const i64 weight_step = d->target_weight_step;
    vec sums[BLOCK][6];
    UNROLL for (int k = 0; k < channels; k++)
        UNROLL for (int v = 0; v < vectors; v++) sums[k][v] = ZERO + (bias ? bias[k] : 0);
    for (i64 c = d->source_channels; c--; packed += d->channel_step, filter += d->source_weight_step)
        for (const Tap *tap = taps; tap < taps + tap_count; tap++) {
            const real *weights = filter + tap->weight, *from = packed + tap->source;
            vec x[6];
            UNROLL for (int v = 0; v < vectors; v++) {
                x[v] = AT(from + v * LANES);
                if (channels > 1) IN_REGISTER(x[v]);
            }
            UNROLL for (int k = 0; k < channels; k++)
                UNROLL for (int v = 0; v < vectors; v++) sums[k][v] += weights[k * weight_step] * x[v];
        }
    UNROLL for (int k = 0; k < channels; k++)
        UNROLL for (int v = 0; v < vectors; v++) AT(out + k * d->phase_step + v * LANES) = sums[k][v];
}

INLINE void NAME(correlate_band)(const int channels, const Direct *d, const Target *target,
                                 const real *packed, const real *filter, const real *bias,
                                 real *out, i64 n) {
#define STRIPS(vectors, condition)                                                             \
    for (; (condition) && i + vectors * LANES <= n; i += vectors * LANES)                      \
    NAME(correlate_block)(channels, vectors, d, d->taps + target->first_tap, target->taps,     \
                          packed + i, filter, bias, out + i)
    i64 i = 0;
    STRIPS(6, channels == 1);
    STRIPS(3, n - i != 4 * LANES);
    STRIPS(2, 1);
    STRIPS(1, 1);
#undef STRIPS
}

/* Computes up to `channels` target channels into `out`, and says how many. */
__attribute__((noinline)) static i64 NAME(correlate)(i64 channels, const Direct *d,
                                                     const Target *target, const real *packed,
                                                     const real *filter, const real *bias,
                                                     real *out, i64 n) {
#define TRY(k) \
    if (channels >= k) return NAME(correlate_band)(k, d, target, packed, filter, bias, out, n), k
    TRY(BLOCK);
    TRY(4);
    TRY(3);
    TRY(2);
    TRY(1);
#undef TRY
    return 0;
}

static void NAME(direct_task)(const void *job, i64 index, int thread) {
    const NAME(DirectJob) *j = job;
    const Direct *d = j->d;
    const i64 bands = CEIL_DIV(d->grid.y, d->band_rows), area = d->target_plane.y * d->target_plane.x;
    const i64 group = index / bands, top = index % bands * d->band_rows;
    const i64 rows = MIN(d->band_rows, d->grid.y - top);
    real *packed = j->scratch + thread * d->thread_step, *out = packed + d->packed_size;
    const real *filter = j->filter + group % d->groups * d->group_weights;
    const real *bias = j->bias ? j->bias + group % d->groups * d->target_channels : NULL;
    const i64 n = NAME(pack_band)(packed, j, group, top, rows);
    for (i64 k = 0, done = 0; k < d->target_channels; k += done)
        for (const Target *t = d->targets; t < d->targets + d->target_count; t++) {
            done = NAME(correlate)(d->target_channels - k, d, t, packed,
                                   filter + k * d->target_weight_step, bias ? bias + k : NULL, out, n);
            Pair origin = {t->origin.y + top * d->target_stride.y, t->origin.x};
            Lattice lattice = {d->target_plane, origin, d->target_stride, {rows, d->grid.x}};
            for (i64 i = 0; i < done; i++)
                NAME(write_lattice)(j->target + (group * d->target_channels + k + i) * area, &lattice,
                                    out + i * d->phase_step, d->pitch, 0);
        }
}

EXPORT void NAME(direct)(int threads, const Direct *d, real *source, real *target, real *filter,
                         real *scratch, const real *bias) {
    NAME(DirectJob) job = {d, source, target, filter, scratch, bias};
    i64 bands = CEIL_DIV(d->grid.y, d->band_rows);
    ub_parallel(threads, d->images * d->groups * bands, NAME(direct_task), &job);
}

/* Adds the gradients of `terms` consecutive weights of each channel. `packed` and `tap` walk on. */
INLINE void NAME(gradient_block)(const int channels, const int terms, const Direct *d,
                                 const real **packed, i64 *tap, const real *gradient, real *filter,
                                 i64 n) {
    const i64 step = d->phase_step;
    const real *from[9];
    vec sums[BLOCK][9];
    UNROLL for (int t = 0; t < terms; t++) {
        from[t] = *packed + d->taps[*tap].source;
        if (++*tap == d->targets->taps) *tap = 0, *packed += d->channel_step;
        UNROLL for (int k = 0; k < channels; k++) sums[k][t] = ZERO;
    }
    for (i64 i = 0; i < n; i += LANES) {
        vec x[9];
        UNROLL for (int t = 0; t < terms; t++) {
            x[t] = AT(from[t] + i);
            if (channels > 1) IN_REGISTER(x[t]);
        }
        UNROLL for (int k = 0; k < channels; k++) {
            vec g = AT(gradient + k * step + i);
            IN_REGISTER(g);
            UNROLL for (int t = 0; t < terms; t++) sums[k][t] += g * x[t];
        }
    }
    UNROLL for (int k = 0; k < channels; k++)
        UNROLL for (int t = 0; t < terms; t++)
            filter[k * d->target_weight_step + t] += NAME(total)(sums[k][t]);
}

INLINE void NAME(gradient_band)(const int channels, const Direct *d, const real *packed,
                                const real *gradient, real *filter, i64 n) {
#define TERMS(terms, condition)                                                 \
    for (; (condition) && t + terms <= d->target_weight_step; t += terms)       \
    NAME(gradient_block)(channels, terms, d, &packed, &tap, gradient, filter + t, n)
    i64 t = 0, tap = 0;
    TERMS(9, channels == 1);
    TERMS(3, 1);
    TERMS(1, 1);
#undef TERMS
}

__attribute__((noinline)) static void NAME(add_gradients)(i64 channels, const Direct *d,
                                                          const real *packed, const real *gradient,
                                                          real *filter, i64 n) {
    if (channels == BLOCK) NAME(gradient_band)(BLOCK, d, packed, gradient, filter, n);
    else if (channels == 4) NAME(gradient_band)(4, d, packed, gradient, filter, n);
    else NAME(gradient_band)(1, d, packed, gradient, filter, n);
}

/* A task owns some target channels of one group, in one share's copy of the filter. */
static void NAME(direct_filter_task)(const void *job, i64 index, int thread) {
    const NAME(DirectJob) *j = job;
    const Direct *d = j->d;
    const i64 bands = CEIL_DIV(d->grid.y, d->band_rows), area = d->target_plane.y * d->target_plane.x;
    const i64 part = index % d->channel_parts, copy = index / d->channel_parts;
    const i64 share = copy / d->groups, blocks = CEIL_DIV(d->target_channels, BLOCK);
    const i64 first = CUT(blocks, part, d->channel_parts) * BLOCK;
    const i64 last = MIN(d->target_channels, CUT(blocks, part + 1, d->channel_parts) * BLOCK);
    real *packed = j->scratch + thread * d->thread_step, *gradient = packed + d->packed_size;
    for (i64 band = CUT(d->images * bands, share, d->shares);
         first < last && band < CUT(d->images * bands, share + 1, d->shares); band++) {
        const i64 group = band / bands * d->groups + copy % d->groups;
        const i64 top = band % bands * d->band_rows, rows = MIN(d->band_rows, d->grid.y - top);
        const i64 n = NAME(pack_band)(packed, j, group, top, rows);
        const Lattice lattice = {d->target_plane, {top, 0}, {1, 1}, {rows, d->pitch}};
        for (i64 k = first, channels; k < last; k += channels) {
            channels = last - k >= BLOCK ? BLOCK : last - k >= 4 ? 4 : 1;
            for (i64 i = 0; i < channels; i++) {
                real *to = gradient + i * d->phase_step;
                NAME(read_lattice)(to, d->pitch,
                                   j->target + (group * d->target_channels + k + i) * area, &lattice);
                AT(to + rows * d->pitch) = ZERO;
            }
            NAME(add_gradients)(channels, d, packed, gradient,
                                j->filter + copy * d->group_weights + k * d->target_weight_step, n);
        }
    }
}

/* Adds to `shares` consecutive copies of the filter. */
EXPORT void NAME(direct_filter)(int threads, const Direct *d, real *source, real *target,
                                real *filter, real *scratch) {
    NAME(DirectJob) job = {d, source, target, filter, scratch, NULL};
    ub_parallel(threads, d->shares * d->groups * d->channel_parts, NAME(direct_filter_task), &job);
}
