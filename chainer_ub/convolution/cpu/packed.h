/* Any pass as one matrix product, whose columns are packed a block at a time: see Packed.
 *
 * A block stays in the second cache level, as panels of three vectors. Against it goes one slab
 * after another: BLOCK rows of the other factor, copied as they lie, and read through a table. */
#define PANEL_WIDTH (3 * LANES)
#define MOST_VECTORS 96 /* Of positions in a block. */
#define MOST_DEPTH 512

typedef struct {
    const Packed *p;
    real *source, *target, *filter, *scratch;
    const real *bias;
    i64 is_gradient, accumulate, streams;
} NAME(PackedJob);

/* BLOCK rows by one panel. Each vector's rows are `steps` apart in the result. */
typedef struct {
    const real *slab, *panel, *bias;
    const int32_t *table;
    const char *const *lines;
    i64 row_step, depth, line_count, accumulate, streams;
    real *results[3];
    i64 steps[3];
} NAME(Patch);

INLINE void NAME(multiply_patch_of)(const int rows, const int vectors, const NAME(Patch) *p) {
    const real *a[BLOCK], *b = p->panel;
    vec sums[BLOCK][3];
    UNROLL for (int r = 0; r < rows; r++) {
        a[r] = p->slab + r * p->row_step;
        __asm__("" : "+r"(a[r])); /* Keeps the compiler from deriving it anew at each step. */
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[r][v] = p->bias[r] - ZERO;
            if (!p->streams) __builtin_prefetch(p->results[v] + r * p->steps[v], 1);
        }
    }
#define ADD_TERM                                                                   \
    {                                                                              \
        const i64 at = *table++;                                                   \
        vec x[3];                                                                  \
        UNROLL for (int v = 0; v < vectors; v++) {                                 \
            x[v] = AT(b + v * LANES);                                              \
            IN_REGISTER(x[v]);                                                     \
        }                                                                          \
        UNROLL for (int r = 0; r < rows; r++)                                      \
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += a[r][at] * x[v]; \
        b += PANEL_WIDTH;                                                          \
    }
    const int32_t *table = p->table;
    const char *const *line = p->lines + p->line_count;
    _Pragma("GCC unroll 1") while (line > p->lines) {
        FETCH(*--line);
        ADD_TERM
    }
    _Pragma("GCC unroll 2") for (const int32_t *end = p->table + p->depth; table < end;) ADD_TERM
#undef ADD_TERM
    const int accumulate = p->accumulate, streams = VECTOR_BYTES == 64 && p->streams;
    UNROLL for (int v = 0; v < vectors; v++) {
        real *to = p->results[v];
        const i64 step = p->steps[v];
        if (accumulate) UNROLL for (int r = 0; r < rows; r++) sums[r][v] += AT(to + r * step);
        if (streams) UNROLL for (int r = 0; r < rows; r++) STREAM(to + r * step, sums[r][v]);
        else UNROLL for (int r = 0; r < rows; r++) AT(to + r * step) = sums[r][v];
    }
}

APART void NAME(multiply_patch)(i64 rows, i64 vectors, const NAME(Patch) *p) {
#define TRY(r, v) \
    if (rows == r && vectors == v) return NAME(multiply_patch_of)(r, v, p)
    TRY(BLOCK, 3);
    TRY(BLOCK, 2);
    TRY(BLOCK, 1);
#if BLOCK > 4
    TRY(4, 3);
    TRY(4, 2);
    TRY(4, 1);
#endif
#undef TRY
}

/* One block. Its `terms` count a source channel's taps in this phase, channel after channel. The
 * other factor has (outer, row, inner) at outer * outer_step + row * row_step + inner. */
typedef struct {
    i64 unit, phase, index, group, depth, outer_step, row_step;
    Range terms, positions, outer, inner;
    const real *source, *factor;
} NAME(Block);

