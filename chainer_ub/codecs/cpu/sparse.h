/* The codecs that send a few positions. As integers, the bits of one sign's values sort by size:
   these are that sign's keys, and every other value has a key of zero or less. */

/* The entries of the values whose keys reach their sign's floor, in order. Returns their count. */
static int gather_entries(const float *v, const Group *group, const int floors[2], u16 *entries) {
    int count = 0, size = group->size, above = floors[0] - 1, below = floors[1] - 1;
    for (int i = 0; i < size; i += 32) {
        u32 hits = 0;
        fetch_ahead(group->ahead[1], i);
        for (int j = 0; j < 32; j += 8) {
            Ints keys = INTS(v + i + j);
            hits |= bits_from((keys > above) | ((keys ^ SIGN_BIT) > below)) << j;
        }
        /* Two entries are written whether or not they exist, which spares most mispredictions. */
        u16 *next = entries + count;
        count += __builtin_popcount(hits);
        do {
            for (int j = 0; j < 2; j++, hits &= hits - 1) *next++ = i + __builtin_ctz(hits | 1u << 31);
        } while (hits);
    }
    for (int i = 0; i < count; i++) entries[i] = 2 * entries[i] + (bits_of(v[entries[i]]) >> 31);
    return count;
}

static int pack_threshold(const Frame *frame, const float *v, const Group *group, u8 *out) {
    u16 entries[MOST_VALUES + 2];
    float level = threshold_level(frame, group, sum_squares(v, group));
    int floor = level > 0 ? bits_of(level) : 1;
    int count = gather_entries(v, group, (int[]){floor, floor}, entries);
    write_float(out, level);
    write_float(out + 4, -level);
    return 8 + pack_entries(entries, count, group->size, frame->rice, out + 8);
}

INLINE int count_from(const int *keys, int size, int floor) {
    Ints counts = {0};
    for (int i = 0; i < size; i += 8) counts -= INTS(keys + i) > floor - 1;
    return SUM_LANES(counts);
}

/* A floor in [low, high] that `quota` keys reach, and no more than `slack` others, ties aside. */
static int find_floor(const int *keys, int size, int low, int high, int quota, int slack) {
    /* The floor is mostly within a few octaves of the peak, so the first guess is there. */
    int middle = high - low > 4 << 23 ? high - (4 << 23) : low + (high - low + 1) / 2;
    for (; low < high; middle = low + (high - low + 1) / 2) {
        int count = count_from(keys, size, middle);
        if (count >= quota && count <= quota + slack) return middle;
        if (count < quota) high = middle - 1;
        else low = middle;
    }
    return low;
}

enum { SUBSETS = 256 };

/* Of any disjoint subsets, the k-th largest maximum is no more than the k-th largest key. So a
   search among a few maxima leaves few candidates, and a search among those is exact. */
static int pack_adaptive(const Frame *frame, const float *v, const Group *group, u8 *out) {
    int maxima[2][SUBSETS] ALIGNED, keys[2][MOST_VALUES + 8] ALIGNED;
    int size = group->size, subsets = size < SUBSETS ? (size + 7) / 8 * 8 : SUBSETS;
    int peak = group->peak > 0 ? bits_of(group->peak * group->unit) : 1;
    Ints signs[2] = {{0}};
    int fetched = 0;
    for (int subset = 0; subset < subsets; subset += 8) {
        Ints above = {0}, below = {0};
        for (int i = subset; i < size; i += SUBSETS) {
            if (i % 16 == 0) __builtin_prefetch((const char *)group->ahead[0] + 64 * fetched++, 0, 2);
            Ints positive = INTS(v + i), negative = positive ^ SIGN_BIT;
            above = larger(above, positive), below = larger(below, negative);
            signs[0] -= positive > 0, signs[1] -= negative > 0;
        }
        INTS(maxima[0] + subset) = above, INTS(maxima[1] + subset) = below;
    }
    int quotas[2], floors[2], ties[2], counts[2] = {0};
    for (int s = 0; s < 2; s++) {
        quotas[s] = (SUM_LANES(signs[s]) + frame->proportion - 1) / frame->proportion;
        floors[s] = find_floor(maxima[s], subsets, 1, peak, quotas[s], quotas[s] / 4 + 1);
    }
    u16 entries[MOST_VALUES + 2];
    int candidates = gather_entries(v, group, floors, entries), chosen = 0;
    for (int i = 0; i < candidates; i++) {
        int key = bits_of(v[entries[i] >> 1]);
        keys[0][counts[0]] = keys[1][counts[1]] = key & SIZE_BITS;
        counts[0] += key > 0, counts[1] += key < 0;
    }
    float totals[2];
    for (int s = 0; s < 2; s++) {
        memset(keys[s] + counts[s], 0, 8 * sizeof(int));
        floors[s] = find_floor(keys[s], counts[s], floors[s], peak, quotas[s], 0);
        ties[s] = quotas[s] - count_from(keys[s], counts[s], floors[s] + 1);
        Floats total = {0};
        for (int i = 0; i < counts[s]; i += 8)
            total += (Floats)(INTS(keys[s] + i) & (INTS(keys[s] + i) > floors[s])) * group->inverse;
        totals[s] = SUM_LANES(total) + (float)ties[s] * (float_of(floors[s]) * group->inverse);
    }
    for (int i = 0; i < candidates; i++) {
        int entry = entries[i], s = entry & 1, key = bits_of(v[entry >> 1]) & SIZE_BITS;
        entries[chosen] = entry;
        chosen += key == floors[s] ? ties[s]-- > 0 : key > floors[s];
    }
    write_float(out, mean_level(group, totals[0], quotas[0]));
    write_float(out + 4, mean_level(group, 0 - totals[1], quotas[1]));
    return 8 + pack_entries(entries, chosen, size, frame->rice, out + 8);
}

/* Only the sent positions are touched, unless the group is to be overwritten or is not finite. */
static int add_sparse(const Frame *frame, const u8 *body, int bytes, int size, float scale, int accumulate, float *out) {
    float background = bytes < 8 ? 0 : sparse_background(body);
    if (background != 0)
        for (int i = 0; i < size; i++) out[i] = background;
    else if (!accumulate)
        memset(out, 0, size * sizeof(float));
    return scatter_entries(body, bytes, size, frame->rice, scale, out);
}
