/* Matrix products of operands with any strides. Steps count elements.
 *
 * A tile of C stays in registers while A's values are broadcast from where they lie. B is packed a
 * block at a time, just before its use, and the tiles meanwhile fetch what comes next. */

#if ONCE
#define TILE_ROWS 6
#define TILE_VECTORS (VECTOR_REGISTERS / 8)
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define WHOLE_VECTORS(count) (CEIL_DIV(count, LANES) * LANES)
#define TERMS_PER_FETCH (16 / TILE_VECTORS)
#define DOTS 8
#define FLIPPED(x) ((NAME(Strided)){x.start, x.column, x.row})

typedef struct { i64 row, column, outer, middle, inner; } Steps;

/* C = A B + addend, over three batch axes. C's and the addend's columns are adjacent.
 * `block_n` is a number of whole tiles. The tiles fetch B's next block, or else A's. */
typedef struct {
    i64 m, n, k, outer, middle, inner, m_parts, n_parts;
    i64 block_m, block_n, block_k, packs_a, packs_b, fetches_a, fetches_b, takes_dots, flips;
    Steps a, b, c, addend;
} Matmul;
#endif

typedef struct { const real *start; i64 row, column; } NAME(Strided);

/* Runs of `bytes`, `pitch` apart, to bring into the second cache level, `rate` lines at a time. */
typedef struct { uintptr_t at, end; i64 bytes, pitch, runs, rate; } NAME(Ahead);

/* The addend may be C itself, or null. */
typedef struct { NAME(Strided) a, b, c, addend; i64 depth; } NAME(Tile);

INLINE NAME(Strided) NAME(moved)(NAME(Strided) m, i64 row, i64 column) {
    if (m.start) m.start += row * m.row + column * m.column;
    return m;
}

/* Up to a vector's worth, and zeros for the rest or for a null array. */
INLINE vec NAME(load_part)(const real *from, i64 at, i64 count) {
    if (from && count >= LANES) return AT(from + at);
    real some[LANES] = {0};
    if (from && count > 0) memcpy(some, from + at, count * REAL_BYTES);
    return AT(some);
}

INLINE void NAME(store_part)(real *to, i64 count, vec value) {
    real some[LANES];
    AT(count >= LANES ? to : some) = value;
    if (count < LANES && count > 0) memcpy(to, some, count * REAL_BYTES);
}

/* Fetches this part of a matrix in the course of so many multiplications. */
static NAME(Ahead) NAME(ahead_of)(NAME(Strided) m, i64 rows, i64 columns, i64 multiplications) {
    if (m.column != 1) {
        if (m.row != 1) return (NAME(Ahead)){0};
        return NAME(ahead_of)(FLIPPED(m), columns, rows, multiplications);
    }
    const i64 bytes = columns * REAL_BYTES + 63, lines = rows * (bytes / 64 + 1);
    const i64 fetches = 1 + multiplications / (TERMS_PER_FETCH * TILE_ROWS * TILE_COLUMNS);
    const uintptr_t at = (uintptr_t)m.start;
    return (NAME(Ahead)){at, at + bytes, bytes, m.row * REAL_BYTES, rows, CEIL_DIV(lines, fetches)};
}

INLINE void NAME(fetch_some)(NAME(Ahead) *ahead) {
    uintptr_t at = ahead->at;
    _Pragma("GCC unroll 1") for (i64 left = ahead->rate; left; left--) {
        __builtin_prefetch((const void *)at, 0, 2);
        if ((at += 64) < ahead->end) continue;
        at = (ahead->end += ahead->pitch) - ahead->bytes;
        if (--ahead->runs <= 0) ahead->rate = 0, left = 1;
    }
    ahead->at = at;
}

/* Left to itself, the compiler moves a tile's sums between registers, and spills them. */
INLINE vec NAME(multiply_add)(vec sum, vec a, vec b) {
#if VECTOR_BYTES == 16 || defined(EMULATED)
    sum += a * b;
#elif REAL_BYTES == 4
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    __asm__ volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
}

