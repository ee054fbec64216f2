/* The codecs with one bit for each value. */

INLINE void pack_onebit(const float *v, Group group, u8 *out) {
    enum { SUMS = 16 / WIDTH };
    Floats above[SUMS] = {{0}}, below[SUMS] = {{0}};
    int negatives = 0;
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[0], i), i += BLOCK) {
        u32 word = 0;
        EACH_VECTOR(j) {
            Floats values = FLOATS(v + i + WIDTH * j);
            Mask negative = is_negative(values);
            Ints scaled = (Ints)(values * group.inverse), low = pick(negative, scaled, ALL(0));
            above[j % SUMS] += (Floats)(scaled ^ low);
            below[j % SUMS] += (Floats)low;
            word |= bits_from(negative) << WIDTH * j;
        }
        negatives += __builtin_popcount(word);
        memcpy(out + 8 + i / 8, &word, 4);
    }
    const Eight *positive = (const Eight *)above, *negative = (const Eight *)below;
    write_float(out, mean_level(&group, sum_eight(positive[0] + positive[1]), group.size - negatives));
    write_float(out + 4, mean_level(&group, sum_eight(negative[0] + negative[1]), negatives));
}

INLINE void expand_bits(const u8 *bits, i64 size, float clear, float set, i64 ahead, Sink sink) {
    Ints no = ALL(bits_of(clear * sink.scale)), yes = ALL(bits_of(set * sink.scale));
    for (i64 i = 0; i < size; fetch_ahead(ahead, i), i += BLOCK) {
        u32 word;
        memcpy(&word, bits + i / 8, 4);
        EACH_VECTOR(j) put_scaled(sink, i + WIDTH * j, (Floats)pick(mask_from(word, j), yes, no));
    }
}

INLINE void unpack_onebit(const u8 *body, Group group, Sink sink) {
    expand_bits(body + 8, group.size, read_float(body), read_float(body + 4), group.ahead[1], sink);
}

#define SIGN_OF(i, s) (i & s ? -1 : 1)
#define BUTTERFLY(a, s) (SWAPPED(a, s) + a * (Floats){EACH_LANE(SIGN_OF, s)})

static void hadamard(float *v, int width) {
    for (int i = 0; i < width; i += WIDTH) {
        Floats a = FLOATS(v + i);
        a = BUTTERFLY(a, 1), a = BUTTERFLY(a, 2);
        if (WIDTH > 4) a = BUTTERFLY(a, 4 % WIDTH);
        if (WIDTH > 8 && width > 8) a = BUTTERFLY(a, 8 % WIDTH);
        FLOATS(v + i) = a;
    }
    int half = WIDTH;
    for (; 4 * half <= width; half *= 4) /* Two levels at once halve the loads and stores. */
        for (float *start = v; start < v + width; start += 4 * half)
            for (float *at = start; at < start + half; at += WIDTH) {
                Floats a = FLOATS(at), b = FLOATS(at + half), c = FLOATS(at + 2 * half), d = FLOATS(at + 3 * half);
                FLOATS(at) = (a + b) + (c + d);
                FLOATS(at + half) = (a - b) + (c - d);
                FLOATS(at + 2 * half) = (a + b) - (c + d);
                FLOATS(at + 3 * half) = (a - b) - (c - d);
            }
    for (float *at = v; half < width && at < v + half; at += WIDTH) {
        Floats a = FLOATS(at), b = FLOATS(at + half);
        FLOATS(at) = a + b;
        FLOATS(at + half) = a - b;
    }
}

INLINE void flip_signs(const float *v, Group group, float factor, Sink sink) {
    for (int i = 0; i < group.size; i += BLOCK) {
        u32 signs = random_signs(&group, i / BLOCK);
        EACH_VECTOR(j) {
            Ints bits = INTS(v + i + WIDTH * j);
            put(sink, i + WIDTH * j, (Floats)pick(mask_from(signs, j), bits ^ SIGN_BIT, bits) * factor);
        }
    }
}

static void pack_rotated(const float *v, Group group, u8 *out) {
    float rotated[256] ALIGNED;
    int width = rotated_width(group.size);
    flip_signs(v, group, group.inverse, (Sink){rotated, 1, 0});
    for (int i = group.size; i < width; i++) rotated[i] = 0;
    hadamard(rotated, width);
    for (int i = 0; i < width; i += BLOCK) {
        u32 word = 0;
        EACH_VECTOR(j) {
            word |= bits_from(is_negative(FLOATS(rotated + i + WIDTH * j))) << WIDTH * j;
            INTS(rotated + i + WIDTH * j) &= SIZE_BITS;
        }
        memcpy(out + 4 + i / 8, &word, 4);
    }
    Eight sizes = {0};
    for (int i = 0; i < width; i += 8) sizes += EIGHT(rotated + i);
    float total = sum_eight(sizes);
    write_float(out, (total > 0 ? sum_squares(v, group) / total : 0) * group.unit);
}

INLINE void unpack_rotated(const u8 *body, Group group, Sink sink) {
    float signs[256] ALIGNED;
    int width = rotated_width(group.size);
    expand_bits(body + 4, width, 1, -1, group.ahead[1], (Sink){signs, 1, 0});
    hadamard(signs, width);
    flip_signs(signs, group, read_float(body), sink);
}
