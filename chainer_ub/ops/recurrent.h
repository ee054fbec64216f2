/* One direction of one recurrent layer, through all its time steps. It needs matmul.h and lstm.h.
 *
 * A row is one sequence at one step. Each part owns some of the units, and packs their share of
 * the recurrent weights once. The threads meet after each step. */

#if ONCE
enum { LSTM_CELL, GRU_CELL, TANH_CELL, RELU_CELL };

/* A row of `gates`, or of their gradients, has slots of `padded` values, which is `units` in whole
 * cache lines. An LSTM's are i, f, a, o and the earlier c. A GRU's are r, z, the candidate, and the
 * candidate's recurrent term. The pitches are those of these rows, and of the states' rows. */
typedef struct {
    i64 cell, gate_count, units, padded, steps, parts, gates_pitch, gradients_pitch, state_pitch;
} Recurrence;

/* The rows of one step. */
typedef struct { i64 start, count; } StepRows;
#endif

/* Forward, `h` has the state that each row starts from, and a row's result goes to the row that
 * `next` names. Backward, `h` and `c` have each sequence's gradients so far, and `y` its output's. */
typedef struct {
    const Recurrence *p;
    const real *weights[4];
    real *gates, *gradients, *h, *c, *y, *packed;
    const real *earlier_h;
    const i64 *next;
    StepRows rows, later;
} NAME(RecurrentJob);

/* No two parts share a cache line. */
INLINE i64 NAME(first_unit)(const Recurrence *p, i64 part) {
    const i64 line = 64 / REAL_BYTES;
    return MIN(CUT(p->padded / line, part, p->parts) * line, WHOLE_VECTORS(p->units));
}

INLINE real *NAME(packed_weight)(const NAME(RecurrentJob) *j, i64 first, i64 end, i64 gate) {
    return j->packed + (first * j->p->gate_count + gate * (end - first)) * j->p->units;
}

INLINE i64 NAME(recurrent_slot)(const Recurrence *p, i64 gate) {
    return (p->cell == GRU_CELL && gate == 2 ? 3 : gate) * p->padded;
}

static void NAME(pack_recurrent_task)(const void *job, i64 part, int thread) {
    const NAME(RecurrentJob) *j = job;
    const i64 units = j->p->units;
    const i64 first = NAME(first_unit)(j->p, part), end = NAME(first_unit)(j->p, part + 1);
    for (i64 gate = 0; gate < j->p->gate_count; gate++) {
        NAME(Strided) w = {j->weights[gate], j->gradients ? units : 1, j->gradients ? 1 : units};
        NAME(pack_panels)(NAME(packed_weight)(j, first, end, gate), NAME(moved)(w, 0, first), units,
                          MIN(end, units) - first);
    }
}

/* C (+)= A B. Each piece of B stays in the first cache level, while the next is fetched. */
static void NAME(multiply_packed)(NAME(Strided) a, const real *b, NAME(Strided) c, int accumulates,
                                  i64 rows, i64 depth, i64 columns) {
    const i64 pieces = CEIL_DIV(depth, 512 / TILE_VECTORS);
    for (i64 j = 0; j < columns; j += TILE_COLUMNS)
        for (i64 piece = 0; piece < pieces; piece++) {
            const i64 d = CUT(depth, piece, pieces), width = MIN(TILE_COLUMNS, columns - j);
            NAME(Tile) t = {NAME(moved)(a, 0, d), {b, width, 1}, NAME(moved)(c, 0, j), {0},
                            CUT(depth, piece + 1, pieces) - d};
            if (accumulates || d) t.addend = t.c;
            b += t.depth * width;
            NAME(Ahead) ahead = NAME(ahead_of)((NAME(Strided)){b, 0, 1}, 1, t.depth * TILE_COLUMNS,
                                               rows * width * t.depth);
            NAME(sweep)(&t, rows, width, 0, 1, &ahead);
        }
}

#define SLOT(row, slot) AT(row + slot * padded + u)

static void NAME(recurrent_task)(const void *job, i64 part, int thread) {
    const NAME(RecurrentJob) j = *(const NAME(RecurrentJob) *)job;
    const Recurrence p = *j.p;
    const i64 first = NAME(first_unit)(&p, part), end = NAME(first_unit)(&p, part + 1);
    const i64 padded = p.padded;
    for (i64 gate = 0; gate < p.gate_count; gate++) {
        real *sums = j.gates + j.rows.start * p.gates_pitch + NAME(recurrent_slot)(&p, gate) + first;
        NAME(multiply_packed)((NAME(Strided)){j.h + j.rows.start * p.state_pitch, p.state_pitch, 1},
                              NAME(packed_weight)(&j, first, end, gate),
                              (NAME(Strided)){sums, p.gates_pitch, 1}, 1, j.rows.count, p.units,
                              end - first);
    }
    for (i64 sequence = 0; sequence < j.rows.count; sequence++) {
        const i64 row = j.rows.start + sequence;
        real *s = j.gates + row * p.gates_pitch, *next_h = j.h + j.next[row] * p.state_pitch;
        for (i64 u = first; u < end; u += LANES) {
            vec h;
            if (p.cell == LSTM_CELL) {
                const NAME(Gates) g =
                    NAME(opened)((NAME(Gates)){SLOT(s, 2), SLOT(s, 0), SLOT(s, 1), SLOT(s, 3)});
                vec c = SLOT(s, 4) = AT(j.c + sequence * p.state_pitch + u);
                SLOT(s, 0) = g.i, SLOT(s, 1) = g.f, SLOT(s, 2) = g.a, SLOT(s, 3) = g.o;
                h = NAME(lstm_of)(g, &c);
                AT(j.c + sequence * p.state_pitch + u) = c;
            } else if (p.cell == GRU_CELL) {
                const vec r = NAME(sigmoid_of)(SLOT(s, 0)), z = NAME(sigmoid_of)(SLOT(s, 1));
                const vec candidate = NAME(tanh_of)(SLOT(s, 2) + r * SLOT(s, 3));
                SLOT(s, 0) = r, SLOT(s, 1) = z, SLOT(s, 2) = candidate;
                h = (1 - z) * candidate + z * AT(j.h + row * p.state_pitch + u);
            } else {
                h = SLOT(s, 0);
                h = p.cell == TANH_CELL ? NAME(tanh_of)(h) : CHOOSE(vec, h <= 0, ZERO, h);
                SLOT(s, 0) = h;
            }
            AT(next_h + u) = h;
            NAME(store_part)(j.y + row * p.units + u, p.units - u, h);
        }
    }
}

