/* Moving rows of NCHW planes to and from vectors of channels. See Side for what a lane is. */

/* One vector's lanes. Those past `count` repeat the first, and nothing uses what they hold. */
typedef struct {
    const Side *side;
    i64 count, highest, offset[LANES];
    Pair phase[LANES];
    real bias[LANES];
} NAME(Lanes);

static void NAME(find_lanes)(NAME(Lanes) *lanes, const Side *s, i64 group, i64 vector,
                             const real *bias) {
    const i64 phases = s->phases.y * s->phases.x, area = s->plane.y * s->plane.x;
    lanes->side = s, lanes->count = MIN(LANES, s->channels * phases - vector * LANES);
    for (int l = 0; l < LANES; l++) {
        i64 channel = vector * LANES + (l < lanes->count ? l : 0);
        Pair phase = {0, 0};
        if (phases > 1) {
            phase = (Pair){channel % phases / s->phases.x, channel % s->phases.x};
            channel /= phases;
        }
        channel += group * s->channels;
        lanes->phase[l] = phase, lanes->bias[l] = bias ? bias[channel] : 0;
        lanes->offset[l] = channel * area + phase.y * s->plane.x + phase.x;
        lanes->highest = l ? MAX(lanes->highest, lanes->offset[l]) : lanes->offset[l];
    }
}

/* `n` grid positions of one row. From `first` to `last`, every lane is inside its plane. */
typedef struct { Pair at; i64 offset, first, last; } NAME(Stretch);

INLINE NAME(Stretch) NAME(stretch)(const Side *s, i64 image, Pair position, i64 n) {
    Pair at = {s->origin.y + position.y * s->stride.y, s->origin.x + position.x * s->stride.x};
    NAME(Stretch) in = {at, image * s->image_step + at.y * s->plane.x + at.x, 0, 0};
    if (at.y >= 0 && at.y + s->phases.y <= s->plane.y) {
        in.first = MIN(n, NAME(count_below)(0, at.x, s->stride.x));
        in.last = MIN(n, NAME(count_below)(s->plane.x - s->phases.x + 1, at.x, s->stride.x));
        in.last = MAX(in.first, in.last);
    }
    return in;
}

INLINE int NAME(is_inside)(const NAME(Lanes) *lanes, int l, Pair at, i64 i) {
    const Side *s = lanes->side;
    return (size_t)(at.y + lanes->phase[l].y) < (size_t)s->plane.y &&
           (size_t)(at.x + i * s->stride.x + lanes->phase[l].x) < (size_t)s->plane.x;
}

/* Returns where it stopped: at the very end of the array, or where too few are left to repay it. */
INLINE i64 NAME(gather_vectors)(const int step, vec *to, const NAME(Lanes) *lanes,
                                const real *images,
                                i64 size, NAME(Stretch) in) {
    i64 i = in.first, room = size - in.offset - lanes->highest;
    for (; i + LANES / 8 < in.last && (i + LANES) * step <= room; i += LANES) {
        vec v[LANES];
        UNROLL for (int l = 0; l < LANES; l++)
            v[l] = NAME(load_apart)(step, images + (in.offset + i * step) + lanes->offset[l]);
        NAME(transpose)(v);
        UNROLL for (int l = 0; l < LANES; l++) to[i + l] = v[l];
    }
    return i;
}

/* `images` has `size` elements. Up to LANES - 1 vectors past the `n` may be written. */
static void NAME(gather)(vec *to, const NAME(Lanes) *lanes, const real *images, i64 size, i64 image,
                         Pair position, i64 n) {
    const Side *s = lanes->side;
    const NAME(Stretch) in = NAME(stretch)(s, image, position, n);
    const i64 step = s->stride.x;
    i64 i = step == 1   ? NAME(gather_vectors)(1, to, lanes, images, size, in)
            : step == 2 ? NAME(gather_vectors)(2, to, lanes, images, size, in)
                        : in.first;
    for (; i < in.last; i++)
        UNROLL for (int l = 0; l < LANES; l++)
            ((real *)(to + i))[l] = images[in.offset + i * step + lanes->offset[l]];
    for (i = 0; i < n; i++) {
        if (i == in.first && (i = in.last) == n) break;
        to[i] = ZERO;
        if (s->phases.y * s->phases.x > 1)
            for (int l = 0; l < LANES; l++)
                if (NAME(is_inside)(lanes, l, in.at, i))
                    ((real *)(to + i))[l] = images[in.offset + i * step + lanes->offset[l]];
    }
}

/* Adds the bias on the way. Up to LANES - 1 vectors past the `n` may be read. */
static void NAME(scatter)(real *images, const NAME(Lanes) *lanes, const vec *from, i64 image,
                          Pair position, i64 n) {
    const Side *s = lanes->side;
    const NAME(Stretch) in = NAME(stretch)(s, image, position, n);
    const i64 step = s->stride.x, width = in.last - in.first;
    const vec bias = AT(lanes->bias);
    if (step == 1)
        for (i64 next = in.first; next < in.last; next += LANES) {
            i64 i = MAX(in.first, MIN(next, in.last - LANES));
            vec v[LANES];
            UNROLL for (int l = 0; l < LANES; l++) v[l] = from[i + l] + bias;
            NAME(transpose)(v);
            if (lanes->count == LANES && width >= LANES) {
                UNROLL for (int l = 0; l < LANES; l++)
                    AT(images + (in.offset + i) + lanes->offset[l]) = v[l];
            } else {
                real part[LANES][LANES];
                UNROLL for (int l = 0; l < LANES; l++) AT(part[l]) = v[l];
                for (int l = 0; l < lanes->count; l++)
                    NAME(copy_row)(images + (in.offset + i + lanes->offset[l]), part[l],
                                   MIN(width, LANES));
            }
        }
    else
        for (int l = 0; l < lanes->count; l++) {
            const i64 start = in.offset + lanes->offset[l];
            _Pragma("GCC unroll 4") for (i64 i = in.first; i < in.last; i++)
                images[start + i * step] = ((const real *)(from + i))[l] + bias[l];
        }
    for (i64 i = 0; s->phases.y * s->phases.x > 1 && i < n; i++) {
        if (i == in.first && (i = in.last) == n) break;
        for (int l = 0; l < lanes->count; l++)
            if (NAME(is_inside)(lanes, l, in.at, i))
                images[in.offset + i * step + lanes->offset[l]] = from[i][l] + bias[l];
    }
}
