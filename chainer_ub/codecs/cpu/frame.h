/* One pass over memory: each group is loaded, coded and stored while it is in the nearest cache. */
#include "../format.h"

#include "eights.h"

#include "bounded.h"
#include "dense.h"
#include "signs.h"
#include "sparse.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire format is little-endian."
#endif

/* Returns the length of the body, which is `most` unless the codec's bodies vary. */
INLINE int pack(const Frame *frame, const float *v, const Group *group, int most, u8 *out, float *y) {
    switch (frame->kind) {
    case EXACT: memcpy(out, v, most); break;
    case FP16: pack_fp16(v, group, out); break;
    case BF16: pack_bf16(v, group->size, out); break;
    case INT8: pack_integers(v, group, 127, out); break;
    case INT4: pack_integers(v, group, 7, out); break;
    case ONEBIT: pack_onebit(v, group, out); break;
    case ROTATED: pack_rotated(v, group, out); break;
    case THRESHOLD: return pack_threshold(frame, v, group, out);
    case ADAPTIVE: return pack_adaptive(frame, v, group, out);
    case INCEPTIONN: return pack_bounded(frame, v, group, out, y);
    }
    return most;
}

/* For the codecs that are not sparse. Returns 0 if the body is malformed. */
static int unpack(const Frame *frame, const u8 *body, int bytes, const Group *group, float *y) {
    switch (frame->kind) {
    case EXACT: memcpy(y, body, bytes); break;
    case FP16: unpack_fp16(body, group->size, y); break;
    case BF16: unpack_bf16(body, group->size, y); break;
    case INT8: unpack_int8(body, group->size, y); break;
    case INT4: unpack_int4(body, group->size, y); break;
    case ONEBIT: unpack_onebit(body, group, y); break;
    case ROTATED: unpack_rotated(body, group, y); break;
    case INCEPTIONN: return unpack_bounded(frame, body, bytes, group, y);
    }
    return 1;
}

static u32 checksum(const Frame *frame, const u8 *data, i64 words) {
    u32 sum = frame->key, weight = 1, word;
    for (i64 i = 0; i < words; i++, weight += 2) {
        memcpy(&word, data + 4 * i, 4);
        sum += word * weight;
    }
    return sum;
}

static i64 count_groups(const Frame *frame) {
    return frame->rows * ((frame->columns + frame->group - 1) / frame->group);
}

static i64 most_body_bytes(const Frame *frame) {
    return frame->rows * (frame->columns / frame->group * frame->full_bytes + frame->tail_bytes);
}

static i64 payload_bytes(const Frame *frame, i64 body_bytes) {
    return (body_bytes + 2 * count_groups(frame) * frame->indexed + 3) / 4 * 4 + 8;
}

/* Sizes the next group of a row, and returns the most that its body takes. */
INLINE int next_group(const Frame *frame, i64 *column, Group *group) {
    i64 left = frame->columns - *column;
    group->size = left < frame->group ? left : frame->group;
    *column = left == group->size ? 0 : *column + group->size;
    return left < frame->group ? frame->tail_bytes : frame->full_bytes;
}

INLINE int is_sparse(const Frame *frame) { return frame->kind == THRESHOLD || frame->kind == ADAPTIVE; }

