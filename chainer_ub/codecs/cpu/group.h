/* Codes one group, which stays in the nearest cache meanwhile. The codecs work in whole blocks, so
   a group that ends inside one goes through buffers. */

/* No body is longer, even with its last block filled up. */
enum { MOST_BYTES = 2 * MOST_VALUES + BLOCK };
/* Below this peak, as bits, no codec's rounding can overflow. */
enum { SAFE_PEAK = (127 + 100) << 23 };

INLINE int is_sparse(const Frame *frame) { return frame->kind == THRESHOLD || frame->kind == ADAPTIVE; }

/* For the codecs that are not sparse. Returns 0 if the body is malformed. */
static int unpack(const Frame *frame, const u8 *body, int bytes, const Group *group, Sink sink) {
    switch (frame->kind) {
    case EXACT:
        for (i64 i = 0; i < group->size; i += WIDTH) {
            Floats values;
            memcpy(&values, body + 4 * i, sizeof values);
            put(sink, i, values);
        }
        break;
    case FP16: unpack_fp16(body, *group, sink); break;
    case BF16: unpack_bf16(body, *group, sink); break;
    case INT8: unpack_integers(body, *group, 127, sink); break;
    case INT4: unpack_integers(body, *group, 7, sink); break;
    case ONEBIT: unpack_onebit(body, *group, sink); break;
    case ROTATED: unpack_rotated(body, *group, sink); break;
    case INCEPTIONN: return unpack_bounded(frame, body, bytes, *group, sink);
    }
    return 1;
}

/* Returns the length of the body, which is `bytes` unless the codec's bodies vary. `error` is null,
   or is `v` and gets what was lost. */
INLINE int pack(const Frame *frame, const float *v, const Group *group, Survey *survey, int bytes, u8 *out, float *error) {
    switch (frame->kind) {
    case INT8: pack_integers(v, *group, 127, out, error); return bytes;
    case INT4: pack_integers(v, *group, 7, out, error); return bytes;
    case INCEPTIONN: return pack_bounded(frame, v, *group, out, error);
    case EXACT: memcpy(out, v, 4 * whole_blocks(group->size)); break;
    case FP16: pack_fp16(v, *group, out); break;
    case BF16: pack_bf16(v, *group, out); break;
    case ONEBIT: pack_onebit(v, *group, out); break;
    case ROTATED: pack_rotated(v, *group, out); break;
    case THRESHOLD: bytes = pack_threshold(frame, v, *group, out); break;
    case ADAPTIVE: bytes = pack_adaptive(frame, v, *group, survey, out); break;
    }
    if (error && is_sparse(frame)) add_sparse(frame, out, bytes, group->size, -1, 1, error);
    else if (error) unpack(frame, out, bytes, group, (Sink){error, -1, 1});
    return bytes;
}

/* The bits of the peak of x + residual, for whole blocks. The sum goes to `sum`, unless that is null. */
INLINE int add_blocks(const float *x, const float *residual, i64 size, float *sum) {
    Ints peaks[2] = {{0}};
    for (i64 i = 0; i < size; i += BLOCK)
        EACH_VECTOR(j) peaks[j % 2] = larger(peaks[j % 2], (Ints)add_at(x, residual, i + WIDTH * j, sum) & SIZE_BITS);
    return largest_lane(larger(peaks[0], peaks[1]));
}

/* The same, for a size that ends inside a block. */
static int add_into_buffer(const float *x, const float *residual, i64 size, float *buffer) {
    i64 whole = size / BLOCK * BLOCK;
    float *last = buffer + whole;
    EACH_VECTOR(j) INTS(last + WIDTH * j) = ALL(0);
    for (i64 i = whole; i < size; i++) buffer[i] = residual ? x[i] + residual[i] : x[i];
    int peak = add_blocks(x, residual, whole, buffer), last_peak = add_blocks(last, 0, BLOCK, 0);
    return peak > last_peak ? peak : last_peak;
}

/* Returns the length of the body, of at most `bytes`. If x is the residual itself, it counts once. */
INLINE int encode_group(const Frame *frame, const float *x, float *residual, Group *group, int bytes, u8 *out) {
    float buffer[MOST_VALUES] ALIGNED;
    u8 body[MOST_BYTES] ALIGNED;
    i64 size = group->size, is_ragged = size % BLOCK;
    const float *added = residual == x ? 0 : residual;
    float *own = residual && !is_ragged ? residual : buffer;
    Survey survey ALIGNED;
    int peak, surveys = frame->kind == ADAPTIVE && !is_ragged;
    if (surveys) peak = added ? take_survey(x, added, *group, residual, &survey) : take_survey(x, 0, *group, 0, &survey);
    else if (is_ragged) peak = add_into_buffer(x, added, size, buffer);
    else peak = added ? add_blocks(x, added, size, residual) : add_blocks(x, 0, size, 0);
    survey.is_taken = surveys && peak < INFINITE;
    const float *v = is_ragged || residual ? own : x;
    if (!set_unit(group, peak) && !is_elementwise(frame)) v = memset(own, 0, 4 * whole_blocks(size));
    bytes = pack(frame, v, group, &survey, bytes, is_ragged ? body : out, residual ? own : 0);
    if (is_ragged) memcpy(out, body, bytes);
    if (is_ragged && residual) memcpy(residual, buffer, 4 * size);
    if (residual && peak >= SAFE_PEAK)
        for (i64 i = 0; i < size; i++) residual[i] = finite_or_zero(residual[i]);
    return bytes;
}

/* Returns 0 if the body is malformed. */
INLINE int decode_group(const Frame *frame, const u8 *in, int bytes, const Group *group, Sink sink) {
    i64 size = group->size;
    if (is_sparse(frame)) return add_sparse(frame, in, bytes, size, sink.scale, sink.accumulate, sink.values);
    if (size % BLOCK == 0) return unpack(frame, in, bytes, group, sink);
    float buffer[MOST_VALUES] ALIGNED;
    u8 body[MOST_BYTES] ALIGNED;
    memcpy(body, in, bytes);
    memset(body + bytes, 0, 4 * BLOCK);
    if (!unpack(frame, body, bytes, group, (Sink){buffer, sink.scale, 0})) return 0;
    for (i64 i = 0; i < size; i++) sink.values[i] = sink.accumulate ? sink.values[i] + buffer[i] : buffer[i];
    return 1;
}
