/* Products of matrices that are already packed, which BLAS would pack again at each call.
 *
 * A matrix is stored as panels, `step` apart, of one vector's columns each: entry (row, column) is
 * at column / LANES * step + row * LANES + column % LANES. */
#define PANEL_ROWS 6
#define NARROW_ROWS 8 /* Of one vector, where six sums would wait for each other. */
#define PANEL_VECTORS (VECTOR_REGISTERS / 8)
/* A block of B stays in the first cache level, and one of A in the second. */
#define PANEL_DEPTH (VECTOR_BYTES * PANEL_VECTORS > 64 ? 128 : 256)
#define PANEL_ROW_BLOCK (768 / REAL_BYTES)

typedef struct { real *start; i64 step; } NAME(Panels);

/* C (+)= A B, or with `transposed` A' B. C has `rows` rows and `vectors` panels. */
typedef struct {
    NAME(Panels) a, b, c;
    i64 rows, vectors, depth, transposed, accumulate;
    Lines *lines; /* Fetched meanwhile: `pace` for each block of registers. */
    i64 pace;
} NAME(PanelProduct);

INLINE void NAME(register_block)(const int rows, const int vectors, const NAME(PanelProduct) *p,
                                 i64 row, const char *ahead) {
    const i64 b_step = p->b.step, c_step = p->c.step;
    const int transposed = p->transposed;
    const i64 a_step = transposed ? LANES : 1, a_jump = transposed ? 0 : p->a.step - LANES;
    const real *a[NARROW_ROWS], *b = p->b.start;
    real *c = p->c.start + row * LANES;
    vec sums[NARROW_ROWS][PANEL_VECTORS];
    if (p->pace) fetch_lines(p->lines, p->pace);
    UNROLL for (int r = 0; r < rows; r++) {
        const size_t own = row + r;
        a[r] = p->a.start + (transposed ? own / LANES * p->a.step + own % LANES : own * LANES);
        __asm__("" : "+r"(a[r])); /* Keeps the compiler from deriving it anew at each step. */
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[r][v] = ZERO;
            if (r * VECTOR_BYTES % 64 == 0) __builtin_prefetch(c + v * c_step + r * LANES, 1);
        }
    }
#define ADD_TERM(d)                                                                           \
    {                                                                                         \
        vec row_of_b[PANEL_VECTORS];                                                          \
        UNROLL for (int v = 0; v < vectors; v++) {                                            \
            row_of_b[v] = AT(b + v * b_step + d * LANES);                                     \
            IN_REGISTER(row_of_b[v]);                                                         \
        }                                                                                     \
        UNROLL for (int r = 0; r < rows; r++)                                                 \
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += a[r][at] * row_of_b[v];    \
        at += a_step;                                                                         \
    }
    i64 left = p->depth, at = 0;
    for (; rows > 1 && left >= LANES; left -= LANES, at += a_jump, ahead += 64) {
        UNROLL for (int v = 0; v < vectors; v++) FETCH(ahead + v * b_step * REAL_BYTES);
        _Pragma("GCC unroll 1") for (const real *end = b + LANES * LANES; b < end; b += 2 * LANES) {
            ADD_TERM(0)
            ADD_TERM(1)
        }
    }
    _Pragma("GCC unroll 1") for (size_t d = 1; left > 0; left--, b += LANES, d++) {
        ADD_TERM(0)
        if (rows == 1 && d % LANES == 0) at += a_jump;
    }
#undef ADD_TERM
    if (p->accumulate)
        UNROLL for (int v = 0; v < vectors; v++)
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] += AT(c + v * c_step + r * LANES);
    UNROLL for (int v = 0; v < vectors; v++)
        UNROLL for (int r = 0; r < rows; r++) AT(c + v * c_step + r * LANES) = sums[r][v];
}

/* Rows `row` to `end` against one block of B, while the next block is fetched in parts. */
INLINE void NAME(down_rows)(const int vectors, const NAME(PanelProduct) *p, i64 row, i64 end) {
    const char *next = (const char *)(p->b.start + vectors * p->b.step);
    const size_t parts = MAX(1, LANES * VECTOR_BYTES / 64), part_bytes = p->depth / LANES * 64;
    size_t part = 0;
#define BLOCKS(rows, condition)                          \
    for (; row + rows <= end && (condition); row += rows) \
    NAME(register_block)(rows, vectors, p, row, next + part++ % parts * part_bytes)
    BLOCKS(NARROW_ROWS, vectors == 1);
    BLOCKS(PANEL_ROWS, vectors > 1 && end - row != 8);
    BLOCKS(4, 1);
    BLOCKS(1, 1);
#undef BLOCKS
}

__attribute__((noinline)) static i64 NAME(across_panels)(const NAME(PanelProduct) *p, i64 row,
                                                         i64 end) {
#define TRY(k) \
    if (p->vectors >= k) return NAME(down_rows)(k, p, row, end), k;
    TRY(PANEL_VECTORS)
    TRY(2)
    TRY(1)
#undef TRY
    return 0;
}

static void NAME(multiply_panels)(const NAME(PanelProduct) *whole) {
    i64 rows = whole->rows, depth = whole->depth;
    if (rows > PANEL_ROW_BLOCK)
        rows = CEIL_DIV(rows, CEIL_DIV(rows, PANEL_ROW_BLOCK) * PANEL_ROWS) * PANEL_ROWS;
    if (depth > PANEL_DEPTH) depth = CEIL_DIV(depth, CEIL_DIV(depth, PANEL_DEPTH) * LANES) * LANES;
    for (i64 row = 0; row < whole->rows; row += rows)
        for (i64 d = 0; d < whole->depth; d += depth) {
            NAME(PanelProduct) p = *whole;
            p.a.start += p.transposed ? d * LANES : d / LANES * p.a.step;
            p.b.start += d * LANES;
            p.depth = MIN(depth, whole->depth - d);
            p.accumulate |= d > 0;
            while (p.vectors) {
                i64 done = NAME(across_panels)(&p, row, MIN(row + rows, p.rows));
                p.vectors -= done, p.b.start += done * p.b.step, p.c.start += done * p.c.step;
            }
        }
}