static NAME(Block) NAME(block_at)(const NAME(PackedJob) *j, i64 unit, i64 phase, i64 index) {
    const Packed *p = j->p;
    const Correlation *c = &p->correlation;
    const i64 taps = c->phases[phase].taps, blocks = p->depth_blocks[phase];
    const i64 area = c->grid.y * c->grid.x, group = unit / p->column_blocks;
    const i64 columns = j->is_gradient ? c->source.channels * taps : c->images * area;
    const Range across =
        NAME(part_of)(columns, PANEL_WIDTH, unit % p->column_blocks, p->column_blocks);
    NAME(Block) b = {unit, phase, index, group};
    b.source = j->source + group * c->source.channels * c->source.plane.y * c->source.plane.x;
    if (j->is_gradient) {
        const i64 parts = MAX(1, blocks / c->images);
        b.outer = NAME(part_of)(c->images, 1, index / parts, blocks / parts);
        b.inner = NAME(part_of)(area, LANES, index % parts, parts);
        b.depth = b.outer.count * b.inner.count;
        b.terms = across, b.positions = (Range){b.outer.first * area + b.inner.first, b.depth};
        b.factor = j->target + group * c->target.channels * area;
        b.outer_step = c->target.image_step, b.row_step = area;
        return b;
    }
    const Range channels = NAME(part_of)(c->source.channels, 1, index, blocks);
    b.terms = (Range){channels.first * taps, channels.count * taps};
    b.positions = across, b.depth = b.terms.count;
    b.factor = j->filter + group * c->source.channels * c->target.channels * c->taps;
    if (p->is_transposed) {
        b.outer = channels, b.inner = (Range){0, c->taps};
        b.outer_step = c->target.channels * c->taps, b.row_step = c->taps;
    } else {
        b.outer = (Range){0, 1}, b.inner = b.terms, b.row_step = c->source.channels * taps;
    }
    return b;
}

/* The gradient's panels have terms across and positions down. They are filled square by square
 * with the two exchanged, and then transposed. */
INLINE i64 NAME(term_place)(int is_gradient, size_t term, i64 panel_step) {
    if (!is_gradient) return term * PANEL_WIDTH;
    return term / PANEL_WIDTH * panel_step + term % PANEL_WIDTH / LANES * LANES +
           term % LANES * PANEL_WIDTH;
}

static void NAME(pack_block)(const NAME(PackedJob) *j, const NAME(Block) *b, real *panels) {
    const Correlation *c = &j->p->correlation;
    const Phase *phase = c->phases + b->phase;
    const i64 vectors = CEIL_DIV(b->positions.count, LANES), panel_step = j->p->panel_step;
    const i64 taps = phase->taps, area = c->source.plane.y * c->source.plane.x;
    const i64 step = c->source.stride.x, end = b->terms.first + b->terms.count;
    const int is_gradient = j->is_gradient;
    NAME(Pieces) pieces[MOST_VECTORS];
    i64 places[MOST_VECTORS];
    for (size_t v = 0; v < (size_t)vectors; v++)
        places[v] = is_gradient ? v * LANES * PANEL_WIDTH : v / 3 * panel_step + v % 3 * LANES;
    for (i64 tap = 0; tap < taps; tap++) {
        const Pair origin = c->shifts[phase->first_shift + tap].origin;
        NAME(find_pieces)(pieces, NAME(walk_from)(&c->source, c->grid, origin, b->positions.first),
                          b->positions.count);
        const i64 last = NAME(count_below)(end, tap, taps) - 1;
        const i64 first = NAME(count_below)(b->terms.first, tap, taps);
        for (i64 channel = first; channel <= last; channel += 4) {
            const real *planes[4];
            real *to[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const i64 own = MIN(channel + i, last), term = own * taps + tap - b->terms.first;
                planes[i] = b->source + own * area;
                to[i] = panels + NAME(term_place)(is_gradient, term, panel_step);
            }
            for (i64 v = 0; v < vectors; v++) {
                vec loaded[4];
                NAME(load_pieces)(4, loaded, planes, pieces + v, step);
                UNROLL for (int i = 0; i < 4; i++) *(vec *)(to[i] + places[v]) = loaded[i];
            }
        }
    }
    if (!is_gradient) return;
    for (i64 term = b->terms.count; term % LANES; term++)
        for (i64 v = 0; v < vectors; v++)
            AT(panels + NAME(term_place)(1, term, panel_step) + places[v]) = ZERO;
    for (i64 term = 0; term < b->terms.count; term += LANES)
        for (i64 v = 0; v < vectors; v++) {
            real *square = panels + NAME(term_place)(1, term, panel_step) + places[v];
            vec rows[LANES];
            UNROLL for (int l = 0; l < LANES; l++) rows[l] = AT(square + l * PANEL_WIDTH);
            NAME(transpose)(rows);
            UNROLL for (int l = 0; l < LANES; l++) AT(square + l * PANEL_WIDTH) = rows[l];
        }
}

