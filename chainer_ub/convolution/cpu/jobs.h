/* What Python hands to the kernels. It reads these declarations, so keep them plain.
 * Sizes, steps and offsets count elements. */

typedef struct { i64 first, count; } Range;

/* The positions origin + (row, column) * stride of a plane. Those outside it read as zero. */
typedef struct { Pair plane, origin, stride, count; } Lattice;

/* NCHW images against columns laid out as [channel][tap][image][position], `pitch` apart. */
typedef struct {
    i64 images, channels, pitch;
    Pair plane, out, kernel, stride, pad, dilate;
} Columns;

/* NCHW images as lanes on a grid. A lane is one phase of one of a group's channels, and holds the
 * values at origin + phase + (row, column) * stride, or zero outside the plane. In the scratch
 * memory, from `start` on, each point is a matrix of tiles by lanes.
 *
 * Channels that fill whole vectors may leave the stride to `split` instead. Each phase is then a
 * part of the lanes that has all the channels, and is picked from rows that moved whole. */
typedef struct {
    i64 channels, image_step, weight_step, start, vector_step, point_step;
    Pair plane, origin, stride, phases, split;
} Side;

/* Packed, each point is a matrix of the source's lanes by the target's. `taps` has each phase's
 * indices into one kernel, or -1 for zero. For each point, `idle` has a bit for each part of
 * the split that is zero there. A kernel has `kernel` weights.
 *
 * A large filter is never packed whole. Each thread has `group_step` of memory for a chunk, of so
 * many lanes by so many vectors, which it transforms anew for every block of tiles. */
typedef struct {
    i64 kernel, group_weights, vector_step, point_step, group_step, chunk_lanes, chunk_vectors;
    const i64 *taps, *idle;
} Filter;

/* A tile is `tile` outputs and `points` points, and an image is a `grid` of them: one grid for each
 * pixel within `dilate`. A group's `count` tiles are cut into blocks, and the blocks into `shares`.
 * Each thread takes whole shares, unless `team` threads work on one block together, cutting each
 * product into `parts`. */
typedef struct {
    i64 images, groups, count, block, shares, team, parts, thread_step;
    Pair points, tile, grid, strip, dilate;
    Side source, target;
    Filter filter;
} Tiles;

typedef struct { i64 source, weight; } Tap;
typedef struct { Pair origin; i64 first_tap, taps; } Target;

/* A band of the source is packed, one padded plane per stride phase, so that each tap is a fixed
 * offset from the flat position in the grid. Channel counts are per group. */
typedef struct {
    i64 images, groups, band_rows, pitch, phase_step, channel_step, packed_size, thread_step;
    i64 source_channels, source_weight_step, target_channels, target_weight_step, group_weights;
    i64 shares, channel_parts, phase_count, target_count;
    Pair grid, halo, source_plane, source_stride, target_plane, target_stride;
    const Pair *phases;
    const Target *targets;
    const Tap *taps;
} Direct;

/* NCHW images, with so many channels a group, under a grid whose positions are `stride` apart. */
typedef struct { i64 channels, image_step; Pair plane, stride; } Planes;
typedef struct { Pair origin; i64 weight; } Shift;
typedef struct { Pair origin; i64 first_shift, taps; } Phase;

/* For each phase, the target at its origin from a grid position is the sum, over the phase's shifts,
 * of a weight times the source at the shift's origin. Only backward-data has several phases, one for
 * each pixel within a stride. A kernel has `taps` weights. */
typedef struct {
    i64 images, taps, phase_count;
    Pair grid;
    Planes source, target;
    const Phase *phases;
    const Shift *shifts;
} Correlation;

/* A product's rows are the target's channels. Its columns are all images' positions and its depth
 * the source's terms, or for the filter's gradient the other way round. Each phase has its own
 * count of `depth_blocks`. A thread takes a part of the rows, a part of all groups' column blocks,
 * and a share of the depth. Its scratch memory is some slabs and then a block's panels. Phases
 * without taps are left out, and the target then has gaps, which take the bias alone. */
typedef struct {
    Correlation correlation;
    i64 groups, is_transposed, has_gaps, column_blocks, row_parts, column_parts, shares;
    i64 rows_a_bias, slabs, slab_size, panel_step, thread_step;
    const i64 *depth_blocks;
} Packed;

/* From `start` on in a thread's scratch memory: `size` vectors, which show the planes from `corner`
 * on for the first band, and then two tables of places. */
typedef struct { i64 start; Pair size, corner; } Canvas;

/* A turn is `band_rows` rows of the grid, in one image and one vector of channels. */
typedef struct {
    Correlation correlation;
    i64 channels, band_rows, shares, thread_step;
    Canvas source, target;
} Depthwise;
