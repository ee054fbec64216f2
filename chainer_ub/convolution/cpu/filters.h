/* A filter to the points, as the panels that tiles.h multiplies by, and its gradient back.
 *
 * LANES rows of a panel at a time pass through cells: a vector of the target's lanes for each row
 * and tap. */
#define CELL_STEP (LANES + 1)
#define MOST_CELLS ((MOST_POINTS - 1) * (MOST_POINTS - 1) * CELL_STEP)
#define LONGEST_RUN 1024

/* Where a lane of a side starts in the filter, and in the table of taps. */
typedef struct { i64 weight, taps; } NAME(Place);

INLINE Pair NAME(reach)(const Tiles *t) {
    return (Pair){t->points.y - t->tile.y + 1, t->points.x - t->tile.x + 1};
}

INLINE NAME(Place) NAME(place)(const Tiles *t, const Side *s, i64 lane) {
    const i64 phases = s->phases.y * s->phases.x, taps = NAME(reach)(t).y * NAME(reach)(t).x;
    if (s->split.y * s->split.x > 1)
        return (NAME(Place)){lane % s->channels * s->weight_step, lane / s->channels * taps};
    if (phases == 1) return (NAME(Place)){lane * s->weight_step, 0};
    return (NAME(Place)){lane / phases * s->weight_step, lane % phases * taps};
}

/* One panel's weights. In `run` consecutive ones of each lane, `map` has each one's cell, or -1. */
typedef struct {
    const Tiles *t;
    real *weights;
    i64 back, accumulate, lane_count, run, mapped_rows, mapped_taps;
    NAME(Place) lanes[LANES];
    int16_t map[LONGEST_RUN + LANES];
    vec cells[MOST_CELLS];
} NAME(Cells);

static void NAME(read_run)(NAME(Cells) *c, const real *weights, vec *cells) {
    const real *from[LANES];
    for (int l = 0; l < LANES; l++) from[l] = weights + c->lanes[MIN(l, c->lane_count - 1)].weight;
    for (i64 i = 0; i < c->run; i += LANES) {
        vec v[LANES];
        const uint32_t bits = FIRST_BITS(MIN(LANES, c->run - i));
        UNROLL for (int l = 0; l < LANES; l++) v[l] = NAME(load_where)(bits, from[l] + i, ZERO);
        NAME(transpose)(v);
        UNROLL for (int l = 0; l < LANES; l++) if (c->map[i + l] >= 0) cells[c->map[i + l]] = v[l];
    }
}

static void NAME(write_run)(NAME(Cells) *c, real *weights) {
    for (i64 i = 0; i < c->run; i += LANES) {
        vec v[LANES];
        uint32_t bits = 0;
        UNROLL for (int l = 0; l < LANES; l++)
            v[l] = c->cells[MAX(0, c->map[i + l])], bits |= (uint32_t)(c->map[i + l] >= 0) << l;
        NAME(transpose)(v);
        _Pragma("GCC unroll 1") for (int l = 0; l < c->lane_count; l++) {
            real *to = weights + c->lanes[l].weight + i;
            const vec value = c->accumulate ? v[l] + NAME(load_where)(bits, to, ZERO) : v[l];
            if (bits == FIRST_BITS(LANES)) AT(to) = value;
            else NAME(store_where)(bits, to, value);
        }
    }
}

/* For lanes that differ in their phases, and for very large kernels. */
static void NAME(move_singly)(NAME(Cells) *c, i64 row, i64 count) {
    const Tiles *t = c->t;
    const i64 taps = NAME(reach)(t).y * NAME(reach)(t).x;
    for (i64 r = 0; r < count; r++) {
        const NAME(Place) own = NAME(place)(t, &t->source, row + r);
        for (i64 tap = 0; tap < taps; tap++) {
            real *cell = (real *)(c->cells + tap * CELL_STEP + r);
            if (!c->back) AT(cell) = ZERO;
            for (int l = 0; l < c->lane_count; l++) {
                const i64 index = t->filter.taps[own.taps + c->lanes[l].taps + tap];
                if (index < 0) continue;
                real *weight = c->weights + own.weight + c->lanes[l].weight + index;
                if (c->back) *weight = c->accumulate ? *weight + cell[l] : cell[l];
                else cell[l] = *weight;
            }
        }
    }
}

/* Moves `count` rows between the weights and the cells. Their weights make one run if the source's
 * channels are the filter's inner ones, and otherwise a run each. */
