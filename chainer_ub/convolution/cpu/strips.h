/* A block's tiles to the points and back, one vector of channels and one strip at a time.
 *
 * A strip's pixels pass through a canvas of vectors. Where it has a plane's whole width, they are
 * contiguous in the plane, and move as one long row. */

/* The columns that a strip's tiles advance by, and the vectors in a canvas, at most. */
#define STRIP 64
#define MOST_SPLIT 2
#define STRIP_STEP ((STRIP + MOST_POINTS * MOST_SPLIT + LANES) | 1)
#define CANVAS (MOST_POINTS * MOST_SPLIT * STRIP_STEP)

typedef struct {
    const Tiles *t;
    real *source, *target, *weights, *filter, *scratch;
    const real *bias;
    i64 is_gradient, accumulate;
    /* The block in hand. */
    i64 group, first, count, pace;
    Lines *lines;
} NAME(TileJob);

INLINE i64 NAME(side_lanes)(const Side *s) {
    return s->channels * s->phases.y * s->phases.x * s->split.y * s->split.x;
}

/* Of one part of the split. */
INLINE i64 NAME(side_vectors)(const Side *s) {
    return CEIL_DIV(s->channels * s->phases.y * s->phases.x, LANES);
}

/* Tiles of one image, among those of a block: a part of a row, or whole rows. */
typedef struct { i64 image, done; Pair tile, count; } NAME(Strip);

/* Steps to the next strip, from a zeroed one to the first. Says whether there is one. */
INLINE int NAME(next_strip)(NAME(Strip) *s, const NAME(TileJob) *j) {
    const Tiles *t = j->t;
    if (!s->count.x) {
        i64 row = j->first / t->grid.x;
        s->image = row / t->grid.y, s->tile = (Pair){row % t->grid.y, j->first % t->grid.x};
    } else if ((s->tile.x += s->count.x) == t->grid.x) {
        s->tile.x = 0;
        if ((s->tile.y += s->count.y) == t->grid.y) s->tile.y = 0, s->image++;
    }
    s->done += s->count.y * s->count.x;
    const i64 left = j->count - s->done;
    s->count = (Pair){1, MIN(MIN(left, t->grid.x - s->tile.x), t->strip.x)};
    if (s->count.x == t->grid.x)
        for (s->count.y = MIN(t->strip.y, t->grid.y - s->tile.y); s->count.y * t->grid.x > left;)
            s->count.y--;
    return left > 0;
}

/* The tiles cover `size` pixels from `corner`. Of their columns, `count` from `first` on are on the
 * canvas, where the first is `skipped` into each row of `pitch`. The others are padding. */
typedef struct { int is_flat; Pair corner, size; i64 pitch, first, count, skipped; } NAME(Frame);

INLINE NAME(Frame) NAME(frame)(const Tiles *t, const Side *side, const NAME(Strip) *s, Pair reach) {
    const i64 width = side->plane.x, first = -side->origin.x;
    const Pair m = t->tile, split = side->split;
    const Pair corner = {s->tile.y * m.y * split.y, s->tile.x * m.x * split.x};
    const Pair size = {((s->count.y - 1) * m.y + reach.y) * split.y,
                       ((s->count.x - 1) * m.x + reach.x) * split.x};
    if (s->count.x < t->grid.x || side->stride.y * side->stride.x > 1 || first >= size.x ||
        first + width <= 0 || size.y * width > CANVAS - LANES)
        return (NAME(Frame)){0, corner, size, size.x, 0, size.x, 0};
    return (NAME(Frame)){1, {0, (side->origin.y + corner.y) * width}, size, width, MAX(0, first),
                         MIN(size.x, first + width) - MAX(0, first), MAX(0, -first)};
}

/* Makes `view` the side as a frame's rows lie in it, and returns the strip's image. A flat frame sees
 * each plane as one row. With dilation, an image's grids start at neighbouring pixels. */
INLINE i64 NAME(view_for)(Side *view, const Tiles *t, const Side *side, const NAME(Strip) *s,
                          const NAME(Frame) *f) {
    const i64 grids = t->dilate.y * t->dilate.x;
    view->plane = f->is_flat ? (Pair){1, side->plane.y * side->plane.x} : side->plane;
    view->origin = f->is_flat ? (Pair){0, 0} : side->origin;
    if (grids == 1) return s->image;
    view->origin.y += s->image % grids / t->dilate.x, view->origin.x += s->image % t->dilate.x;
    return s->image / grids;
}

/* Small planes are too short for the processor's own prefetching. */
INLINE void NAME(prefetch_next_image)(const int writes, const NAME(Lanes) *lanes,
                                      const real *images, i64 image, const NAME(Frame) *f) {
    const Side *s = lanes->side;
    if (f->size.y * f->pitch < s->plane.x) return; /* The strip is only a part of the plane. */
    const char *at = (const char *)(images + (image + 1) * s->image_step + lanes->offset[0]);
    for (i64 i = 0; i < lanes->count * s->plane.x * REAL_BYTES; i += 64)
        if (writes) __builtin_prefetch(at + i, 1, 2);
        else __builtin_prefetch(at + i, 0, 2);
}

