/* Moving a lattice of one image plane to and from a dense buffer. */

/* Two overlapping moves of a fixed size: rows are too short to pay for a call to memcpy. */
#define MOVE_ENDS(size)                                                       \
    (memcpy(to, from, size),                                                  \
     memcpy((char *)to + bytes - size, (const char *)from + bytes - size, size))

INLINE void NAME(copy_row)(real *to, const real *from, i64 n) {
    i64 bytes = n * REAL_BYTES;
    if (n >= LANES) {
        for (i64 i = 0; i < n - LANES; i += LANES) AT(to + i) = AT(from + i);
        AT(to + n - LANES) = AT(from + n - LANES);
    } else if (VECTOR_BYTES > 32 && bytes >= 32) MOVE_ENDS(32);
    else if (VECTOR_BYTES > 16 && bytes >= 16) MOVE_ENDS(16);
    else if (bytes >= 8) MOVE_ENDS(8);
    else if (n > 0) *to = *from;
}

INLINE void NAME(add_row)(real *to, const real *from, i64 n) {
    if (n >= LANES) {
        vec last = AT(to + n - LANES) + AT(from + n - LANES);
        for (i64 i = 0; i < n - LANES; i += LANES) AT(to + i) += AT(from + i);
        AT(to + n - LANES) = last;
    } else {
        UNROLL for (int i = 0; i < LANES - 1; i++) if (i < n) to[i] += from[i];
    }
}

/* The second vector starts one element early, so that nothing past the row is read. */
#define EVERY_OTHER(i, s) (2 * i < LANES ? 2 * i : 2 * i + 1)

INLINE void NAME(copy_every_other)(real *to, const real *from, i64 n) {
    for (i64 next = 0; next < n; next += LANES) {
        i64 i = MIN(next, n - LANES);
        vec low = AT(from + 2 * i), high = AT(from + 2 * i + LANES - 1);
        AT(to + i) = SHUFFLE(low, high, EVERY_OTHER, 0);
    }
}

/* How many of origin, origin + stride, ... lie below `bound`. */
INLINE i64 NAME(count_below)(i64 bound, i64 origin, i64 stride) {
    if (bound <= origin) return 0;
    return stride == 1 ? bound - origin : CEIL_DIV(bound - origin, stride);
}

/* One of `parts` nearly equal parts of `total`, cut at multiples of `unit`. */
INLINE Range NAME(part_of)(i64 total, i64 unit, i64 index, i64 parts) {
    const i64 units = CEIL_DIV(total, unit), first = CUT(units, index, parts) * unit;
    return (Range){first, MIN(total, CUT(units, index + 1, parts) * unit) - first};
}

/* The part of a lattice inside its plane, and where it starts in the plane and in the buffer. */
typedef struct { i64 rows, columns, in_plane, in_buffer; } NAME(Inside);

INLINE NAME(Inside) NAME(clip)(const Lattice *l, i64 pitch) {
    i64 top = NAME(count_below)(0, l->origin.y, l->stride.y);
    i64 left = NAME(count_below)(0, l->origin.x, l->stride.x);
    i64 bottom = MIN(l->count.y, NAME(count_below)(l->plane.y, l->origin.y, l->stride.y));
    i64 right = MIN(l->count.x, NAME(count_below)(l->plane.x, l->origin.x, l->stride.x));
    if (bottom <= top || right <= left) return (NAME(Inside)){0, 0, 0, 0};
    i64 y = l->origin.y + top * l->stride.y, x = l->origin.x + left * l->stride.x;
    return (NAME(Inside)){bottom - top, right - left, y * l->plane.x + x, top * pitch + left};
}

static void NAME(read_lattice)(real *buffer, i64 pitch, const real *plane, const Lattice *l) {
    NAME(Inside) in = NAME(clip)(l, pitch);
    i64 n = in.columns, step = l->stride.x, row_step = l->stride.y * l->plane.x;
    if (in.rows * n < l->count.y * pitch) memset(buffer, 0, l->count.y * pitch * REAL_BYTES);
    real *to = buffer + in.in_buffer;
    const real *from = plane + in.in_plane;
    if (step == 1 && n == pitch && n == row_step) NAME(copy_row)(to, from, in.rows * n);
    else
        for (i64 r = 0; r < in.rows; r++, to += pitch, from += row_step)
            if (step == 1) NAME(copy_row)(to, from, n);
            else if (step == 2 && n >= LANES) NAME(copy_every_other)(to, from, n);
            else for (i64 i = 0; i < n; i++) to[i] = from[i * step];
}

INLINE void NAME(write_lattice)(real *plane, const Lattice *l, const real *buffer, i64 pitch,
                                const int add) {
    NAME(Inside) in = NAME(clip)(l, pitch);
    i64 n = in.columns, step = l->stride.x, row_step = l->stride.y * l->plane.x;
    if (step == 1 && n == pitch && n == row_step) n *= in.rows, in.rows = 1;
    real *to = plane + in.in_plane;
    const real *from = buffer + in.in_buffer;
    for (i64 r = 0; r < in.rows; r++, to += row_step, from += pitch)
        if (step == 1 && add) NAME(add_row)(to, from, n);
        else if (step == 1) NAME(copy_row)(to, from, n);
        else for (i64 i = 0; i < n; i++) to[i * step] = add ? to[i * step] + from[i] : from[i];
}
