/* The codecs with one bit for each value. */

static void pack_onebit(const float *v, const Group *group, u8 *out) {
    Floats above[2] = {{0}}, below[2] = {{0}};
    int size = group->size, negatives = 0;
    float inverse = group->inverse;
    u32 words[MOST_VALUES / 32];
    for (int i = 0; i < size; i += 32) {
        u32 word = 0;
        fetch_ahead(group->ahead[0], i);
        for (int j = 0; j < 4; j++) {
            Floats values = FLOATS(v + i + 8 * j);
            Ints negative = values < 0, scaled = (Ints)(values * inverse);
            above[j % 2] += (Floats)(scaled & ~negative);
            below[j % 2] += (Floats)(scaled & negative);
            word |= bits_from(negative) << 8 * j;
        }
        negatives += __builtin_popcount(word);
        words[i / 32] = word;
    }
    Floats positive = above[0] + above[1], negative = below[0] + below[1];
    write_float(out, mean_level(group, SUM_LANES(positive), size - negatives));
    write_float(out + 4, mean_level(group, SUM_LANES(negative), negatives));
    memcpy(out + 8, words, (size + 7) / 8);
}

INLINE void expand_bits(const u8 *bits, int size, float clear, float set, i64 ahead, float *y) {
    int base = bits_of(clear), change = base ^ bits_of(set), i = 0;
    for (; i + 32 <= size; i += 32) {
        int word;
        fetch_ahead(ahead, i);
        memcpy(&word, bits + i / 8, 4);
        Ints words = (Ints){0} + word;
        for (int j = 0; j < 4; j++) {
            const Ints places = (Ints)(((Words){0} + 1) << (LANES + 8 * j));
            INTS(y + i + 8 * j) = (((words & places) == places) & change) ^ base;
        }
    }
    for (; i < size; i += 8) INTS(y + i) = (mask_from(bits[i / 8]) & change) ^ base;
}

static void unpack_onebit(const u8 *body, const Group *group, float *y) {
    expand_bits(body + 8, group->size, read_float(body), read_float(body + 4), group->ahead[1], y);
}

static void hadamard(float *v, int width) {
    for (int i = 0; i < width; i += 8) {
        Floats a = FLOATS(v + i);
        a = SHUFFLE(a, 1, 0, 3, 2, 5, 4, 7, 6) + a * (Floats){1, -1, 1, -1, 1, -1, 1, -1};
        a = SHUFFLE(a, 2, 3, 0, 1, 6, 7, 4, 5) + a * (Floats){1, 1, -1, -1, 1, 1, -1, -1};
        FLOATS(v + i) = SHUFFLE(a, 4, 5, 6, 7, 0, 1, 2, 3) + a * (Floats){1, 1, 1, 1, -1, -1, -1, -1};
    }
    int half = 8;
    for (; 4 * half <= width; half *= 4) /* Two levels at once halve the loads and stores. */
        for (float *start = v; start < v + width; start += 4 * half)
            for (float *at = start; at < start + half; at += 8) {
                Floats a = FLOATS(at), b = FLOATS(at + half), c = FLOATS(at + 2 * half), d = FLOATS(at + 3 * half);
                FLOATS(at) = (a + b) + (c + d);
                FLOATS(at + half) = (a - b) + (c - d);
                FLOATS(at + 2 * half) = (a + b) - (c + d);
                FLOATS(at + 3 * half) = (a - b) - (c - d);
            }
    for (float *at = v; half < width && at < v + half; at += 8) {
        Floats a = FLOATS(at), b = FLOATS(at + half);
        FLOATS(at) = a + b;
        FLOATS(at + half) = a - b;
    }
}

INLINE void flip_signs(const float *v, const Group *group, float factor, float *out) {
    for (int i = 0; i < group->size; i += 32) {
        u32 signs = random_signs(group, i / 32);
        for (int j = 0; j < 32; j += 8) {
            Ints flip = mask_from(signs >> j) & SIGN_BIT;
            FLOATS(out + i + j) = (Floats)(INTS(v + i + j) ^ flip) * factor;
        }
    }
}

static void pack_rotated(const float *v, const Group *group, u8 *out) {
    float rotated[256] ALIGNED;
    int width = rotated_width(group->size);
    flip_signs(v, group, group->inverse, rotated);
    for (int i = group->size; i < width; i++) rotated[i] = 0;
    hadamard(rotated, width);
    Floats sizes = {0};
    for (int i = 0; i < width; i += 8) {
        sizes += (Floats)(INTS(rotated + i) & SIZE_BITS);
        out[4 + i / 8] = bits_from(FLOATS(rotated + i) < 0);
    }
    float total = SUM_LANES(sizes);
    write_float(out, (total > 0 ? sum_squares(v, group) / total : 0) * group->unit);
}

static void unpack_rotated(const u8 *body, const Group *group, float *y) {
    int width = rotated_width(group->size);
    expand_bits(body + 4, width, 1, -1, group->ahead[1], y);
    hadamard(y, width);
    flip_signs(y, group, read_float(body), y);
}