INLINE void NAME(tile_of)(const int rows, const int vectors, const NAME(Tile) *t,
                          NAME(Ahead) *ahead) {
    const i64 a_row = t->a.row, a_step = t->a.column, b_step = t->b.row;
    const real *upper = t->a.start, *lower = upper + 3 * a_row, *b = t->b.start;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = ZERO;
#define TILE_TERM                                                                          \
    {                                                                                      \
        vec terms[TILE_VECTORS];                                                           \
        UNROLL for (int v = 0; v < vectors; v++) terms[v] = AT(b + v * LANES);             \
        UNROLL for (int r = 0; r < rows; r++) {                                            \
            const vec factor = (r < 3 ? upper : lower)[r % 3 * a_row] - ZERO;              \
            UNROLL for (int v = 0; v < vectors; v++)                                       \
                sums[r][v] = NAME(multiply_add)(sums[r][v], factor, terms[v]);             \
        }                                                                                  \
        upper += a_step, lower += a_step, b += b_step;                                     \
        __asm__("" : "+r"(upper), "+r"(lower), "+r"(b)); /* Or each use gets a pointer. */ \
    }
    i64 left = t->depth;
    if (rows > 2) {
        const real *c = t->c.start;
        for (int r = 0; left >= TERMS_PER_FETCH; left -= TERMS_PER_FETCH) {
            if (r < rows) {
                UNROLL for (int v = 0; v <= vectors * VECTOR_BYTES; v += 64)
                    __builtin_prefetch((const char *)c + MIN(v, vectors * VECTOR_BYTES - 1), 1);
                r++, c += t->c.row;
            }
            if (ahead->rate) NAME(fetch_some)(ahead);
            UNROLL for (int d = 0; d < TERMS_PER_FETCH; d++) TILE_TERM
        }
    }
    _Pragma("GCC unroll 1") for (; left; left--) TILE_TERM
#undef TILE_TERM
    const real *addend = t->addend.start;
    real *c = (real *)t->c.start;
    const i64 addend_row = t->addend.row, c_row = t->c.row;
    if (addend)
        UNROLL for (int r = 0; r < rows; r++, addend += addend_row)
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += AT(addend + v * LANES);
    UNROLL for (int r = 0; r < rows; r++, c += c_row)
        UNROLL for (int v = 0; v < vectors; v++) AT(c + v * LANES) = sums[r][v];
}

__attribute__((noinline)) static void NAME(tile)(int rows, int vectors, const NAME(Tile) *t,
                                                 NAME(Ahead) *ahead) {
#define TILES_OF(v)                                                   \
    if (v <= TILE_VECTORS && vectors == v) {                          \
        if (rows == TILE_ROWS) NAME(tile_of)(TILE_ROWS, v, t, ahead); \
        else if (rows == 4) NAME(tile_of)(4, v, t, ahead);            \
        else if (rows == 2) NAME(tile_of)(2, v, t, ahead);            \
        else NAME(tile_of)(1, v, t, ahead);                           \
        return;                                                       \
    }
    TILES_OF(4) TILES_OF(3) TILES_OF(2) TILES_OF(1)
#undef TILES_OF
}

INLINE int NAME(strip_height)(i64 left) {
    return left >= TILE_ROWS && left != 8 ? TILE_ROWS : left >= 4 ? 4 : left >= 2 ? 2 : 1;
}

/* Each strip of a tile's height is stored column by column. A's rows must be adjacent. */
static void NAME(pack_strips)(real *to, NAME(Strided) a, i64 rows, i64 depth) {
    for (i64 d = 0; d < depth; d++, a.start += a.column) {
        i64 r = 0;
        for (; r + TILE_ROWS <= rows && rows - r != 8; r += TILE_ROWS)
            memcpy(to + r * depth + d * TILE_ROWS, a.start + r, TILE_ROWS * REAL_BYTES);
        for (int height; r < rows; r += height) {
            height = NAME(strip_height)(rows - r);
            UNROLL for (int i = 0; i < 4; i++)
                if (i < height) to[r * depth + d * height + i] = a.start[r + i];
        }
    }
}

