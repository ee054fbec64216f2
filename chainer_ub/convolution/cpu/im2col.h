/* im2col and its adjoint. A task is one channel of one image. */

typedef struct { const Columns *c; real *images, *columns; const real *bias; } NAME(ColumnJob);

INLINE void NAME(visit_taps)(const NAME(ColumnJob) *j, i64 index, const int fold) {
    const Columns *c = j->c;
    i64 image = index % c->images, channel = index / c->images, area = c->plane.y * c->plane.x;
    real *plane = j->images + (image * c->channels + channel) * area;
    real *column = j->columns + channel * c->kernel.y * c->kernel.x * c->pitch +
                   image * c->out.y * c->out.x;
    if (fold) NAME(fill)(plane, j->bias ? j->bias[channel] : 0, area);
    for (i64 y = 0; y < c->kernel.y; y++)
        for (i64 x = 0; x < c->kernel.x; x++, column += c->pitch) {
            Pair origin = {y * c->dilate.y - c->pad.y, x * c->dilate.x - c->pad.x};
            Lattice lattice = {c->plane, origin, c->stride, c->out};
            if (fold) NAME(write_lattice)(plane, &lattice, column, c->out.x, 1);
            else NAME(read_lattice)(column, c->out.x, plane, &lattice);
        }
}

static void NAME(unfold_task)(const void *job, i64 index, int thread) {
    NAME(visit_taps)(job, index, 0);
}

static void NAME(fold_task)(const void *job, i64 index, int thread) {
    NAME(visit_taps)(job, index, 1);
}

EXPORT void NAME(unfold)(int threads, const Columns *c, real *images, real *columns) {
    NAME(ColumnJob) job = {c, images, columns, NULL};
    ub_parallel(threads, c->images * c->channels, NAME(unfold_task), &job);
}

EXPORT void NAME(fold)(int threads, const Columns *c, real *images, real *columns,
                       const real *bias) {
    NAME(ColumnJob) job = {c, images, columns, bias};
    ub_parallel(threads, c->images * c->channels, NAME(fold_task), &job);
}
