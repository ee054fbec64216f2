/* Copies between volumes and the pieces that the other kernels take as images. See folds.py. */

#if ONCE
/* Step `s` of an axis covers the `taps` positions from s * stride - pad on, `dilate` apart. */
typedef struct { i64 size, steps, taps, stride, pad, dilate; } Walk;

/* A piece has `tiles` tiles of each of `images` dense volumes, which are `image_step` apart. A tile
 * has one band of each point of each channel, and its points are `matrix` times its planes. */
typedef struct {
    i64 images, tiles, channels, points, width, point_step, channel_step, image_step, band, tile;
    Walk depth, rows;
    const double *matrix;
} Piece;

/* For each of `count` pairs of channels, `outs` runs of `area` weights from `ins` such runs. */
typedef struct {
    i64 count, area, ins, outs, in_step, in_pair_step, out_step, out_pair_step, accumulate;
    const double *matrix;
} Mix;

#define MOST_TERMS 16
#define MIXED_PAIRS 256
#endif

typedef struct { int count; const real *from[MOST_TERMS]; real factor[MOST_TERMS]; } NAME(Terms);

/* `n` values of the terms' sum from `at` on, added to what is there or else to `start`. */
static void NAME(add_terms)(real *to, const NAME(Terms) *t, i64 at, i64 n, int adds, real start) {
    i64 i = at;
#define SUMS(vectors)                                                                      \
    for (; i + vectors * LANES <= at + n; i += vectors * LANES) {                          \
        vec sums[vectors];                                                                 \
        UNROLL for (int v = 0; v < vectors; v++) sums[v] = ZERO + start;                   \
        if (adds) UNROLL for (int v = 0; v < vectors; v++) sums[v] = AT(to + i + v * LANES); \
        _Pragma("GCC unroll 1") for (int k = 0; k < t->count; k++)                         \
            UNROLL for (int v = 0; v < vectors; v++)                                       \
                sums[v] += t->factor[k] * AT(t->from[k] + i + v * LANES);                  \
        UNROLL for (int v = 0; v < vectors; v++) AT(to + i + v * LANES) = sums[v];         \
    }
    SUMS(4)
    SUMS(1)
#undef SUMS
    if (i < at + n && n >= LANES && !adds) { /* The last vector overlaps the one before. */
        NAME(add_terms)(to, t, at + n - LANES, LANES, 0, start);
        return;
    }
    for (; i < at + n; i++) {
        real sum = adds ? to[i] : start;
        _Pragma("GCC unroll 1") for (int k = 0; k < t->count; k++) sum += t->factor[k] * t->from[k][i];
        to[i] = sum;
    }
}

typedef struct { const Piece *p; real *volumes, *piece; const real *bias; } NAME(PieceJob);

/* The rows that a band shares with the plane start at `first`, and `top` is the band's own. */
typedef struct { i64 top, first, count; } NAME(Band);

INLINE NAME(Band) NAME(band)(const Piece *p) {
    const i64 top = p->band * p->rows.stride - p->rows.pad;
    const i64 first = MIN(MAX(top, 0), p->rows.size);
    return (NAME(Band)){top, first, MAX(0, MIN(top + p->rows.taps, p->rows.size) - first)};
}

INLINE real *NAME(tile_of)(const NAME(PieceJob) *j, i64 image, i64 tile, i64 channel) {
    const Piece *p = j->p;
    const i64 tile_step = p->channels * p->points * p->rows.taps * p->width;
    return j->piece + (image * p->tiles + tile) * tile_step + channel * p->channel_step;
}

/* A task is one channel of one image. */
static void NAME(load_piece_task)(const void *job, i64 index, int thread) {
    const NAME(PieceJob) *j = job;
    const Piece *p = j->p;
    const Walk *d = &p->depth;
    const NAME(Band) band = NAME(band)(p);
    const i64 image = index / p->channels, channel = index % p->channels;
    const i64 area = p->rows.size * p->width, whole = p->rows.taps * p->width;
    const i64 n = band.count * p->width, before = n ? (band.first - band.top) * p->width : 0;
    const real *planes = j->volumes + image * p->image_step + channel * d->size * area;
    for (i64 tile = 0; tile < p->tiles; tile++)
        for (i64 point = 0; point < p->points; point++) {
            NAME(Terms) terms;
            terms.count = 0;
            for (i64 tap = 0; tap < d->taps && p->tile + tile < d->steps; tap++) {
                const i64 z = (p->tile + tile) * d->stride - d->pad + tap * d->dilate;
                const real factor = p->matrix[point * d->taps + tap];
                if (!factor || z < 0 || z >= d->size) continue;
                terms.from[terms.count] = planes + z * area + band.first * p->width;
                terms.factor[terms.count++] = factor;
            }
            real *to = NAME(tile_of)(j, image, tile, channel) + point * p->point_step;
            if (n < whole) {
                memset(to, 0, before * REAL_BYTES);
                memset(to + before + n, 0, (whole - before - n) * REAL_BYTES);
            }
            NAME(add_terms)(to + before, &terms, 0, n, 0, 0);
        }
}