/* Each panel of a tile's width, or at the end of fewer whole vectors, is stored row by row. */
__attribute__((noinline)) static void NAME(pack_panels)(real *to, NAME(Strided) b, i64 depth,
                                                        i64 columns) {
    const i64 padded = WHOLE_VECTORS(columns);
    i64 done = 0;
    if (b.column == 1) {
        done = columns / TILE_COLUMNS * TILE_COLUMNS;
        for (i64 d = 0; d < depth; d++)
            for (i64 j = 0; j < done; j += TILE_COLUMNS)
                UNROLL for (int v = 0; v < TILE_COLUMNS; v += LANES)
                    AT(to + j * depth + d * TILE_COLUMNS + v) = AT(b.start + d * b.row + j + v);
    }
    for (i64 j = done; j < columns; j += LANES) {
        const i64 first = j / TILE_COLUMNS * TILE_COLUMNS, pitch = MIN(TILE_COLUMNS, padded - first);
        const i64 width = MIN(LANES, columns - j);
        const real *from = b.start + j * b.column;
        real *panel = to + first * depth + j - first;
        if (b.column == 1 && width == LANES)
            for (i64 d = 0; d < depth; d++) AT(panel + d * pitch) = AT(from + d * b.row);
        else if (b.row == 1 && depth >= LANES)
            for (i64 next = 0; next < depth; next += LANES) {
                const i64 d = MIN(next, depth - LANES);
                const real *column = from + d;
                real *row = panel + d * pitch;
                vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) {
                    square[i] = AT(column);
                    column += i + 1 < width ? b.column : 0;
                    __asm__("" : "+r"(column));
                }
                NAME(transpose)(square);
                UNROLL for (int i = 0; i < LANES; i++, row += pitch) AT(row) = square[i];
            }
        else {
            for (i64 d = 0; d < depth; d++) AT(panel + d * pitch) = ZERO;
            for (i64 i = 0; i < width; i++)
                _Pragma("GCC unroll 1") for (i64 d = 0; d < depth; d++)
                    panel[d * pitch + i] = from[d * b.row + i * b.column];
        }
    }
}

/* A tile that ends inside a vector. */
__attribute__((noinline)) static void NAME(ragged_tile)(int rows, i64 columns, NAME(Tile) t,
                                                        NAME(Ahead) *ahead) {
    real whole[TILE_ROWS * TILE_COLUMNS] __attribute__((aligned(64)));
    const NAME(Strided) c = t.c, addend = t.addend;
    t.c = (NAME(Strided)){whole, TILE_COLUMNS, 1}, t.addend.start = NULL;
    NAME(tile)(rows, CEIL_DIV(columns, LANES), &t, ahead);
    for (int r = 0; r < rows; r++) {
        real *sums = whole + r * TILE_COLUMNS;
        if (addend.start)
            for (i64 j = 0; j < columns; j++) sums[j] += addend.start[r * addend.row + j];
        memcpy((real *)c.start + r * c.row, sums, columns * REAL_BYTES);
    }
}

/* All the tiles of a block. Unless B is packed, its rows must be whole vectors. */
static void NAME(sweep)(const NAME(Tile) *block, i64 rows, i64 columns, int is_a_packed,
                        int is_b_packed, NAME(Ahead) *ahead) {
    NAME(Tile) t = *block;
    for (i64 r = 0, height; r < rows; r += height) {
        height = NAME(strip_height)(rows - r);
        t.a.start = block->a.start + r * (is_a_packed ? t.depth : t.a.row);
        if (is_a_packed) t.a.row = 1, t.a.column = height;
        for (i64 j = 0; j < columns; j += TILE_COLUMNS) {
            const i64 width = MIN(TILE_COLUMNS, columns - j);
            t.b.start = block->b.start + j * (is_b_packed ? t.depth : 1);
            if (is_b_packed) t.b.row = WHOLE_VECTORS(width);
            t.c.start = block->c.start + r * t.c.row + j;
            if (t.addend.start) t.addend.start = block->addend.start + r * t.addend.row + j;
            if (width % LANES) NAME(ragged_tile)(height, width, t, ahead);
            else NAME(tile)(height, width / LANES, &t, ahead);
        }
    }
}

