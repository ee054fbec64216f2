/* Runs a formula over operands with any strides, and sums its values if asked to.
 *
 * The positions are numbered in one order, and go through in blocks. An operand that is not dense
 * over a block is first gathered into a buffer, so each formula is compiled as one plain loop. */

#define FORMULA_BLOCK (4096 / REAL_BYTES)
#define FORMULA_TASK (8 * FORMULA_BLOCK)
#define OUT_OF_LINE __attribute__((noinline)) /* For a shorter build. */

#if ONCE
typedef struct { i64 size, step; } OperandAxis;
/* The innermost axis is first. A mask holds bytes, which are read as 0 and 1. */
typedef struct { i64 ndim, is_mask; const OperandAxis *axes; } FormulaOperand;
/* The positions are (outer, rows, width), and the rows are summed and divided by `divisor`. Long
 * sums are cut into `parts`. `p` and `q` are the formula's constants. */
typedef struct {
    i64 operands, is_dense, outer, rows, width, parts;
    double divisor, p, q;
    FormulaOperand a, b, c;
} Evaluation;
#endif

/* Fills out[0..n), where n is at least LANES. */
typedef void (*NAME(Formula))(i64 n, const real *const *in, real p, real q, real *out, int streams);

typedef struct {
    const Evaluation *e;
    NAME(Formula) formula;
    real *out;
    double *partial_sums;
    const void *arrays[3];
} NAME(EvaluationJob);

/* It may write a vector too many. */
INLINE void NAME(gather_row)(real *restrict to, const void *array, i64 is_mask, i64 at, i64 step, i64 n) {
    const uint8_t *restrict flags = (const uint8_t *)array + at;
    const real *restrict values = (const real *)array + at;
    if (step == 0) {
        const vec same = ALL(is_mask ? *flags != 0 : *values);
        for (i64 i = 0; i < n; i += LANES) AT(to + i) = same;
    } else if (is_mask && step == 1) {
        for (i64 i = 0; i < n; i++) to[i] = flags[i] != 0;
    } else if (step == 1 && n >= LANES) {
        for (i64 i = 0; i + LANES < n; i += LANES) {
            vec v = AT(values + i);
            __asm__("" ::: "memory"); /* A call of memcpy would cost more than a short row does. */
            AT(to + i) = v;
        }
        AT(to + n - LANES) = AT(values + n - LANES);
    } else {
        for (i64 i = 0; i < n; i++) {
            to[i] = is_mask ? flags[i * step] != 0 : values[i * step];
            __asm__(""); /* Not worth vectorizing. */
        }
    }
}

/* The operand's values at n positions from `first` on: where they lie, or in the buffer. */
static OUT_OF_LINE const real *NAME(gather_operand)(const FormulaOperand *operand, const void *array,
                                                    i64 first, i64 n, real *buffer) {
    const OperandAxis *axes = operand->axes;
    const i64 last = operand->ndim - 1, size = axes[0].size, step = axes[0].step;
    i64 index[64], at = 0;
    for (i64 d = 0; d < last; d++) index[d] = first % axes[d].size, first /= axes[d].size;
    index[last] = first;
    for (i64 d = 1; d <= last; d++) at += index[d] * axes[d].step;
    if (!operand->is_mask && step == 1 && index[0] + n <= size && n >= LANES)
        return (const real *)array + at + index[0];
    AT(buffer) = ALL(1);
    for (i64 done = 0, from = index[0];; from = 0) {
        const i64 count = MIN(n - done, size - from);
        NAME(gather_row)(buffer + done, array, operand->is_mask, at + from * step, step, count);
        if ((done += count) == n) return buffer;
        for (i64 d = 1; at += axes[d].step, ++index[d] == axes[d].size; d++)
            at -= axes[d].size * axes[d].step, index[d] = 0;
    }
}

/* The formula's values at up to a block of positions. They are put in `out`, or in `spare` if
 * that is NULL. Without a formula they are the first operand's, wherever those lie. */
static OUT_OF_LINE const real *NAME(evaluate_block)(const NAME(EvaluationJob) *j, i64 first, i64 n,
                                                    real *out, real *spare, int streams) {
    _Alignas(64) real buffers[3][FORMULA_BLOCK + LANES];
    const FormulaOperand *operands[] = {&j->e->a, &j->e->b, &j->e->c};
    const real *in[3] = {buffers[0], buffers[1], buffers[2]};
    if (!j->formula) return NAME(gather_operand)(operands[0], j->arrays[0], first, n, spare);
    for (int i = 0; i < j->e->operands; i++)
        in[i] = NAME(gather_operand)(operands[i], j->arrays[i], first, n, buffers[i]);
    real *to = out && n >= LANES ? out : spare;
    j->formula(MAX(n, LANES), in, j->e->p, j->e->q, to, streams && n % LANES == 0);
    return to;
}

