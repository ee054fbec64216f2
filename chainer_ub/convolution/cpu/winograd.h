/* The transforms of Winograd's F(4x4, 3x3), vectorized over channels.
 *
 * The points are 0, +-P, +-Q and infinity. 5/8 and 3/2 are exact in binary, and round far less
 * than the textbook's 1 and 2. */
#define P ((real)0.625)
#define Q ((real)1.5)
#define PP (P * P)
#define QQ (Q * Q)
/* The inverse Lagrange denominators. */
#define SCALE_0 (1 / (PP * QQ))
#define SCALE_P (1 / (2 * PP * (PP - QQ)))
#define SCALE_Q (1 / (2 * QQ * (QQ - PP)))

/* A task takes the channels of one cache line, and walks down strips of this many tiles. */
#define LINE (64 / REAL_BYTES)
#define VECTORS_PER_LINE (64 / VECTOR_BYTES)
#define STRIP 16

INLINE void NAME(input_to_points)(const vec *d, vec *t) {
    vec p_even = d[4] - QQ * d[2], p_odd = d[3] - QQ * d[1];
    vec q_even = d[4] - PP * d[2], q_odd = d[3] - PP * d[1];
    t[0] = d[4] - (PP + QQ) * d[2] + PP * QQ * d[0];
    t[1] = p_even + P * p_odd, t[2] = p_even - P * p_odd;
    t[3] = q_even + Q * q_odd, t[4] = q_even - Q * q_odd;
    t[5] = d[5] - (PP + QQ) * d[3] + PP * QQ * d[1];
}

INLINE void NAME(points_to_output)(const vec *m, vec *y) {
    vec p_even = m[1] + m[2], p_odd = m[1] - m[2], q_even = m[3] + m[4], q_odd = m[3] - m[4];
    y[0] = m[0] + p_even + q_even;
    y[1] = P * p_odd + Q * q_odd;
    y[2] = PP * p_even + QQ * q_even;
    y[3] = m[5] + PP * P * p_odd + QQ * Q * q_odd;
}

/* The adjoint of points_to_output. */
INLINE void NAME(output_to_points)(const vec *y, vec *m) {
    vec p_even = y[0] + PP * y[2], p_odd = y[1] + PP * y[3];
    vec q_even = y[0] + QQ * y[2], q_odd = y[1] + QQ * y[3];
    m[0] = y[0];
    m[1] = p_even + P * p_odd, m[2] = p_even - P * p_odd;
    m[3] = q_even + Q * q_odd, m[4] = q_even - Q * q_odd;
    m[5] = y[3];
}

INLINE void NAME(filter_to_points)(const vec *g, vec *u) {
    vec p_even = SCALE_P * (g[0] + PP * g[2]), q_even = SCALE_Q * (g[0] + QQ * g[2]);
    u[0] = SCALE_0 * g[0];
    u[1] = p_even + SCALE_P * P * g[1], u[2] = p_even - SCALE_P * P * g[1];
    u[3] = q_even + SCALE_Q * Q * g[1], u[4] = q_even - SCALE_Q * Q * g[1];
    u[5] = g[2];
}

/* The adjoint of filter_to_points. */
INLINE void NAME(points_to_filter)(const vec *u, vec *g) {
    vec p_even = SCALE_P * (u[1] + u[2]), q_even = SCALE_Q * (u[3] + u[4]);
    g[0] = SCALE_0 * u[0] + p_even + q_even;
    g[1] = SCALE_P * P * (u[1] - u[2]) + SCALE_Q * Q * (u[3] - u[4]);
    g[2] = u[5] + PP * p_even + QQ * q_even;
}

/* Applies `transform`, from `ins` values to `outs`, along both axes. IN and OUT are expressions
 * in `row` and `column`. */
#define BOTH_AXES(transform, ins, outs, IN, OUT)                               \
    do {                                                                       \
        vec half[ins][outs], from[ins], to[outs];                              \
        UNROLL for (int row = 0; row < ins; row++) {                           \
            UNROLL for (int column = 0; column < ins; column++) from[column] = IN; \
            NAME(transform)(from, half[row]);                                  \
        }                                                                      \
        UNROLL for (int column = 0; column < outs; column++) {                 \
            UNROLL for (int row = 0; row < ins; row++) from[row] = half[row][column]; \
            NAME(transform)(from, to);                                         \
            UNROLL for (int row = 0; row < outs; row++) OUT = to[row];         \
        }                                                                      \
    } while (0)
#define POINT(points, step) AT(points + (row * 6 + column) * step)

typedef struct { const Tiles *t; real *images, *points; const real *bias; } NAME(TileJob);

/* One task's channels and rows of tiles. */
typedef struct { real *planes, *points; i64 channel, channels, top, bottom; } NAME(Slab);

