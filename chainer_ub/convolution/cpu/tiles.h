/* Tiled convolution: blocks of tiles go to the points, through the products, and back. See Tiles. */

/* Some of the source's lanes against some of the target's vectors, at one point. `filter` is where
 * their weights start at the first point. */
static void NAME(multiply_lanes)(const NAME(TileJob) *j, i64 point, Range lanes, Range vectors,
                                 real *filter, int accumulate) {
    const Tiles *t = j->t;
    const Side *s = &t->source, *g = &t->target;
    NAME(Panels) source = {j->scratch + s->start + point * s->point_step, s->vector_step};
    NAME(Panels) target = {j->scratch + g->start + point * g->point_step, g->vector_step};
    const NAME(Panels) weights = {filter + point * t->filter.point_step, t->filter.vector_step};
    source.start += lanes.first / LANES * source.step, target.start += vectors.first * target.step;
    NAME(PanelProduct) image = {source, weights, target, j->count, vectors.count, lanes.count, 0,
                                accumulate, j->lines, j->pace};
    NAME(PanelProduct) gradient = {source, target, weights, lanes.count, vectors.count, j->count, 1,
                                   accumulate, j->lines, j->pace};
    NAME(multiply_panels)(j->is_gradient ? &gradient : &image);
}

static void NAME(clear_points)(const NAME(TileJob) *j, i64 point, Range vectors) {
    const Side *g = &j->t->target;
    for (i64 v = vectors.first; v < vectors.first + vectors.count; v++)
        memset(j->scratch + g->start + point * g->point_step + v * g->vector_step, 0,
               j->count * VECTOR_BYTES);
}

/* Takes the split's parts in runs, and leaves out those whose filter is zero at this point. */
static void NAME(multiply_tiles)(const void *job, i64 index, int thread) {
    const NAME(TileJob) *j = job;
    const Tiles *t = j->t;
    const Side *s = &t->source, *g = &t->target;
    const i64 sources = s->split.y * s->split.x, targets = g->split.y * g->split.x;
    const i64 lanes = s->channels * s->phases.y * s->phases.x, vectors = NAME(side_vectors)(g);
    const int is_cut = t->parts > 1; /* The smallest products would notice the divisions. */
    const i64 point = is_cut ? index / t->parts : index, part = is_cut ? index % t->parts : 0;
    const i64 idle = t->filter.idle[point];
    for (i64 first = 0, end = 1, done = 0; first < sources * targets; first = end++) {
        if (idle >> first & 1) {
            if (targets > 1 && !part) NAME(clear_points)(j, point, (Range){first * vectors, vectors});
            continue;
        }
        while (end < sources * targets && !(idle >> end & 1)) end++;
        const Range run = {first, end - first}, whole = {0, 1};
        const Range in = sources > 1 ? run : whole, out = sources > 1 ? whole : run;
        const Range rows = {in.first * lanes, in.count * lanes};
        Range own = {0, out.count * vectors};
        if (is_cut) own = NAME(part_of)(own.count, PANEL_VECTORS, part, t->parts);
        own.first += out.first * vectors;
        real *filter = j->filter + j->group * t->filter.group_step;
        filter += own.first * t->filter.vector_step + rows.first * LANES;
        NAME(multiply_lanes)(j, point, rows, own, filter,
                             j->is_gradient ? j->accumulate : sources > 1 && done++);
    }
}

/* The weights of a chunk, whose lanes and vectors count from the start of their part. */
static void NAME(note_chunk)(Lines *lines, const Tiles *t, const real *weights, Range lanes,
                             Range vectors) {
    const Side *sides[2] = {&t->source, &t->target};
    const Range wanted[2] = {lanes, {vectors.first * LANES, vectors.count * LANES}};
    i64 counts[2];
    for (int i = 0; i < 2; i++) {
        const i64 phases = sides[i]->phases.y * sides[i]->phases.x, first = wanted[i].first / phases;
        counts[i] = MIN(sides[i]->channels - first, CEIL_DIV(wanted[i].count, phases));
        weights += first * sides[i]->weight_step;
    }
    const int outer = t->source.weight_step == t->filter.kernel;
    note_lines(lines, weights, counts[outer], counts[!outer] * t->filter.kernel * REAL_BYTES,
               sides[outer]->weight_step * REAL_BYTES);
}