/* Where the positions end that the steps before `step` have reached. The last reaches them all. */
INLINE i64 NAME(reached)(const Walk *w, i64 step) {
    const i64 end = (step - 1) * w->stride - w->pad + (w->taps - 1) * w->dilate + 1;
    return !step ? 0 : step >= w->steps ? w->size : MIN(MAX(end, 0), w->size);
}

/* The adjoint. Pieces come band by band, and the first to reach a value starts it at the bias. */
static void NAME(store_piece_task)(const void *job, i64 index, int thread) {
    const NAME(PieceJob) *j = job;
    const Piece *p = j->p;
    const Walk *d = &p->depth;
    const NAME(Band) band = NAME(band)(p);
    const i64 image = index / p->channels, channel = index % p->channels, width = p->width;
    const i64 tiles = MIN(p->tiles, d->steps - p->tile), origin = p->tile * d->stride - d->pad;
    const i64 new_plane = NAME(reached)(d, p->tile), end_plane = NAME(reached)(d, p->tile + tiles);
    const i64 new_row = NAME(reached)(&p->rows, p->band);
    const i64 end_row = NAME(reached)(&p->rows, p->band + 1), last = band.first + band.count;
    const real bias = j->bias ? j->bias[channel] : 0;
    real *planes = j->volumes + image * p->image_step + channel * d->size * p->rows.size * width;
    for (i64 z = MIN(MAX(origin, 0), new_plane); z < end_plane; z++) {
        real *plane = planes + z * p->rows.size * width, *to = plane + band.first * width;
        i64 old = band.count;
        if (z >= new_plane) {
            old = MIN(MAX(new_row - band.first, 0), band.count);
            NAME(fill)(plane + new_row * width, bias, (MIN(band.first, end_row) - new_row) * width);
            NAME(fill)(plane + MAX(last, new_row) * width, bias, (end_row - MAX(last, new_row)) * width);
        }
        NAME(Terms) terms;
        terms.count = 0;
        for (i64 tap = 0; tap <= d->taps; tap++) {
            if (tap == d->taps || terms.count > MOST_TERMS / 2) {
                if (terms.count) NAME(add_terms)(to, &terms, 0, old * width, 1, 0);
                NAME(add_terms)(to, &terms, old * width, (band.count - old) * width, 0, bias);
                old = band.count, terms.count = 0;
            }
            const i64 offset = z - origin - tap * d->dilate, tile = offset / d->stride;
            if (tap == d->taps || offset < 0 || offset % d->stride || tile >= tiles) continue;
            const real *from = NAME(tile_of)(j, image, tile, channel) + (band.first - band.top) * width;
            for (i64 point = 0; point < p->points; point++)
                if ((terms.factor[terms.count] = p->matrix[point * d->taps + tap]))
                    terms.from[terms.count++] = from + point * p->point_step;
        }
    }
}

EXPORT void NAME(load_piece)(int threads, const Piece *p, real *volumes, real *piece) {
    NAME(PieceJob) job = {p, volumes, piece, NULL};
    ub_parallel(threads, p->images * p->channels, NAME(load_piece_task), &job);
}

EXPORT void NAME(store_piece)(int threads, const Piece *p, real *volumes, real *piece,
                              const real *bias) {
    NAME(PieceJob) job = {p, volumes, piece, bias};
    ub_parallel(threads, p->images * p->channels, NAME(store_piece_task), &job);
}

typedef struct { const Mix *m; const real *in; real *out; } NAME(MixJob);

/* A run moves as whole vectors, where a later run of this task will overwrite the excess. */
static void NAME(mix_task)(const void *job, i64 index, int thread) {
    const NAME(MixJob) *j = job;
    const Mix *m = j->m;
    const i64 end = MIN(m->count, (index + 1) * MIXED_PAIRS);
    for (i64 pair = index * MIXED_PAIRS; pair < end; pair++)
        for (i64 o = 0; o < m->outs; o++) {
            const double *factors = m->matrix + o * m->ins;
            const real *from = j->in + pair * m->in_pair_step;
            real *to = j->out + pair * m->out_pair_step + o * m->out_step;
            i64 i = 0;
            for (; !m->accumulate && pair + LANES < end && i < m->area; i += LANES) {
                vec sum = ZERO;
                for (i64 k = 0; k < m->ins; k++) sum += (real)factors[k] * AT(from + k * m->in_step + i);
                AT(to + i) = sum;
            }
            for (; i < m->area; i++) {
                real sum = m->accumulate ? to[i] : 0;
                _Pragma("GCC unroll 1") for (i64 k = 0; k < m->ins; k++)
                    sum += (real)factors[k] * from[k * m->in_step + i];
                to[i] = sum;
            }
        }
}

EXPORT void NAME(mix)(int threads, const Mix *m, const real *in, real *out) {
    NAME(MixJob) job = {m, in, out};
    ub_parallel(threads, CEIL_DIV(m->count, MIXED_PAIRS), NAME(mix_task), &job);
}
