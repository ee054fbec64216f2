/* The cache lines that the next piece of work will need. A loop that is busy with arithmetic
 * fetches them a few at a time: runs this short and many defeat the processor's own prefetching. */
#define MOST_LINES 6144

typedef struct { i64 count; const char *at[MOST_LINES]; } Lines;

/* `runs` runs of `bytes`, which start `step` bytes apart. What does not fit is left out. */
APART void note_lines(Lines *lines, const void *start, i64 runs, i64 bytes, i64 step) {
    if (bytes == step) bytes *= runs, runs = MIN(runs, 1);
    i64 count = lines->count;
    for (const char *run = start; runs > 0 && bytes > 0; runs--, run += step) {
        const i64 wanted = ((uintptr_t)run % 64 + bytes + 63) / 64;
        const i64 n = MIN(wanted, MOST_LINES - count);
        _Pragma("GCC unroll 1") for (i64 i = 0; i < n; i++) lines->at[count + i] = run + 64 * i;
        count += n;
    }
    lines->count = count;
}

/* `channels` planes of each image, between two places: an image and a position in its planes. */
APART void note_planes(Lines *lines, const void *start, i64 channels, i64 plane_bytes,
                       i64 image_bytes, const Pair places[2], i64 value_bytes) {
    for (i64 image = places[0].y; image <= places[1].y; image++) {
        const i64 from = image > places[0].y ? 0 : MAX(0, places[0].x * value_bytes);
        const i64 to = image < places[1].y ? plane_bytes : places[1].x * value_bytes;
        note_lines(lines, (const char *)start + image * image_bytes + from, channels,
                   MIN(to, plane_bytes) - from, plane_bytes);
    }
}

/* Takes up to `most` off the end, and says how many. They are then at `at + count`. */
INLINE i64 take_lines(Lines *lines, i64 most) {
    const i64 taken = MIN(most, lines->count);
    lines->count -= taken;
    return taken;
}

#define FETCH(line) __builtin_prefetch(line, 0, 2)

INLINE void fetch_lines(Lines *lines, i64 most) {
    _Pragma("GCC unroll 2") for (i64 i = take_lines(lines, most); i--;)
        FETCH(lines->at[lines->count + i]);
}