static void NAME(evaluate_task)(const void *job, i64 index, int thread) {
    const NAME(EvaluationJob) *j = job;
    _Alignas(64) real spare[FORMULA_BLOCK + LANES];
    const i64 size = j->e->width, end = MIN(size, (index + 1) * FORMULA_TASK);
    const int streams = NAME(is_streamed)(j->out, size);
    const i64 block = j->e->is_dense ? FORMULA_TASK : FORMULA_BLOCK; /* No buffer limits it. */
    for (i64 at = index * FORMULA_TASK; at < end; at += block) {
        const i64 n = MIN(block, end - at);
        const real *values = NAME(evaluate_block)(j, at, n, j->out + at, spare, streams);
        if (values != j->out + at) memcpy(j->out + at, values, n * REAL_BYTES);
    }
    if (streams) END_STREAM();
}

/* All sums are taken in double, in an order that depends on the shapes alone. */
#if ONCE
#define DOUBLES (VECTOR_BYTES / 8)
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));
#endif

INLINE Doubles NAME(as_doubles)(const real *from) {
    Doubles wide;
    UNROLL for (int i = 0; i < DOUBLES; i++) wide[i] = from[i];
    return wide;
}

INLINE double NAME(sum_of_block)(const real *values, i64 n) {
    Doubles sums[4] = {{0}};
    double rest = 0;
    i64 i = 0;
    for (; i + 4 * DOUBLES <= n; i += 4 * DOUBLES)
        UNROLL for (int k = 0; k < 4; k++) sums[k] += NAME(as_doubles)(values + i + k * DOUBLES);
    for (; i + DOUBLES <= n; i += DOUBLES) sums[0] += NAME(as_doubles)(values + i);
    for (; i < n; i++) rest += values[i];
    sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLL for (int half = DOUBLES / 2; half; half /= 2)
        UNROLL for (int k = 0; k < half; k++) sums[0][k] += sums[0][k + half];
    return sums[0][0] + rest;
}

INLINE void NAME(add_blocks)(const int count, double *sums, const real *const *blocks, i64 n) {
    i64 i = 0;
    for (; i + DOUBLES <= n; i += DOUBLES) {
        Doubles sum = NAME(as_doubles)(blocks[0] + i);
        UNROLL for (int k = 1; k < count; k++) sum += NAME(as_doubles)(blocks[k] + i);
        *(Doubles *)(sums + i) += sum;
    }
    for (; i < n; i++)
        UNROLL for (int k = 0; k < count; k++) sums[i] += blocks[k][i];
}

static OUT_OF_LINE void NAME(finish_sums)(const NAME(EvaluationJob) *j, i64 first,
                                          const double *sums, i64 n) {
    const double divisor = j->e->divisor;
    for (i64 i = 0; i < n; i++) j->out[first + i] = sums[i] / divisor;
}

/* A block holds several whole sums. */
static void NAME(short_sums_task)(const void *job, i64 index, int thread) {
    const NAME(EvaluationJob) *j = job;
    const i64 rows = j->e->rows, width = j->e->width, each = rows * width;
    const i64 first = index * (FORMULA_BLOCK / each), count = MIN(FORMULA_BLOCK / each, j->e->outer - first);
    _Alignas(64) real spare[FORMULA_BLOCK + LANES];
    _Alignas(64) double sums[FORMULA_BLOCK];
    const real *values = NAME(evaluate_block)(j, first * each, count * each, NULL, spare, 0);
    if (width == 1) {
        for (i64 k = 0; k < count; k++) sums[k] = NAME(sum_of_block)(values + k * rows, rows);
    } else {
        memset(sums, 0, count * width * sizeof *sums);
        for (i64 k = 0; k < count; k++)
            for (i64 row = 0; row < rows; row++, values += width)
                NAME(add_blocks)(1, sums + k * width, &values, width);
    }
    NAME(finish_sums)(j, first * width, sums, count * width);
}