/* v = x + residual, where v may be the residual. Returns the bits of the peak. */
INLINE int load(const float *x, const float *residual, i64 size, float *v) {
    Ints peaks = {0};
    i64 i = 0;
    for (; i + 8 <= size; i += 8) {
        Floats values = FLOATS(x + i);
        if (residual) values += FLOATS(residual + i);
        peaks = larger(peaks, (Ints)values & SIZE_BITS);
        FLOATS(v + i) = values;
    }
    for (; i < (size + 31) / 32 * 32; i++) v[i] = i >= size ? 0 : residual ? x[i] + residual[i] : x[i];
    int peak = 0;
    for (i = 0; i < 8; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (i = size / 8 * 8; i < size; i++) {
        int bits = bits_of(v[i]) & SIZE_BITS;
        peak = bits > peak ? bits : peak;
    }
    return peak;
}

INLINE void keep_error(const float *v, const float *y, const Group *group, float *residual) {
    i64 i = 0, size = group->size;
    for (; i + 32 <= size; i += 32) {
        fetch_ahead(group->ahead[1], i);
        for (i64 j = i; j < i + 32; j += 8) {
            Ints error = (Ints)(FLOATS(v + j) - FLOATS(y + j));
            INTS(residual + j) = error & ((error & SIZE_BITS) < INFINITE);
        }
    }
    for (; i < size; i++) residual[i] = finite_or_zero(v[i] - y[i]);
}

/* `out` has room for the longest payload. If x is the residual itself, it counts once. */
i64 EXPORTED(encode)(const Frame *frame, const float *x, float *residual, u32 seed, u8 *out) {
    float buffer[MOST_VALUES] ALIGNED, y[MOST_VALUES] ALIGNED = {0};
    i64 groups = count_groups(frame), column = 0, used = 0, at = 0;
    u8 *index = out + most_body_bytes(frame);
    Group group = {.seed = seed};
    for (i64 number = 0; number < groups; number++, at += group.size) {
        int bytes = next_group(frame, &column, &group), size = group.size;
        float *kept = residual ? residual + at : 0, *v = kept && size % 32 == 0 ? kept : buffer;
        int peak = kept && residual != x ? load(x + at, kept, size, v) : load(x + at, 0, size, v);
        int finite = set_unit(&group, peak);
        if (!finite && !is_elementwise(frame)) memset(v, 0, size * sizeof(float));
        group.number = number;
        group.ahead[0] = (i64)(x + at + size), group.ahead[1] = kept ? (i64)(kept + size) : group.ahead[0];
        bytes = pack(frame, v, &group, bytes, out + used, y);
        if (kept && is_sparse(frame)) {
            if (v != kept) memcpy(kept, v, size * sizeof(float));
            if (finite) add_sparse(frame, out + used, bytes, size, -1, 1, kept);
        } else if (kept) {
            if (frame->kind != INCEPTIONN) unpack(frame, out + used, bytes, &group, y);
            keep_error(v, y, &group, kept);
        }
        if (frame->indexed) write16(index + 2 * number, bytes);
        used += bytes;
    }
    i64 size = payload_bytes(frame, used), index_bytes = 2 * groups * frame->indexed;
    memmove(out + size - 8 - index_bytes, index, index_bytes);
    memset(out + used, 0, size - 8 - index_bytes - used);
    memcpy(out + size - 8, &seed, 4);
    u32 check = checksum(frame, out, size / 4 - 1);
    memcpy(out + size - 4, &check, 4);
    return size;
}

static int find_fault(const Frame *frame, const u8 *payload, i64 size) {
    i64 most = most_body_bytes(frame), groups = count_groups(frame), column = 0, used = 0;
    if (size % 4 || size > payload_bytes(frame, most)) return BAD_LENGTH;
    if (size < payload_bytes(frame, frame->indexed ? 0 : most)) return BAD_LENGTH;
    u32 check = checksum(frame, payload, size / 4 - 1);
    if (memcmp(&check, payload + size - 4, 4)) return BAD_CHECKSUM;
    if (!frame->indexed) return 0;
    Group group;
    for (const u8 *entry = payload + size - 8 - 2 * groups; entry < payload + size - 8; entry += 2) {
        if ((int)read16(entry) > next_group(frame, &column, &group)) return BAD_INDEX;
        used += read16(entry);
    }
    return payload_bytes(frame, used) == size ? 0 : BAD_INDEX;
}

/* Writes or adds scale * values to `out`. Returns 0, or what is wrong with the payload. */
i64 EXPORTED(decode)(const Frame *frame, const u8 *payload, i64 size, float *out, float scale, int accumulate) {
    int fault = find_fault(frame, payload, size);
    if (fault) return fault;
    float y[MOST_VALUES] ALIGNED = {0};
    i64 groups = count_groups(frame), column = 0;
    const u8 *body = payload;
    Group group;
    memcpy(&group.seed, payload + size - 8, 4);
    for (i64 number = 0; number < groups; number++, out += group.size) {
        int bytes = next_group(frame, &column, &group), count = group.size;
        if (frame->indexed) bytes = read16(payload + size - 8 - 2 * (groups - number));
        group.number = number;
        group.ahead[1] = (i64)(out + count);
        if (is_sparse(frame)) {
            if (!add_sparse(frame, body, bytes, count, scale, accumulate, out)) return BAD_GROUP;
        } else {
            if (!unpack(frame, body, bytes, &group, y)) return BAD_GROUP;
            for (int i = 0; i < count; i++) out[i] = accumulate ? out[i] + y[i] * scale : y[i] * scale;
        }
        body += bytes;
    }
    return 0;
}