static void NAME(multiply_blocks)(const Matmul *p, NAME(Tile) whole, i64 m, i64 n) {
    real strips[p->packs_a ? p->block_m * p->block_k : 1] __attribute__((aligned(64)));
    real panels[(p->packs_b ? p->block_n : LANES) * p->block_k] __attribute__((aligned(64)));
    NAME(Ahead) ahead = {0};
    for (i64 d = 0; d < p->k; d += p->block_k)
        for (i64 j = 0, columns; j < n; j += columns) {
            NAME(Tile) t = {.b = NAME(moved)(whole.b, d, j), .depth = MIN(p->block_k, p->k - d)};
            columns = MIN(p->block_n, n - j);
            const int packs_b = p->packs_b || columns < LANES;
            if (packs_b) NAME(pack_panels)(panels, t.b, t.depth, columns), t.b.start = panels;
            else columns -= columns % LANES;
            const i64 next_j = j + columns < n ? j + columns : 0, next_d = next_j ? d : d + t.depth;
            const i64 next_depth = MIN(p->block_k, p->k - next_d);
            if (p->fetches_b && next_depth)
                ahead = NAME(ahead_of)(NAME(moved)(whole.b, next_d, next_j), next_depth,
                                       MIN(p->block_n, n - next_j), m * columns * t.depth);
            for (i64 i = 0; i < m; i += p->block_m) {
                const i64 rows = MIN(p->block_m, m - i), next_i = i + rows < m ? i + rows : 0;
                t.a = NAME(moved)(whole.a, i, d);
                if (p->packs_a && (rows < m || !j)) NAME(pack_strips)(strips, t.a, rows, t.depth);
                if (p->packs_a) t.a.start = strips;
                if (p->fetches_a && (next_i || next_depth))
                    ahead = NAME(ahead_of)(NAME(moved)(whole.a, next_i, next_i ? d : next_d),
                                           MIN(p->block_m, m - next_i),
                                           next_i ? t.depth : next_depth, rows * columns * t.depth);
                t.c = NAME(moved)(whole.c, i, j);
                t.addend = d ? t.c : NAME(moved)(whole.addend, i, j);
                NAME(sweep)(&t, rows, columns, p->packs_a, packs_b, &ahead);
            }
        }
}

/* Computes C's transpose, so that A is packed, and a large B that runs along the sum is not. */
static void NAME(multiply_flipped)(const Matmul *p, NAME(Tile) whole, i64 m, i64 n) {
    const i64 padded = WHOLE_VECTORS(m), group = 3 * LANES;
    real panels[padded * p->block_k] __attribute__((aligned(64)));
    real sums[group * padded] __attribute__((aligned(64))), turned[padded * LANES];
    for (i64 d = 0; d < p->k; d += p->block_k) {
        const i64 depth = MIN(p->block_k, p->k - d);
        NAME(pack_panels)(panels, FLIPPED(NAME(moved)(whole.a, 0, d)), depth, m);
        for (i64 j = 0; j < n; j += group) {
            const i64 columns = MIN(group, n - j), next = MIN(group, n - j - columns);
            NAME(Ahead) ahead = {0};
            if (next)
                ahead = NAME(ahead_of)(NAME(moved)(whole.b, d, j + group), depth, next,
                                       padded * group * depth);
            const NAME(Tile) t = {FLIPPED(NAME(moved)(whole.b, d, j)), {panels, 0, 1},
                                  {sums, padded, 1}, {0}, depth};
            NAME(sweep)(&t, columns, padded, 0, 1, &ahead);
            for (i64 v = 0; v < columns; v += LANES) {
                const i64 width = MIN(LANES, columns - v);
                const NAME(Strided) addend = NAME(moved)(d ? whole.c : whole.addend, 0, j + v);
                real *c = (real *)whole.c.start + j + v;
                NAME(pack_panels)(turned, (NAME(Strided)){sums + v * padded, 1, padded}, m, width);
                for (i64 i = 0; i < m; i++, c += whole.c.row) {
                    const vec more = NAME(load_part)(addend.start, i * addend.row, width);
                    NAME(store_part)(c, width, AT(turned + i * LANES) + more);
                }
            }
        }
    }
}