/* Some of the target's vectors, through all chunks of a filter that is not packed. */
static void NAME(multiply_chunks)(const void *job, i64 index, int thread) {
    const NAME(TileJob) *j = job;
    const Tiles *t = j->t;
    const Filter *f = &t->filter;
    const i64 sources = t->source.split.y * t->source.split.x, points = t->points.y * t->points.x;
    const i64 parts = sources * t->target.split.y * t->target.split.x;
    const i64 lanes = NAME(side_lanes)(&t->source) / sources, all = NAME(side_vectors)(&t->target);
    const i64 start = index * f->chunk_vectors;
    const Range own = {start, MIN(f->chunk_vectors, all - start)};
    real *chunk = j->filter + thread * f->group_step;
    real *weights = j->weights + j->group * f->group_weights;
    uint64_t has_sums = 0; /* A bit for each point. */
    Lines lines;
    for (i64 first = 0; first < lanes; first += f->chunk_lanes) {
        const i64 count = MIN(f->chunk_lanes, lanes - first), is_last = first + count == lanes;
        lines.count = 0;
        if (j->is_gradient) NAME(note_chunk)(&lines, t, weights, (Range){first, count}, own);
        else NAME(note_chunk)(&lines, t, weights, (Range){is_last ? 0 : first + count, count},
                              (Range){own.first + is_last * own.count, own.count});
        const i64 pace = CEIL_DIV(lines.count, parts * points);
        for (i64 part = 0; part < parts; part++) {
            const Range rows = {first + (sources > 1) * part * lanes, count};
            const Range vectors = {own.first + (sources == 1) * part * all, own.count};
            for (i64 v = 0; !j->is_gradient && v < own.count; v++)
                NAME(transform_panel)(t, weights, chunk + v * f->vector_step, vectors.first + v,
                                      rows, 0, 0);
            for (i64 point = 0; point < points; point++) {
                fetch_lines(&lines, pace);
                if (f->idle[point] >> part & 1) {
                    if (sources == 1 && !first) NAME(clear_points)(j, point, vectors);
                    continue;
                }
                const int accumulate = sources > 1 ? has_sums >> point & 1 : first > 0;
                NAME(multiply_lanes)(j, point, rows, vectors, chunk, accumulate && !j->is_gradient);
                has_sums |= UINT64_C(1) << point;
            }
            for (i64 v = 0; j->is_gradient && v < own.count; v++)
                NAME(transform_panel)(t, weights, chunk + v * f->vector_step, vectors.first + v,
                                      rows, 1, j->accumulate);
        }
    }
    for (i64 v = 0; !j->is_gradient && v < own.count; v++)
        NAME(store_tiles)(j, own.first + v, thread);
}

/* The pixels under a block's tiles, which each span `reach`. */
static void NAME(note_tiles)(const NAME(TileJob) *j, const Side *s, const real *images, i64 block,
                             Pair reach) {
    const Tiles *t = j->t;
    const i64 area = s->plane.y * s->plane.x, ends[2] = {block * t->block, (block + 1) * t->block};
    const Pair step = {s->stride.y * s->split.y, s->stride.x * s->split.x};
    Pair places[2];
    if (ends[0] >= t->count) return;
    for (int end = 0; end < 2; end++) {
        const i64 tile = MIN(ends[end], t->count) - end, row = tile / t->grid.x;
        const i64 y = s->origin.y + (row % t->grid.y * t->tile.y + end * reach.y) * step.y - end;
        const i64 x = s->origin.x + (tile % t->grid.x * t->tile.x + end * reach.x) * step.x;
        places[end] = (Pair){row / t->grid.y, y * s->plane.x + x};
    }
    note_planes(j->lines, images + j->group * s->channels * area, s->channels, area * REAL_BYTES,
                s->image_step * REAL_BYTES, places, REAL_BYTES);
}

