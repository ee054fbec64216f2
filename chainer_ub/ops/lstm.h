/* The LSTM cell. Its gates are a, i, f and o: c' = tanh(a) s(i) + s(f) c and h = s(o) tanh(c'). */

#if ONCE
#define CELL_RUN 4096
/* The input is (groups, 4, length). With a length of one, the gates are interleaved. */
typedef struct { i64 groups, length; } Cells;
#endif

typedef struct { vec a, i, f, o; } NAME(Gates);

INLINE NAME(Gates) NAME(opened)(NAME(Gates) g) {
    return (NAME(Gates)){NAME(tanh_of)(g.a), NAME(sigmoid_of)(g.i), NAME(sigmoid_of)(g.f),
                         NAME(sigmoid_of)(g.o)};
}

/* Of opened gates. Moves `c` on, and gives h. */
INLINE vec NAME(lstm_of)(NAME(Gates) g, vec *c) {
    *c = g.a * g.i + g.f * *c;
    return g.o * NAME(tanh_of)(*c);
}

/* Of opened gates and the earlier `c`. Moves `gc` back, and gives the gates' inputs' gradients. */
INLINE NAME(Gates) NAME(lstm_gradient_of)(NAME(Gates) g, vec c, vec gh, vec *gc) {
    const vec squashed = NAME(tanh_of)(g.a * g.i + g.f * c);
    const vec whole = gh * g.o * (1 - squashed * squashed) + *gc;
    *gc = whole * g.f;
    return (NAME(Gates)){whole * g.i * (1 - g.a * g.a), whole * g.a * (g.i * (1 - g.i)),
                         whole * c * (g.f * (1 - g.f)), gh * squashed * (g.o * (1 - g.o))};
}

#define DEALT(i, s) (2 * i + s)
#define RIFFLED(i, s) (i / 2 + s * LANES / 2 + i % 2 * LANES)

INLINE NAME(Gates) NAME(dealt)(NAME(Gates) g) {
    return (NAME(Gates)){SHUFFLE(g.a, g.i, DEALT, 0), SHUFFLE(g.f, g.o, DEALT, 0),
                         SHUFFLE(g.a, g.i, DEALT, 1), SHUFFLE(g.f, g.o, DEALT, 1)};
}

INLINE NAME(Gates) NAME(riffled)(NAME(Gates) g) {
    return (NAME(Gates)){SHUFFLE(g.a, g.f, RIFFLED, 0), SHUFFLE(g.a, g.f, RIFFLED, 1),
                         SHUFFLE(g.i, g.o, RIFFLED, 0), SHUFFLE(g.i, g.o, RIFFLED, 1)};
}

/* Forward fills `next_c` and `h`. Backward, which has `gx`, puts c's gradient in `next_c`. */
typedef struct { Cells p; const real *c, *x, *gc, *gh; real *next_c, *h, *gx; } NAME(CellJob);

static void NAME(lstm_task)(const void *job, i64 index, int thread) {
    const NAME(CellJob) j = *(const NAME(CellJob) *)job;
    const i64 length = j.p.length, end = MIN(j.p.groups * length, (index + 1) * CELL_RUN);
    const int is_interleaved = length == 1;
    for (i64 at = index * CELL_RUN, count; at < end; at += count) {
        const i64 within = is_interleaved ? 0 : at % length, first = 4 * (at - within) + within;
        count = MIN(MIN(LANES, end - at), is_interleaved ? LANES : length - within);
        const i64 apart = is_interleaved ? LANES : length;
#define COUNT_OF(gate) (is_interleaved ? 4 * count - gate * LANES : count)
#define GATE(gate) NAME(load_part)(j.x, first + gate * apart, COUNT_OF(gate))
        NAME(Gates) g = {GATE(0), GATE(1), GATE(2), GATE(3)};
#undef GATE
        g = NAME(opened)(is_interleaved ? NAME(dealt)(NAME(dealt)(g)) : g);
        vec c = NAME(load_part)(j.c, at, count);
        if (j.gx) {
            vec gc = NAME(load_part)(j.gc, at, count);
            g = NAME(lstm_gradient_of)(g, c, NAME(load_part)(j.gh, at, count), &gc);
            if (is_interleaved) g = NAME(riffled)(NAME(riffled)(g));
#define GATE(gate, value) NAME(store_part)(j.gx + first + gate * apart, COUNT_OF(gate), value)
            GATE(0, g.a), GATE(1, g.i), GATE(2, g.f), GATE(3, g.o);
#undef GATE
#undef COUNT_OF
            c = gc;
        } else
            NAME(store_part)(j.h + at, count, NAME(lstm_of)(g, &c));
        NAME(store_part)(j.next_c + at, count, c);
    }
}

EXPORT void NAME(lstm)(int threads, const Cells *p, const real *c, const real *x, const real *gc,
                       const real *gh, real *next_c, real *h, real *gx) {
    NAME(CellJob) job = {*p, c, x, gc, gh, next_c, h, gx};
    ub_parallel(threads, CEIL_DIV(p->groups * p->length, CELL_RUN), NAME(lstm_task), &job);
}