/* Takes the later step's gradients through the recurrent weights, and then through this cell. */
static void NAME(recurrent_gradient_task)(const void *job, i64 part, int thread) {
    const NAME(RecurrentJob) j = *(const NAME(RecurrentJob) *)job;
    const Recurrence p = *j.p;
    const i64 first = NAME(first_unit)(&p, part), end = NAME(first_unit)(&p, part + 1);
    const i64 padded = p.padded;
    for (i64 gate = 0; gate < p.gate_count && j.later.count; gate++) {
        real *from = j.gradients + j.later.start * p.gradients_pitch + NAME(recurrent_slot)(&p, gate);
        NAME(multiply_packed)((NAME(Strided)){from, p.gradients_pitch, 1},
                              NAME(packed_weight)(&j, first, end, gate),
                              (NAME(Strided)){j.h + first, p.state_pitch, 1},
                              gate || p.cell == GRU_CELL, j.later.count, p.units, end - first);
    }
    for (i64 sequence = 0; sequence < j.rows.count; sequence++) {
        const i64 row = j.rows.start + sequence, state = sequence * p.state_pitch;
        const real *s = j.gates + row * p.gates_pitch;
        real *to = j.gradients + row * p.gradients_pitch;
        for (i64 u = first; u < end; u += LANES) {
            const vec gh = AT(j.h + state + u) + NAME(load_part)(j.y, row * p.units + u, p.units - u);
            if (p.cell == LSTM_CELL) {
                vec gc = AT(j.c + state + u);
                const NAME(Gates) g = NAME(lstm_gradient_of)(
                    (NAME(Gates)){SLOT(s, 2), SLOT(s, 0), SLOT(s, 1), SLOT(s, 3)}, SLOT(s, 4), gh, &gc);
                SLOT(to, 0) = g.i, SLOT(to, 1) = g.f, SLOT(to, 2) = g.a, SLOT(to, 3) = g.o;
                AT(j.c + state + u) = gc;
            } else if (p.cell == GRU_CELL) {
                const vec r = SLOT(s, 0), z = SLOT(s, 1), candidate = SLOT(s, 2);
                const vec h = AT(j.earlier_h + row * p.state_pitch + u);
                const vec inner = gh * (1 - z) * (1 - candidate * candidate);
                SLOT(to, 0) = inner * SLOT(s, 3) * (r * (1 - r));
                SLOT(to, 1) = gh * (h - candidate) * (z * (1 - z));
                SLOT(to, 2) = inner, SLOT(to, 3) = inner * r;
                AT(j.h + state + u) = gh * z;
            } else {
                const vec h = SLOT(s, 0);
                SLOT(to, 0) = gh * (p.cell == TANH_CELL ? 1 - h * h : CHOOSE(vec, h > 0, ZERO + 1, ZERO));
            }
        }
    }
}

#undef SLOT

/* `gates` comes with the inputs' terms and the biases. `steps` are in the order in which they run. */
EXPORT void NAME(recurrent)(int threads, const Recurrence *p, real *gates, real *h, real *c, real *y,
                            real *packed, const StepRows *steps, const i64 *next, const real *w0,
                            const real *w1, const real *w2, const real *w3) {
    NAME(RecurrentJob) job = {p, {w0, w1, w2, w3}, gates, NULL, h, c, y, packed, .next = next};
    ub_parallel(threads, p->parts, NAME(pack_recurrent_task), &job);
    for (i64 step = 0; step < p->steps; step++) {
        job.rows = steps[step];
        ub_parallel(threads, p->parts, NAME(recurrent_task), &job);
    }
}

EXPORT void NAME(recurrent_gradient)(int threads, const Recurrence *p, real *gates, real *gradients,
                                     real *gh, real *gc, real *gy, real *packed, const real *h,
                                     const StepRows *steps, const real *w0, const real *w1,
                                     const real *w2, const real *w3) {
    NAME(RecurrentJob) job = {p, {w0, w1, w2, w3}, gates, gradients, gh, gc, gy, packed, .earlier_h = h};
    ub_parallel(threads, p->parts, NAME(pack_recurrent_task), &job);
    for (i64 step = p->steps - 1; step >= -1; step--) {
        job.later = job.rows, job.rows = step < 0 ? (StepRows){0, 0} : steps[step];
        ub_parallel(threads, p->parts, NAME(recurrent_gradient_task), &job);
    }
}
