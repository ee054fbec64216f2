/* Copies between strided arrays, and rows that are taken or added by their numbers. */

#if ONCE
/* An axis, with its step in each array, in values. */
typedef struct { i64 size, target, source; } Stride;
/* A block is at most `most.y` rows by `most.x` columns. The `outer` axes count the blocks, and the
 * first two of them are the cuts of the columns and of the rows. */
typedef struct { i64 blocks, per_task, axes; Pair most; Stride row, column; const Stride *outer; } Copy;
/* `outer` tables of `rows` by `width`, and `count` row numbers. A negative one names no row. */
typedef struct { i64 outer, rows, width, count, parts; } Rows;
#define MOST_AXES 66
#define ZIP(i, half) (i % 2 * LANES + half * LANES / 2 + i / 2)
#define UNZIP(i, first) (2 * i + first)
#endif

typedef struct { const Copy *c; real *to; const real *from; } NAME(CopyJob);

/* In these, the last vector of a run overlaps the one before it. */
#define EACH_OVERLAPPING(i, n) \
    for (i64 next_##i = 0, i; i = MIN(next_##i, (n) - LANES), next_##i < (n); next_##i += LANES)

static void NAME(copy_block)(const Copy *c, real *to, const real *from, i64 rows, i64 columns) {
    Stride row = c->row, column = c->column;
    const int is_transposed = column.target == 1 && row.source == 1;
    if (column.target == 1 && column.source == 1 && columns >= LANES) {
        for (; rows--; to += row.target, from += row.source)
            EACH_OVERLAPPING(x, columns) AT(to + x) = AT(from + x);
    } else if (column.target == 1 && column.source == 0 && columns >= LANES) {
        for (; rows--; to += row.target, from += row.source) {
            const vec first = {*from}, value = SHUFFLE(first, first, EVERY, 0);
            EACH_OVERLAPPING(x, columns) AT(to + x) = value;
        }
    } else if (is_transposed && rows >= LANES && columns >= LANES) {
        EACH_OVERLAPPING(y, rows) EACH_OVERLAPPING(x, columns) {
            vec v[LANES];
            UNROLL for (int i = 0; i < LANES; i++) v[i] = AT(from + (x + i) * column.source + y);
            NAME(transpose)(v);
            UNROLL for (int i = 0; i < LANES; i++) AT(to + (y + i) * row.target + x) = v[i];
        }
    } else if (is_transposed && rows >= LANES && columns == 2 && row.target == 2) {
        EACH_OVERLAPPING(y, rows) {
            const vec a = AT(from + y), b = AT(from + column.source + y);
            AT(to + 2 * y) = SHUFFLE(a, b, ZIP, 0), AT(to + 2 * y + LANES) = SHUFFLE(a, b, ZIP, 1);
        }
    } else if (is_transposed && columns >= LANES && rows == 2 && column.source == 2) {
        EACH_OVERLAPPING(x, columns) {
            const vec a = AT(from + 2 * x), b = AT(from + 2 * x + LANES);
            AT(to + x) = SHUFFLE(a, b, UNZIP, 0), AT(to + row.target + x) = SHUFFLE(a, b, UNZIP, 1);
        }
    } else {
        row.size = rows, column.size = columns;
        if (columns < MIN(rows, 8)) {
            const Stride longer = row;
            row = column, column = longer;
        }
        for (; row.size--; to += row.target, from += row.source)
            _Pragma("GCC unroll 2") for (i64 x = 0; x < column.size; x++)
                memcpy(to + x * column.target, from + x * column.source, REAL_BYTES);
    }
}

static void NAME(copy_task)(const void *job, i64 task, int thread) {
    const NAME(CopyJob) *j = job;
    const Copy *c = j->c;
    const Stride *outer = c->outer;
    i64 index[MOST_AXES], to = 0, from = 0, first = task * c->per_task;
    for (i64 a = 0, rest = first; a < c->axes; rest /= outer[a++].size) {
        index[a] = rest % outer[a].size;
        to += index[a] * outer[a].target, from += index[a] * outer[a].source;
    }
    for (i64 left = MIN(c->per_task, c->blocks - first); left--;) {
        NAME(copy_block)(c, j->to + to, j->from + from,
                         MIN(c->most.y, c->row.size - index[1] * c->most.y),
                         MIN(c->most.x, c->column.size - index[0] * c->most.x));
        for (i64 a = 0; a < c->axes; index[a++] = 0) {
            to += outer[a].target, from += outer[a].source;
            if (++index[a] < outer[a].size) break;
            to -= outer[a].size * outer[a].target, from -= outer[a].size * outer[a].source;
        }
    }
}

EXPORT void NAME(copy)(int threads, const Copy *c, real *to, const real *from) {
    NAME(CopyJob) job = {c, to, from};
    ub_parallel(threads, CEIL_DIV(c->blocks, c->per_task), NAME(copy_task), &job);
}

typedef struct { Rows r; real *out; const real *in, *start; const i64 *numbers; } NAME(RowsJob);

static void NAME(take_rows_task)(const void *job, i64 part, int thread) {
    const NAME(RowsJob) j = *(const NAME(RowsJob) *)job;
    const i64 width = j.r.width, end = CUT(j.r.count, part + 1, j.r.parts);
    for (i64 i = CUT(j.r.count, part, j.r.parts); i < end; i++) {
        if (j.numbers[i] < 0) memset(j.out + i * width, 0, width * REAL_BYTES);
        else memcpy(j.out + i * width, j.in + j.numbers[i] * width, width * REAL_BYTES);
    }
}

/* A task owns some rows of one table, so each sum is taken in the order of the numbers. */
static void NAME(add_rows_task)(const void *job, i64 task, int thread) {
    const NAME(RowsJob) j = *(const NAME(RowsJob) *)job;
    const i64 table = task / j.r.parts, part = task % j.r.parts, width = j.r.width;
    const i64 first = CUT(j.r.rows, part, j.r.parts), end = CUT(j.r.rows, part + 1, j.r.parts);
    const i64 at = (table * j.r.rows + first) * width, bytes = (end - first) * width * REAL_BYTES;
    if (!j.start) memset(j.out + at, 0, bytes);
    else if (j.start != j.out) memcpy(j.out + at, j.start + at, bytes);
    const real *from = j.in + table * j.r.count * width;
    for (i64 i = 0; i < j.r.count; i++, from += width) {
        if (j.numbers[i] < first || j.numbers[i] >= end) continue;
        real *to = j.out + at + (j.numbers[i] - first) * width;
        i64 x = 0;
        for (; x + LANES <= width; x += LANES) AT(to + x) += AT(from + x);
        for (; x < width; x++) to[x] += from[x];
    }
}

EXPORT void NAME(take_rows)(int threads, const Rows *r, real *out, const real *table,
                            const i64 *numbers) {
    NAME(RowsJob) job = {*r, out, table, NULL, numbers};
    ub_parallel(threads, r->parts, NAME(take_rows_task), &job);
}

EXPORT void NAME(add_rows)(int threads, const Rows *r, real *out, const real *rows,
                           const i64 *numbers, const real *start) {
    NAME(RowsJob) job = {*r, out, rows, start, numbers};
    ub_parallel(threads, r->outer * r->parts, NAME(add_rows_task), &job);
}