static void NAME(note_block)(Lines *lines, const Correlation *c, const NAME(Block) *b) {
    const i64 taps = c->phases[b->phase].taps, area = c->source.plane.y * c->source.plane.x;
    const Shift *shifts = c->shifts + c->phases[b->phase].first_shift;
    const i64 first = b->terms.first / taps;
    const i64 channels = CEIL_DIV(b->terms.first + b->terms.count, taps) - first;
    Pair places[2];
    for (int end = 0; end < 2; end++) {
        const Pair origin = shifts[end ? taps - 1 : 0].origin, stride = c->source.stride;
        const i64 position = b->positions.first + end * (b->positions.count - 1);
        const NAME(Walk) w = NAME(walk_from)(&c->source, c->grid, origin, position);
        const i64 y = origin.y + w.at.y * stride.y, x = origin.x + w.at.x * stride.x;
        places[end] = (Pair){w.image, y * c->source.plane.x + x + end};
    }
    note_planes(lines, b->source + first * area, channels, area * REAL_BYTES,
                c->source.image_step * REAL_BYTES, places, REAL_BYTES);
}

INLINE const real *NAME(slab_source)(const NAME(Block) *b, i64 row) {
    return b->factor + b->outer.first * b->outer_step + row * b->row_step + b->inner.first;
}

APART void NAME(note_slabs)(Lines *lines, const NAME(Block) *b, i64 row, i64 rows) {
    const i64 bytes = b->inner.count * REAL_BYTES;
    if (b->outer.count == 1)
        note_lines(lines, NAME(slab_source)(b, row), rows, bytes, b->row_step * REAL_BYTES);
    else
        note_lines(lines, NAME(slab_source)(b, row), b->outer.count, rows * bytes,
                   b->outer_step * REAL_BYTES);
}

APART void NAME(copy_runs)(real *to, i64 to_step, const real *from, i64 step, i64 runs, i64 n) {
    for (; runs > 0; runs--, to += to_step, from += step) NAME(copy_row)(to, from, n);
}

/* Several slabs at once, where one would use only a part of each cache line that it reads. */
static void NAME(copy_slabs)(real *slabs, i64 slab_size, const NAME(Block) *b, i64 row, i64 rows) {
    const i64 n = b->inner.count, count = b->outer.count, step = b->outer_step;
    const i64 whole = rows / BLOCK, rest = rows % BLOCK;
    const real *from = NAME(slab_source)(b, row);
    if (rest) memset(slabs + whole * slab_size, 0, count * BLOCK * n * REAL_BYTES);
    if (count == 1)
        for (i64 r = 0; r < rows; r += BLOCK, slabs += slab_size)
            NAME(copy_runs)(slabs, n, from + r * b->row_step, b->row_step, MIN(BLOCK, rows - r), n);
    else if (n == 1)
        for (i64 i = 0; i < count; i++)
            _Pragma("GCC unroll 1") for (i64 s = 0; s < whole; s++)
                memcpy(slabs + s * slab_size + i * BLOCK, from + i * step + s * BLOCK,
                       BLOCK * REAL_BYTES);
    else
        for (i64 s = 0; s < whole; s++)
            NAME(copy_runs)(slabs + s * slab_size, BLOCK * n, from + s * BLOCK * n, step, count,
                            BLOCK * n);
    if (count > 1 && rest)
        NAME(copy_runs)(slabs + whole * slab_size, BLOCK * n, from + whole * BLOCK * n, step, count,
                        rest * n);
}

/* The rows of a result, `area` apart, and where each of a block's vectors lies in them. */
typedef struct {
    real *start;
    i64 area, step, vectors;
    NAME(Pieces) pieces[MOST_VECTORS];
} NAME(Result);