/* One part of the rows, for a strip of the columns. Narrow rows go side by side in a block. */
static void NAME(long_sums_task)(const void *job, i64 index, int thread) {
    const NAME(EvaluationJob) *j = job;
    const i64 rows = j->e->rows, width = j->e->width, parts = j->e->parts;
    const i64 strips = CEIL_DIV(width, FORMULA_TASK), column = index % strips * FORMULA_TASK;
    const i64 part = index / strips % parts, k = index / strips / parts;
    const i64 columns = MIN(FORMULA_TASK, width - column), abreast = MAX(1, FORMULA_BLOCK / width);
    _Alignas(64) real spare[4][FORMULA_BLOCK + LANES];
    _Alignas(64) double sums[FORMULA_TASK];
    const i64 used = width == 1 ? 1 : abreast * columns, end = CUT(rows, part + 1, parts);
    memset(sums, 0, used * sizeof *sums);
    for (i64 row = CUT(rows, part, parts), stacked; row < end; row += stacked * abreast) {
        const i64 first = (k * rows + row) * width + column, count = MIN(abreast, end - row) * columns;
        stacked = width > 1 && row + 4 * abreast <= end ? 4 : 1; /* For fewer passes over the sums. */
        for (i64 done = 0; done < count; done += FORMULA_BLOCK) {
            const i64 n = MIN(FORMULA_BLOCK, count - done);
            const real *blocks[4] = {NULL};
            for (i64 i = 0; i < stacked; i++)
                blocks[i] = NAME(evaluate_block)(j, first + i * abreast * width + done, n, NULL, spare[i], 0);
            if (width == 1) sums[0] += NAME(sum_of_block)(blocks[0], n);
            else if (stacked == 4) NAME(add_blocks)(4, sums + done, blocks, n);
            else NAME(add_blocks)(1, sums + done, blocks, n);
        }
    }
    for (i64 i = used - 1; i >= columns; i--) sums[i - columns] += sums[i];
    if (parts > 1)
        memcpy(j->partial_sums + (k * parts + part) * width + column, sums, columns * sizeof *sums);
    else NAME(finish_sums)(j, k * width + column, sums, columns);
}

/* Adds the parts in pairs. */
static void NAME(join_parts)(const NAME(EvaluationJob) *j, i64 k) {
    const i64 width = j->e->width, parts = j->e->parts;
    double *sums = j->partial_sums + k * parts * width;
    for (i64 gap = 1; gap < parts; gap *= 2)
        for (i64 part = 0; part + gap < parts; part += 2 * gap) {
            double *restrict to = sums + part * width;
            const double *restrict from = sums + (part + gap) * width;
            for (i64 i = 0; i < width; i++) to[i] += from[i];
        }
    NAME(finish_sums)(j, k * width, sums, width);
}

static OUT_OF_LINE void NAME(evaluate)(int threads, const NAME(EvaluationJob) *job) {
    const Evaluation *e = job->e;
    const i64 each = e->rows * e->width, strips = CEIL_DIV(e->width, FORMULA_TASK);
    if (e->rows == 1) ub_parallel(threads, strips, NAME(evaluate_task), job);
    else if (each <= FORMULA_BLOCK)
        ub_parallel(threads, CEIL_DIV(e->outer, FORMULA_BLOCK / each), NAME(short_sums_task), job);
    else ub_parallel(threads, e->outer * e->parts * strips, NAME(long_sums_task), job);
    for (i64 k = 0; e->parts > 1 && k < e->outer; k++) NAME(join_parts)(job, k);
}

#define EVALUATION(name, formula)                                                                 \
    EXPORT void NAME(name)(int threads, const Evaluation *e, real *out, double *partial_sums,     \
                           const void *a, const void *b, const void *c) {                         \
        NAME(evaluate)(threads, &(NAME(EvaluationJob)){e, formula, out, partial_sums, {a, b, c}}); \
    }

/* A kernel of the vectors a, b and c and the constants p and q. The last vector of a block
 * overlaps the one before it. */
#define FORMULA(name, value)                                                                      \
    static void NAME(name##_formula)(i64 n, const real *const *in, real p, real q, real *out,     \
                                     int streams) {                                               \
        const real *as = in[0], *bs = in[1], *cs = in[2];                                         \
        for (i64 i = 0; i < n; i += LANES) {                                                      \
            if (__builtin_expect(i > n - LANES, 0)) {                                             \
                i = n - LANES;                                                                    \
                __asm__("" : "+r"(i)); /* These keep the compiler to one copy of the loop. */     \
            }                                                                                     \
            __asm__("" : "+r"(streams));                                                          \
            __attribute__((unused)) const vec a = AT(as + i), b = AT(bs + i), c = AT(cs + i);     \
            NAME(store)(streams, out + i, value);                                                 \
        }                                                                                         \
    }                                                                                             \
    EVALUATION(name, NAME(name##_formula))