/* During its products, a thread on its own fetches the pixels that it will move next. */
static void NAME(plan_fetches)(NAME(TileJob) *j, i64 block) {
    const Tiles *t = j->t;
    const i64 panels = CEIL_DIV(NAME(panel_count)(t), PANEL_VECTORS);
    const i64 rows = j->is_gradient ? NAME(side_lanes)(&t->source) : j->count;
    const i64 depth = j->is_gradient ? j->count : NAME(side_lanes)(&t->source);
    const i64 calls = t->points.y * t->points.x * panels * CEIL_DIV(rows, NARROW_ROWS);
    const i64 bytes = t->images * (t->source.image_step + t->target.image_step) * REAL_BYTES;
    if (bytes < STREAMED_BYTES) return; /* They may be in the last cache level, and so come in time. */
    j->lines->count = 0;
    NAME(note_tiles)(j, &t->source, j->source, block + 1, t->points);
    NAME(note_tiles)(j, &t->target, j->target, block + j->is_gradient, t->tile);
    j->pace = CEIL_DIV(j->lines->count, calls * CEIL_DIV(depth, PANEL_DEPTH));
}

static void NAME(run_block)(NAME(TileJob) *j, i64 block, int threads) {
    const Tiles *t = j->t;
    const i64 sources = NAME(side_vectors)(&t->source), targets = NAME(side_vectors)(&t->target);
    j->first = block * t->block, j->count = MIN(t->block, t->count - j->first);
    if (threads == 1 && !t->filter.chunk_vectors && t->dilate.y * t->dilate.x == 1)
        NAME(plan_fetches)(j, block);
    ub_parallel(threads, sources + (j->is_gradient ? targets : 0), NAME(load_tiles), j);
    if (t->filter.chunk_vectors) {
        ub_parallel(threads, CEIL_DIV(targets, t->filter.chunk_vectors), NAME(multiply_chunks), j);
        return;
    }
    ub_parallel(threads, t->points.y * t->points.x * t->parts, NAME(multiply_tiles), j);
    if (!j->is_gradient) ub_parallel(threads, targets, NAME(store_tiles), j);
}

/* A share of one group's blocks. For the filter's gradient, each share has its own sums. */
static void NAME(share_task)(const void *job, i64 index, int thread) {
    NAME(TileJob) j = *(const NAME(TileJob) *)job;
    const Tiles *t = j.t;
    const i64 blocks = CEIL_DIV(t->count, t->block);
    const i64 share = index / t->groups;
    Lines lines;
    j.group = index % t->groups, j.lines = &lines;
    j.scratch += thread * t->thread_step;
    if (j.is_gradient) j.filter += share * t->groups * t->filter.group_step;
    for (i64 b = CUT(blocks, share, t->shares); b < CUT(blocks, share + 1, t->shares); b++) {
        NAME(run_block)(&j, b, t->team);
        j.accumulate = 1;
    }
}

INLINE void NAME(run_shares)(int threads, NAME(TileJob) job) {
    const Tiles *t = job.t;
    ub_parallel(t->team > 1 ? 1 : threads, t->groups * t->shares, NAME(share_task), &job);
}

/* `filter` is packed, or is the memory for chunks of `weights`. */
EXPORT void NAME(tiled)(int threads, const Tiles *t, real *source, real *target, real *weights,
                        real *filter, real *scratch, const real *bias) {
    NAME(run_shares)(threads, (NAME(TileJob)){t, source, target, weights, filter, scratch, bias});
}

/* Sums the filter's gradient among the points or, if it goes by chunks, in `weights`. */
EXPORT void NAME(tiled_gradient)(int threads, const Tiles *t, real *source, real *target,
                                 real *weights, real *sums, real *scratch, int accumulate) {
    NAME(TileJob) job = {t, source, target, weights, sums, scratch, NULL, 1, accumulate};
    NAME(run_shares)(threads, job);
}
