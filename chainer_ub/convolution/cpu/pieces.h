/* Vectors of consecutive grid positions, which run on from row to row and from image to image.
 *
 * In a plane such a vector lies in pieces, each one masked move. At stride 2 the masks span two
 * vectors. At larger strides every lane is a piece. Lanes outside the plane are in no piece. */

typedef struct {
    int count, is_whole;
    struct { i64 offset; uint32_t bits; } each[LANES];
} NAME(Pieces);

/* Grid columns `first` to `last` are inside the plane. */
typedef struct { const Planes *planes; Pair grid, origin, at; i64 image, first, last; } NAME(Walk);

static NAME(Walk) NAME(walk_from)(const Planes *p, Pair grid, Pair origin, i64 position) {
    const i64 row = position / grid.x;
    return (NAME(Walk)){p, grid, origin, {row % grid.y, position % grid.x}, row / grid.y,
                        NAME(count_below)(0, origin.x, p->stride.x),
                        NAME(count_below)(p->plane.x, origin.x, p->stride.x)};
}

INLINE void NAME(add_piece)(NAME(Pieces) *to, i64 offset, uint32_t bits) {
    if (to->count && to->each[to->count - 1].offset == offset) to->each[to->count - 1].bits |= bits;
    else to->each[to->count].offset = offset, to->each[to->count++].bits = bits;
}

/* The pieces of each vector of the next `count` positions. */
static void NAME(find_pieces)(NAME(Pieces) *to, NAME(Walk) w, i64 count) {
    const Planes *p = w.planes;
    const i64 step = p->stride.x;
    for (; count > 0; count -= LANES, to++) {
        to->count = 0;
        for (i64 lane = 0, run; lane < MIN(count, LANES); lane += run) {
            run = MIN(MIN(count, LANES) - lane, w.grid.x - w.at.x);
            const i64 y = w.origin.y + w.at.y * p->stride.y, shift = lane - w.at.x;
            const i64 first = MAX(w.at.x, w.first) + shift, last = MIN(w.at.x + run, w.last) + shift;
            const i64 offset = w.image * p->image_step + y * p->plane.x + w.origin.x - shift * step;
            if ((size_t)y < (size_t)p->plane.y && first < last) {
                if (step > 2)
                    for (i64 l = first; l < last; l++)
                        NAME(add_piece)(to, offset + l * (step - 1), 1u << l);
                else
                    NAME(add_piece)(to, offset, (FIRST_BITS(last * step) ^ FIRST_BITS(first * step)) &
                                                    (step == 2 ? 0x55555555 : -1));
            }
            if ((w.at.x += run) < w.grid.x) continue;
            w.at.x = 0;
            if (++w.at.y == w.grid.y) w.at.y = 0, w.image++;
        }
        to->is_whole = to->count == 1 && to->each[0].bits == FIRST_BITS(LANES);
    }
}

/* The same vector of `n` planes. */
INLINE void NAME(load_pieces)(const int n, vec *v, const real *const *planes, const NAME(Pieces) *p,
                              i64 step) {
    if (p->is_whole) {
        UNROLL for (int i = 0; i < n; i++) v[i] = AT(planes[i] + p->each[0].offset);
        return;
    }
    vec high[4];
    UNROLL for (int i = 0; i < n; i++) v[i] = high[i] = ZERO;
    for (int k = 0; k < p->count; k++) {
        const i64 offset = p->each[k].offset;
        const uint32_t bits = p->each[k].bits;
        UNROLL for (int i = 0; i < n; i++) v[i] = NAME(load_where)(bits, planes[i] + offset, v[i]);
        if (step == 2)
            UNROLL for (int i = 0; i < n; i++)
                high[i] = NAME(load_where)(bits >> LANES, planes[i] + offset + LANES, high[i]);
    }
    if (step == 2) UNROLL for (int i = 0; i < n; i++) v[i] = SHUFFLE(v[i], high[i], EVERY, 2);
}

/* The lines at both ends of the pieces, of `n` planes that are about to be written. */
INLINE void NAME(fetch_pieces)(i64 n, const real *planes, i64 area, const NAME(Pieces) *p) {
    if (!p->count) return;
    const real *first = planes + p->each[0].offset + __builtin_ctz(p->each[0].bits);
    const int end = p->count - 1;
    const real *last = planes + p->each[end].offset + 31 - __builtin_clz(p->each[end].bits);
    _Pragma("GCC unroll 1") for (i64 i = 0; i < n; i++)
        __builtin_prefetch(first + i * area, 1), __builtin_prefetch(last + i * area, 1);
}

#define TWICE(i, s) (s + i / 2)

/* Likewise, of planes that are `area` apart. */
static void NAME(store_pieces)(i64 n, const vec *v, real *planes, i64 area, const NAME(Pieces) *p,
                               i64 step) {
    for (int k = 0; k < p->count; k++) {
        const uint32_t low = p->each[k].bits & FIRST_BITS(LANES), high = p->each[k].bits >> LANES;
        real *to = planes + p->each[k].offset;
        if (step != 2) {
            for (i64 i = 0; i < n; i++) NAME(store_where)(low, to + i * area, v[i]);
            continue;
        }
        for (i64 i = 0; low && i < n; i++)
            NAME(store_where)(low, to + i * area, SHUFFLE(v[i], v[i], TWICE, 0));
        for (i64 i = 0; high && i < n; i++)
            NAME(store_where)(high, to + i * area + LANES, SHUFFLE(v[i], v[i], TWICE, LANES / 2));
    }
}