INLINE real *NAME(first_point)(const NAME(TileJob) *j, const Side *side, const NAME(Strip) *s,
                               i64 row, i64 part, i64 vector) {
    return j->scratch + side->start + (s->done + row * s->count.x) * LANES +
           (part * NAME(side_vectors)(side) + vector) * side->vector_step;
}

/* One vector of channels of the source or, for the filter's gradient, of the target. */
static void NAME(load_tiles)(const void *job, i64 vector, int thread) {
    const NAME(TileJob) *j = job;
    const Tiles *t = j->t;
    const int is_source = vector < NAME(side_vectors)(&t->source);
    const Side *side = is_source ? &t->source : &t->target;
    const real *images = is_source ? j->source : j->target;
    const Pair n = t->points, m = t->tile, reach = is_source ? n : m, split = side->split;
    const i64 size = t->images * side->image_step, step = side->point_step;
    if (!is_source) vector -= NAME(side_vectors)(&t->source);
    NAME(Transform) *down = NAME(to_points)[n.y][reach.y], *across = NAME(to_points)[n.x][reach.x];
    Side view = *side;
    NAME(Lanes) lanes;
    NAME(find_lanes)(&lanes, &view, j->group, vector, NULL);
    vec canvas[CANVAS], rows[MOST_POINTS][STRIP_STEP];
    for (NAME(Strip) s = {0}; NAME(next_strip)(&s, j);) {
        const NAME(Frame) f = NAME(frame)(t, side, &s, reach);
        const i64 image = NAME(view_for)(&view, t, side, &s, &f);
        if (f.is_flat) {
            NAME(gather)(canvas, &lanes, images, size, image, f.corner, f.size.y * f.pitch);
            if (!j->pace) NAME(prefetch_next_image)(0, &lanes, images, image, &f);
        } else
            for (i64 y = 0; y < f.size.y; y++)
                NAME(gather)(canvas + y * f.pitch, &lanes, images, size, image,
                             (Pair){f.corner.y + y, f.corner.x}, f.pitch);
        for (i64 x = 0; x < f.size.x; x++) {
            if (x == f.first && (x += f.count) == f.size.x) break;
            for (i64 r = 0; r < n.y; r++) rows[r][x] = ZERO;
        }
        for (i64 row = 0; row < s.count.y; row++)
            for (i64 y = 0; y < split.y; y++) {
                vec *top = canvas + (row * m.y * split.y + y) * f.pitch + f.skipped;
                down(&RUN(top, split.y * f.pitch * LANES, LANES),
                     &RUN(rows[0] + f.first, STRIP_STEP * LANES, LANES), f.count);
                for (i64 x = 0; x < split.x; x++) {
                    real *points = NAME(first_point)(j, side, &s, row, y * split.x + x, vector);
                    for (i64 r = 0; r < n.y; r++)
                        across(&RUN(rows[r] + x, split.x * LANES, m.x * split.x * LANES),
                               &RUN(points + r * n.x * step, step, LANES), s.count.x);
                }
            }
    }
}

static void NAME(store_tiles)(const void *job, i64 vector, int thread) {
    const NAME(TileJob) *j = job;
    const Tiles *t = j->t;
    const Side *side = &t->target;
    const Pair n = t->points, m = t->tile, split = side->split;
    const i64 step = side->point_step;
    NAME(Transform) *down = NAME(from_points)[n.y][m.y], *across = NAME(from_points)[n.x][m.x];
    Side view = *side;
    NAME(Lanes) lanes;
    NAME(find_lanes)(&lanes, &view, j->group, vector, j->bias);
    vec canvas[CANVAS], rows[MOST_POINTS][STRIP_STEP];
    for (NAME(Strip) s = {0}; NAME(next_strip)(&s, j);) {
        const NAME(Frame) f = NAME(frame)(t, side, &s, m);
        for (i64 row = 0; row < s.count.y; row++)
            for (i64 y = 0; y < split.y; y++) {
                for (i64 x = 0; x < split.x; x++) {
                    real *points = NAME(first_point)(j, side, &s, row, y * split.x + x, vector);
                    for (i64 r = 0; r < n.y; r++)
                        across(&RUN(points + r * n.x * step, step, LANES),
                               &RUN(rows[r] + x, split.x * LANES, m.x * split.x * LANES), s.count.x);
                }
                vec *top = canvas + (row * m.y * split.y + y) * f.pitch + f.skipped;
                down(&RUN(rows[0] + f.first, STRIP_STEP * LANES, LANES),
                     &RUN(top, split.y * f.pitch * LANES, LANES), f.count);
            }
        const i64 image = NAME(view_for)(&view, t, side, &s, &f);
        if (f.is_flat) {
            NAME(scatter)(j->target, &lanes, canvas, image, f.corner, f.size.y * f.pitch);
            if (!j->pace) NAME(prefetch_next_image)(1, &lanes, j->target, image, &f);
        } else
            for (i64 y = 0; y < f.size.y; y++)
                NAME(scatter)(j->target, &lanes, canvas + y * f.pitch, image,
                              (Pair){f.corner.y + y, f.corner.x}, f.pitch);
    }
}