/* One slab against all panels. A vector that is not whole in the result passes through `spare`. */
INLINE void NAME(multiply_slab)(NAME(Patch) *patch, const NAME(Result) *out, i64 row, i64 rows,
                                i64 panel_step, Lines *lines, i64 pace) {
    const i64 computed = rows > 4 ? BLOCK : 4;
    real *start = out->start + row * out->area;
    vec spare[3][BLOCK];
    for (i64 first = 0; first < out->vectors; first += 3, patch->panel += panel_step) {
        const i64 vectors = MIN(3, out->vectors - first);
        const NAME(Pieces) *pieces = out->pieces + first;
        _Pragma("GCC unroll 1") for (i64 v = 0; v < vectors; v++) {
            const int is_direct = pieces[v].is_whole && rows == computed;
            patch->results[v] = is_direct ? start + pieces[v].each[0].offset : (real *)spare[v];
            patch->steps[v] = is_direct ? out->area : LANES;
            if (!is_direct) NAME(fetch_pieces)(rows, start, out->area, pieces + v);
            for (i64 r = 0; !is_direct && patch->accumulate && r < computed; r++) {
                const real *plane = start + MIN(r, rows - 1) * out->area;
                NAME(load_pieces)(1, spare[v] + r, &plane, pieces + v, out->step);
            }
        }
        patch->line_count = take_lines(lines, MIN(pace, patch->depth));
        patch->lines = lines->at + lines->count;
        NAME(multiply_patch)(computed, vectors, patch);
        _Pragma("GCC unroll 1") for (i64 v = 0; v < vectors; v++)
            if (patch->results[v] == (real *)spare[v])
                NAME(store_pieces)(rows, spare[v], start, out->area, pieces + v, out->step);
    }
}

static void NAME(find_result)(NAME(Result) *out, const NAME(PackedJob) *j, const NAME(Block) *b) {
    const Correlation *c = &j->p->correlation;
    const Pair terms = {1, c->source.channels * c->taps};
    const Planes filter = {0, 0, terms, {1, 1}}, *planes = j->is_gradient ? &filter : &c->target;
    const Range columns = j->is_gradient ? b->terms : b->positions;
    const Pair grid = j->is_gradient ? terms : c->grid, origin = c->phases[b->phase].origin;
    out->area = planes->plane.y * planes->plane.x, out->step = planes->stride.x;
    out->start = (j->is_gradient ? j->filter : j->target) + b->group * c->target.channels * out->area;
    out->vectors = CEIL_DIV(columns.count, LANES);
    const NAME(Walk) walk = NAME(walk_from)(planes, grid, origin, columns.first);
    NAME(find_pieces)(out->pieces, walk, columns.count);
}

/* Meanwhile, it fetches what the `next` block will read. */
static void NAME(multiply_block)(const NAME(PackedJob) *j, const NAME(Block) *b,
                                 const NAME(Block) *next, Range rows, int accumulate) {
    const Packed *p = j->p;
    const Correlation *c = &p->correlation;
    const Phase *phase = c->phases + b->phase;
    const i64 end = rows.first + rows.count, each = p->is_transposed ? phase->taps : b->inner.count;
    real *slabs = j->scratch, *panels = slabs + p->slabs * p->slab_size, bias[BLOCK] = {0};
    const uint32_t rows_a_bias = p->rows_a_bias;
    int32_t table[MOST_DEPTH];
    for (i64 outer = 0, d = 0; outer < b->outer.count; outer++)
        for (i64 i = 0; i < each; i++)
            table[d++] = outer * BLOCK * b->inner.count +
                         (p->is_transposed ? c->shifts[phase->first_shift + i].weight : i);
    NAME(pack_block)(j, b, panels);
    NAME(Result) out;
    NAME(find_result)(&out, j, b);
    Lines lines;
    lines.count = 0;
    if (next) NAME(note_block)(&lines, c, next);
    const i64 most = p->slabs * BLOCK;
    const i64 block_lines = CEIL_DIV(lines.count, CEIL_DIV(rows.count, most));
    for (i64 first = rows.first; first < end; first += most) {
        const i64 last = MIN(end, first + most), before = lines.count;
        NAME(copy_slabs)(slabs, p->slab_size, b, first, last - first);
        if (last < end) NAME(note_slabs)(&lines, b, last, MIN(most, end - last));
        else if (next) NAME(note_slabs)(&lines, next, rows.first, MIN(most, rows.count));
        const i64 patches = CEIL_DIV(last - first, BLOCK) * CEIL_DIV(out.vectors, 3);
        const i64 pace = CEIL_DIV(lines.count - before + block_lines, patches);
        for (i64 row = first; row < last; row += BLOCK) {
            const i64 count = MIN(BLOCK, last - row);
            for (i64 r = 0; j->bias && !accumulate && r < count; r++)
                bias[r] = j->bias[(uint32_t)(b->group * c->target.channels + row + r) / rows_a_bias];
            NAME(Patch) patch = {slabs + (row - first) / BLOCK * p->slab_size, panels, bias, table,
                                 NULL, b->inner.count, b->depth, 0, accumulate, j->streams};
            NAME(multiply_slab)(&patch, &out, row, count, p->panel_step, &lines, pace);
        }
        lines.count = MIN(lines.count, before);
    }
}

