/* The codecs with a few bits for each value. The compiler vectorizes these loops, but under
   Python's -fwrapv only if their indices are as wide as a pointer. */

static void pack_fp16(const float *restrict v, const Group *group, u8 *restrict out) {
    float factor = group->inverse * 8192;
    write_float(out, group->unit * (1.0f / 8192));
    for (i64 i = 0, size = group->size; i < size; i++) write16(out + 4 + 2 * i, to_half(v[i] * factor));
}

static void unpack_fp16(const u8 *restrict body, int size, float *restrict y) {
    float scale = read_float(body);
    for (i64 i = 0; i < size; i++) y[i] = from_half(read16(body + 4 + 2 * i)) * scale;
}

static void pack_bf16(const float *restrict v, int size, u8 *restrict out) {
    for (i64 i = 0; i < size; i++) write16(out + 2 * i, to_bfloat(v[i]));
}

static void unpack_bf16(const u8 *restrict body, int size, float *restrict y) {
    for (i64 i = 0; i < size; i++) y[i] = float_of(read16(body + 2 * i) << 16);
}

INLINE void pack_integers(const float *restrict v, const Group *group, int steps, u8 *restrict out) {
    float inverse = group->inverse, factor = group->peak > 0 ? steps / group->peak : 0;
    int size = group->size;
    write_float(out, group->peak / steps * group->unit);
    if (steps == 127) {
        for (i64 i = 0; i < size; i++) out[4 + i] = nearest(v[i] * inverse * factor);
        return;
    }
    for (i64 i = 0; i < (size + 1) / 2; i++) {
        int low = nearest(v[2 * i] * inverse * factor), high = nearest(v[2 * i + 1] * inverse * factor);
        out[4 + i] = (low + 8) | (high + 8) << 4;
    }
}

static void unpack_int8(const u8 *restrict body, int size, float *restrict y) {
    float step = read_float(body);
    for (i64 i = 0; i < size; i++) y[i] = (float)(signed char)body[4 + i] * step;
}

static void unpack_int4(const u8 *restrict body, int size, float *restrict y) {
    float step = read_float(body);
    for (i64 i = 0; i < (size + 1) / 2; i++) {
        y[2 * i] = (float)((body[4 + i] & 15) - 8) * step;
        y[2 * i + 1] = (float)((body[4 + i] >> 4) - 8) * step;
    }
}