INLINE NAME(Slab) NAME(slab)(const NAME(TileJob) *j, i64 index) {
    const Tiles *t = j->t;
    i64 lines = CEIL_DIV(t->channels, LINE), channel = index % lines * LINE;
    i64 part = index / lines % t->row_parts, image = index / lines / t->row_parts;
    return (NAME(Slab)){j->images + (image * t->channels + channel) * t->plane.y * t->plane.x,
                        j->points + image * t->tiles.y * t->tiles.x * t->tile_step + channel,
                        channel,
                        MIN(LINE, t->channels - channel),
                        CUT(t->tiles.y, part, t->row_parts),
                        CUT(t->tiles.y, part + 1, t->row_parts)};
}

/* to[i] = the channels at (y, x + i) for i < n. May write a vector's length past them. */
static void NAME(gather_row)(vec *to, const NAME(TileJob) *j, const real *planes, i64 channels,
                             i64 y, i64 x, i64 n) {
    const Tiles *t = j->t;
    const i64 area = t->plane.y * t->plane.x;
    const real *end = j->images + t->images * t->channels * area;
    i64 first = MIN(n, MAX(0, -x)), last = MAX(first, MIN(n, t->plane.x - x));
    if (y < 0 || y >= t->plane.y) first = last = 0;
    for (i64 i = first; i < last; i += LANES) {
        const real *from = planes + y * t->plane.x + x + i;
        vec v[LANES];
        if (channels >= LANES && end - from >= (LANES - 1) * area + LANES) {
            UNROLL for (int c = 0; c < LANES; c++) v[c] = AT(from + c * area);
            NAME(transpose)(v);
            UNROLL for (int c = 0; c < LANES; c++) to[i + c] = v[c];
        } else {
            real part[LANES][LANES] = {{0}};
            for (int c = 0; c < MIN(channels, LANES); c++)
                NAME(copy_row)(part[c], from + c * area, MIN(LANES, last - i));
            UNROLL for (int c = 0; c < LANES; c++) v[c] = AT(part[c]);
            NAME(transpose)(v);
            UNROLL for (int c = 0; c < LANES; c++) to[i + c] = v[c];
        }
    }
    for (i64 i = 0; i < first; i++) to[i] = ZERO;
    for (i64 i = last; i < n; i++) to[i] = ZERO;
}

static void NAME(scatter_row)(real *to, i64 area, i64 channels, const vec *from, i64 n) {
    for (i64 next = 0; next < n; next += LANES) {
        i64 i = MAX(0, MIN(next, n - LANES));
        vec v[LANES];
        UNROLL for (int c = 0; c < LANES; c++) v[c] = from[i + c];
        NAME(transpose)(v);
        if (channels >= LANES && n >= LANES) {
            UNROLL for (int c = 0; c < LANES; c++) AT(to + c * area + i) = v[c];
        } else {
            real part[LANES][LANES];
            UNROLL for (int c = 0; c < LANES; c++) AT(part[c]) = v[c];
            for (int c = 0; c < MIN(channels, LANES); c++)
                NAME(copy_row)(to + c * area + i, part[c], MIN(n, LANES));
        }
    }
}

/* `side` is 6 for an input, whose tiles overlap, and 4 for an output's gradient. */
INLINE void NAME(images_to_points)(const NAME(TileJob) *j, i64 index, const int side) {
    const Tiles *t = j->t;
    const NAME(Slab) s = NAME(slab)(j, index);
    const i64 area = t->plane.y * t->plane.x, step = t->point_step;
    vec ring[VECTORS_PER_LINE][6][4 * STRIP + 2 + LANES];
    for (i64 left = 0; left < t->tiles.x; left += STRIP) {
        i64 tiles = MIN(STRIP, t->tiles.x - left);
        for (i64 y = s.top; y < s.bottom; y++)
            for (int v = 0; v * LANES < s.channels; v++) {
                vec *rows[6];
                for (int r = 0; r < side; r++) {
                    rows[r] = ring[v][(4 * y + r) % side];
                    if (y == s.top || r >= side - 4)
                        NAME(gather_row)(rows[r], j, s.planes + v * LANES * area,
                                         s.channels - v * LANES, 4 * y + r - t->pad.y,
                                         4 * left - t->pad.x, 4 * tiles + side - 4);
                }
                real *points = s.points + (y * t->tiles.x + left) * t->tile_step + v * LANES;
                for (i64 x = 0; x < 4 * tiles; x += 4, points += t->tile_step)
                    if (side == 6)
                        BOTH_AXES(input_to_points, 6, 6, rows[row][x + column], POINT(points, step));
                    else
                        BOTH_AXES(output_to_points, 4, 6, rows[row][x + column], POINT(points, step));
            }
    }
}

static void NAME(input_task)(const void *job, i64 index, int thread) {
    NAME(images_to_points)(job, index, 6);
}