static void NAME(move_taps)(NAME(Cells) *c, i64 row, i64 count) {
    const Tiles *t = c->t;
    const Side *s = &t->source;
    const i64 taps = NAME(reach)(t).y * NAME(reach)(t).x, kernel = t->filter.kernel;
    const i64 joined = s->weight_step == kernel ? count : 1;
    const NAME(Place) first = NAME(place)(t, s, row);
    const i64 run = NAME(place)(t, s, row + joined - 1).weight - first.weight + kernel;
    if (t->target.phases.y * t->target.phases.x > 1 || run > LONGEST_RUN) {
        c->mapped_rows = 0;
        return NAME(move_singly)(c, row, count);
    }
    if (c->mapped_rows != count || c->mapped_taps != first.taps) { /* Most rows map alike. */
        c->mapped_rows = count, c->mapped_taps = first.taps, c->run = run;
        memset(c->map, -1, (run + LANES) * sizeof *c->map);
        for (i64 r = 0; r < count; r++) {
            const NAME(Place) own = NAME(place)(t, s, row + r);
            for (i64 tap = 0; tap < taps; tap++) {
                const i64 index = t->filter.taps[own.taps + c->lanes[0].taps + tap];
                const i64 cell = tap * CELL_STEP + r;
                if (index < 0 && !c->back) c->cells[cell] = ZERO;
                if (index >= 0 && r < joined) c->map[own.weight - first.weight + index] = cell;
            }
        }
    }
    if (c->back) return NAME(write_run)(c, c->weights + first.weight);
    for (i64 r = 0; r < count; r += joined)
        NAME(read_run)(c, c->weights + first.weight + r * s->weight_step, c->cells + r);
}

/* Some rows of one vector of the target's lanes, to `panel` or, with `back`, from it. That adds up
 * the shares, in place. */
static void NAME(transform_panel)(const Tiles *t, real *weights, real *panel, i64 vector, Range rows,
                                  int back, int accumulate) {
    const Pair n = t->points, reach = NAME(reach)(t);
    const i64 step = t->filter.point_step, cell = CELL_STEP * LANES;
    NAME(Transform) *down = (back ? NAME(from_points) : NAME(to_points))[n.y][reach.y];
    NAME(Transform) *across = (back ? NAME(from_points) : NAME(to_points))[n.x][reach.x];
    NAME(Cells) c;
    c.t = t, c.weights = weights, c.back = back, c.accumulate = accumulate, c.mapped_rows = 0;
    c.lane_count = MIN(LANES, NAME(side_lanes)(&t->target) - vector * LANES);
    for (int l = 0; l < c.lane_count; l++)
        c.lanes[l] = NAME(place)(t, &t->target, vector * LANES + l);
    vec half[MOST_POINTS * (MOST_POINTS - 1)][CELL_STEP];
    for (i64 done = 0; done < rows.count; done += LANES, panel += LANES * LANES) {
        const i64 count = MIN(LANES, rows.count - done);
        if (!back) NAME(move_taps)(&c, rows.first + done, count);
        for (i64 share = 1; back && share < t->shares; share++)
            for (i64 point = 0; point < n.y * n.x; point++) {
                vec *sums = (vec *)(panel + point * step);
                const vec *other = sums + share * t->groups * t->filter.group_step / LANES;
                for (i64 r = 0; r < count; r++) sums[r] += other[r];
            }
        for (i64 y = 0; back && y < n.y; y++)
            across(&RUN(panel + y * n.x * step, step, LANES), &RUN(half[y * reach.x], cell, LANES),
                   count);
        for (i64 x = 0; x < reach.x; x++) {
            const NAME(Run) taps = RUN(c.cells + x * CELL_STEP, reach.x * cell, LANES);
            const NAME(Run) column = RUN(half[x], reach.x * cell, LANES);
            down(back ? &column : &taps, back ? &taps : &column, count);
        }
        for (i64 y = 0; !back && y < n.y; y++)
            across(&RUN(half[y * reach.x], cell, LANES), &RUN(panel + y * n.x * step, step, LANES),
                   count);
        if (back) NAME(move_taps)(&c, rows.first + done, count);
    }
}

typedef struct { const Tiles *t; real *weights, *points; int back, accumulate; } NAME(FilterJob);

INLINE i64 NAME(panel_count)(const Tiles *t) { return CEIL_DIV(NAME(side_lanes)(&t->target), LANES); }

static void NAME(panel_task)(const void *job, i64 index, int thread) {
    const NAME(FilterJob) *j = job;
    const Tiles *t = j->t;
    const i64 group = index / NAME(panel_count)(t), vector = index % NAME(panel_count)(t);
    real *panel = j->points + group * t->filter.group_step + vector * t->filter.vector_step;
    NAME(transform_panel)(t, j->weights + group * t->filter.group_weights, panel, vector,
                          (Range){0, NAME(side_lanes)(&t->source)}, j->back, j->accumulate);
}

EXPORT void NAME(pack_filter)(int threads, const Tiles *t, real *weights, real *points) {
    NAME(FilterJob) job = {t, weights, points, 0, 0};
    ub_parallel(threads, t->groups * NAME(panel_count)(t), NAME(panel_task), &job);
}

EXPORT void NAME(unpack_gradient)(int threads, const Tiles *t, real *weights, real *points,
                                  int accumulate) {
    NAME(FilterJob) job = {t, weights, points, 1, accumulate};
    ub_parallel(threads, t->groups * NAME(panel_count)(t), NAME(panel_task), &job);
}