/* Where C has very few rows or columns and both operands run along the sum, nothing is packed. */
static void NAME(multiply_by_dots)(NAME(Tile) t, i64 m, i64 n) {
    if (m > n) {
        t = (NAME(Tile)){FLIPPED(t.b), FLIPPED(t.a), FLIPPED(t.c), FLIPPED(t.addend), t.depth};
        NAME(multiply_by_dots)(t, n, m);
        return;
    }
    const i64 whole = t.depth / LANES * LANES;
    for (i64 j = 0; j < n; j += DOTS)
        for (i64 i = 0; i < m; i++) {
            const real *a = t.a.start + i * t.a.row, *b[DOTS];
            vec sums[DOTS];
            UNROLL for (int e = 0; e < DOTS; e++)
                sums[e] = ZERO, b[e] = t.b.start + MIN(j + e, n - 1) * t.b.column;
            for (i64 d = 0; d < whole; d += LANES)
                UNROLL for (int e = 0; e < DOTS; e++) sums[e] += AT(a + d) * AT(b[e] + d);
            real totals[DOTS];
            UNROLL for (int e = 0; e < DOTS; e++) totals[e] = NAME(total)(sums[e]);
            _Pragma("GCC unroll 1") for (i64 e = 0; e < MIN(DOTS, n - j); e++) {
                _Pragma("GCC unroll 1") for (i64 d = whole; d < t.depth; d++)
                    totals[e] += a[d] * b[e][d];
                if (t.addend.start) totals[e] += *NAME(moved)(t.addend, i, j + e).start;
                *(real *)NAME(moved)(t.c, i, j + e).start = totals[e];
            }
        }
}

typedef struct { const Matmul *p; const real *a, *b, *c, *addend; } NAME(MatmulJob);

static void NAME(matmul_task)(const void *job, i64 index, int thread) {
    const NAME(MatmulJob) *j = job;
    const Matmul *p = j->p;
    const i64 n_part = index % p->n_parts, m_part = index / p->n_parts % p->m_parts;
    index /= p->n_parts * p->m_parts;
    const i64 inner = index % p->inner, middle = index / p->inner % p->middle;
    const i64 outer = index / p->inner / p->middle, vectors = CEIL_DIV(p->n, LANES);
    const i64 row = CUT(p->m, m_part, p->m_parts), column = CUT(vectors, n_part, p->n_parts) * LANES;
    const i64 end = MIN(p->n, CUT(vectors, n_part + 1, p->n_parts) * LANES);
#define PART_OF(x, from_row, from_column)                                                     \
    NAME(moved)((NAME(Strided)){j->x + outer * p->x.outer + middle * p->x.middle +            \
                                    inner * p->x.inner, p->x.row, p->x.column}, from_row, from_column)
    NAME(Tile) whole = {PART_OF(a, row, 0), PART_OF(b, 0, column), PART_OF(c, row, column), {0},
                        p->k};
    if (j->addend) whole.addend = PART_OF(addend, row, column);
#undef PART_OF
    const i64 rows = CUT(p->m, m_part + 1, p->m_parts) - row;
    if (p->takes_dots) NAME(multiply_by_dots)(whole, rows, end - column);
    else if (p->flips) NAME(multiply_flipped)(p, whole, rows, end - column);
    else NAME(multiply_blocks)(p, whole, rows, end - column);
}

EXPORT void NAME(matmul)(int threads, const Matmul *p, const real *a, const real *b, real *c,
                         const real *addend) {
    NAME(MatmulJob) job = {p, a, b, c, addend};
    const i64 matrices = p->outer * p->middle * p->inner;
    ub_parallel(threads, matrices * p->m_parts * p->n_parts, NAME(matmul_task), &job);
}
