/* The codecs with a few bits for each value. */

INLINE void pack_fp16(const float *v, Group group, u8 *out) {
    write_float(out, group.unit * (1.0f / 8192));
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[0], i), i += BLOCK) {
        Floats values[VECTORS];
        EACH_VECTOR(j) values[j] = FLOATS(v + i + WIDTH * j) * (group.inverse * 8192);
        write_halves(out + 4 + 2 * i, values);
    }
}

INLINE void unpack_fp16(const u8 *body, Group group, Sink sink) {
    float unit = read_float(body);
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[1], i), i += BLOCK) {
        Floats values[VECTORS];
        read_halves(body + 4 + 2 * i, values);
        EACH_VECTOR(j) put(sink, i + WIDTH * j, values[j] * unit);
    }
}

/* What to_bfloat gives, in the upper half of each word. */
INLINE Ints round_to_upper(Ints bits) {
    Ints size = bits & SIZE_BITS, most = ALL(0x7F7F0000);
    Ints finite = pick(exceeds(size, most), most, size);
    finite += 0x7FFF + (finite >> 16 & 1);
    Ints other = pick(exceeds(size, ALL(INFINITE)), ALL(NOT_A_NUMBER), size);
    return pick(exceeds(ALL(INFINITE), size), finite, other) | (bits & SIGN_BIT);
}

INLINE void pack_bf16(const float *v, Group group, u8 *out) {
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[0], i), i += BLOCK) {
        Ints words[VECTORS];
        EACH_VECTOR(j) words[j] = round_to_upper(INTS(v + i + WIDTH * j));
        write_uppers(out + 2 * i, words);
    }
}

INLINE void unpack_bf16(const u8 *body, Group group, Sink sink) {
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[1], i), i += BLOCK) {
        Ints words[VECTORS];
        read_uppers(body + 2 * i, words);
        EACH_VECTOR(j) put(sink, i + WIDTH * j, (Floats)words[j]);
    }
}

/* It has the decoded values at hand, so it also writes what was lost, unless `error` is null. */
INLINE void pack_integers(const float *v, Group group, const int steps, u8 *out, float *error) {
    const float rounder = 12582912; /* As in `nearest`. */
    float factor = group.peak > 0 ? steps / group.peak : 0, step = group.peak / steps * group.unit;
    write_float(out, step);
    for (i64 i = 0; i < group.size; i += BLOCK) {
        Ints codes[VECTORS];
        fetch_ahead(group.ahead[0], i), fetch_ahead(group.ahead[1], i);
        EACH_VECTOR(j) {
            Floats values = FLOATS(v + i + WIDTH * j), rounded = values * group.inverse * factor + rounder;
            codes[j] = (Ints)rounded - (int)bits_of(rounder);
            if (error) FLOATS(error + i + WIDTH * j) = values - (rounded - rounder) * step;
        }
        if (steps == 127) write_bytes(out + 4 + i, codes);
        else write_nibbles(out + 4 + i / 2, codes);
    }
}

INLINE void unpack_integers(const u8 *body, Group group, const int steps, Sink sink) {
    float step = read_float(body);
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[1], i), i += BLOCK) {
        Ints codes[VECTORS];
        if (steps == 127) read_bytes(body + 4 + i, codes);
        else read_nibbles(body + 4 + i / 2, codes);
        EACH_VECTOR(j) put(sink, i + WIDTH * j, __builtin_convertvector(codes[j], Floats) * step);
    }
}