static void NAME(gradient_task)(const void *job, i64 index, int thread) {
    NAME(images_to_points)(job, index, 4);
}

static void NAME(output_task)(const void *job, i64 index, int thread) {
    const NAME(TileJob) *j = job;
    const Tiles *t = j->t;
    const NAME(Slab) s = NAME(slab)(j, index);
    const i64 area = t->plane.y * t->plane.x, step = t->point_step;
    real bias[LINE] = {0};
    if (j->bias) NAME(copy_row)(bias, j->bias + s.channel, s.channels);
    vec rows[4][4 * STRIP];
    for (i64 y = s.top; y < s.bottom; y++)
        for (i64 left = 0; left < t->tiles.x; left += STRIP)
            for (i64 c = 0; c < s.channels; c += LANES) {
                i64 width = MIN(4 * STRIP, t->plane.x - 4 * left);
                const real *points = s.points + (y * t->tiles.x + left) * t->tile_step + c;
                for (i64 x = 0; x < width; x += 4, points += t->tile_step) {
                    vec tile[4][4];
                    BOTH_AXES(points_to_output, 6, 4, POINT(points, step), tile[row][column]);
                    UNROLL for (int i = 0; i < 16; i++)
                        rows[i / 4][x + i % 4] = tile[i / 4][i % 4] + AT(bias + c);
                }
                for (i64 r = 0; r < MIN(4, t->plane.y - 4 * y); r++)
                    NAME(scatter_row)(s.planes + c * area + (4 * y + r) * t->plane.x + 4 * left, area,
                                      s.channels - c, rows[r], width);
            }
}

INLINE void NAME(each_slab)(int threads, Task task, NAME(TileJob) job) {
    const Tiles *t = job.t;
    ub_parallel(threads, t->images * t->row_parts * CEIL_DIV(t->channels, LINE), task, &job);
}

EXPORT void NAME(transform_input)(int threads, const Tiles *t, real *images, real *points) {
    NAME(each_slab)(threads, NAME(input_task), (NAME(TileJob)){t, images, points, NULL});
}

EXPORT void NAME(transform_gradient)(int threads, const Tiles *t, real *images, real *points) {
    NAME(each_slab)(threads, NAME(gradient_task), (NAME(TileJob)){t, images, points, NULL});
}

EXPORT void NAME(restore_output)(int threads, const Tiles *t, real *images, real *points,
                                 const real *bias) {
    NAME(each_slab)(threads, NAME(output_task), (NAME(TileJob)){t, images, points, bias});
}

typedef struct { const FilterTiles *f; real *filter, *points; } NAME(FilterJob);

static void NAME(filter_task)(const void *job, i64 index, int thread) {
    const NAME(FilterJob) *j = job;
    const FilterTiles *f = j->f;
    const i64 step = f->point_step, first = f->flipped ? 8 : 0, direction = f->flipped ? -1 : 1;
    for (i64 channel = 0; channel < f->channels; channel += 4 * LINE) {
        const real *from = j->filter + (index * f->channels + channel) * 9 + first;
        i64 n = MIN(4 * LINE, f->channels - channel);
        real taps[9][4 * LINE];
        if (n % LANES) memset(taps, 0, sizeof taps);
        for (i64 c = 0; c < n; c++)
            UNROLL for (int tap = 0; tap < 9; tap++) taps[tap][c] = from[c * 9 + tap * direction];
        for (i64 c = 0; c < n; c += LANES) {
            real *points = j->points + index * f->row_step + channel + c;
            BOTH_AXES(filter_to_points, 3, 6, AT(taps[row * 3 + column] + c), POINT(points, step));
        }
    }
}

static void NAME(filter_gradient_task)(const void *job, i64 index, int thread) {
    const NAME(FilterJob) *j = job;
    const FilterTiles *f = j->f;
    const i64 step = f->point_step;
    for (i64 channel = 0; channel < f->channels; channel += LANES) {
        const real *points = j->points + index * f->row_step + channel;
        real taps[9][LANES], *to = j->filter + (index * f->channels + channel) * 9;
        BOTH_AXES(points_to_filter, 6, 3, POINT(points, step), AT(taps[row * 3 + column]));
        for (i64 c = 0; c < MIN(LANES, f->channels - channel); c++)
            UNROLL for (int tap = 0; tap < 9; tap++) to[c * 9 + tap] += taps[tap][c];
    }
}

EXPORT void NAME(transform_filter)(int threads, const FilterTiles *f, real *filter, real *points) {
    NAME(FilterJob) job = {f, filter, points};
    ub_parallel(threads, f->rows, NAME(filter_task), &job);
}

/* Adds to `filter`. */
EXPORT void NAME(restore_filter)(int threads, const FilterTiles *f, real *filter, real *points) {
    NAME(FilterJob) job = {f, filter, points};
    ub_parallel(threads, f->rows, NAME(filter_gradient_task), &job);
}