static void NAME(packed_task)(const void *job, i64 index, int thread) {
    NAME(PackedJob) j = *(const NAME(PackedJob) *)job;
    const Packed *p = j.p;
    const Correlation *c = &p->correlation;
    const i64 share = index / p->row_parts / p->column_parts;
    const Range rows = NAME(part_of)(c->target.channels, BLOCK, index % p->row_parts, p->row_parts);
    const Range units = NAME(part_of)(p->groups * p->column_blocks, 1,
                                      index / p->row_parts % p->column_parts, p->column_parts);
    const i64 first = CUT(p->depth_blocks[0], share, p->shares);
    j.scratch += thread * p->thread_step;
    j.filter += share * p->groups * c->target.channels * c->source.channels * c->taps;
    NAME(Block) b = NAME(block_at)(&j, units.first, 0, first), next = b;
    for (int is_last = 0; !is_last; b = next) {
        i64 unit = b.unit, phase = b.phase, following = b.index + 1;
        if (following == CUT(p->depth_blocks[phase], share + 1, p->shares)) {
            following = first;
            if (++phase == c->phase_count) phase = 0, unit++;
        }
        is_last = unit == units.first + units.count;
        if (!is_last) next = NAME(block_at)(&j, unit, phase, following);
        NAME(multiply_block)(&j, &b, is_last ? NULL : &next, rows, j.accumulate || b.index > first);
    }
    END_STREAM();
}

static void NAME(fill_image)(const void *job, i64 image, int thread) {
    const NAME(PackedJob) *j = job;
    const Planes *planes = &j->p->correlation.target;
    const i64 area = planes->plane.y * planes->plane.x;
    real *to = j->target + image * planes->image_step;
    if (!j->bias) memset(to, 0, planes->image_step * REAL_BYTES);
    for (i64 k = 0; j->bias && k * area < planes->image_step; k++)
        NAME(fill)(to + k * area, j->bias[k], area);
}

EXPORT void NAME(packed)(int threads, const Packed *p, real *source, real *target, real *filter,
                         real *scratch, const real *bias) {
    NAME(PackedJob) job = {p, source, target, filter, scratch, bias, 0, 0};
    const Correlation *c = &p->correlation;
    /* Each vector must then be one cache line, and be written once. */
    job.streams = VECTOR_BYTES == 64 && NAME(is_streamed)(target, c->images * c->target.image_step) &&
                  c->target.stride.y * c->target.stride.x == 1 && p->depth_blocks[0] == 1 &&
                  c->grid.y * c->grid.x % LANES == 0 && c->target.channels % 4 == 0;
    if (p->has_gaps) ub_parallel(threads, c->images, NAME(fill_image), &job);
    ub_parallel(threads, p->row_parts * p->column_parts, NAME(packed_task), &job);
}

/* Writes, or adds to, `shares` consecutive copies of the filter. */
EXPORT void NAME(packed_filter)(int threads, const Packed *p, real *source, real *target,
                                real *filter, real *scratch, int accumulate) {
    NAME(PackedJob) job = {p, source, target, filter, scratch, NULL, 1, accumulate};
    ub_parallel(threads, p->row_parts * p->column_parts * p->shares, NAME(packed_task), &job);
}
