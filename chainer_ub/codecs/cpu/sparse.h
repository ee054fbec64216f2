/* The codecs that send a few positions. As integers, the bits of one sign's values sort by size:
   these are that sign's keys, and every other value has a key of zero or less. */

/* These groups are long, and much of their time goes to searches. Memory works best at an even
   pace, so every stage fetches a little more of the next group's input and residual. */
typedef struct {
    i64 addresses[2], done;
} Pace;

/* Bytes for each block, and for each step of a search. They add up to about a group. */
enum { SURVEY_PACE = 32, GATHER_PACE = 64, SEARCH_PACE = 256 };

INLINE Pace pace_for(Group group) { return (Pace){{group.ahead[0], group.ahead[1]}, 0}; }

INLINE void fetch_more(Pace *pace, int bytes) {
    for (int at = 0; at < bytes; at += 64)
        for (int i = 0; i < 2; i++) __builtin_prefetch((const void *)(pace->addresses[i] + pace->done + at));
    pace->done += bytes;
}

/* The entries of the values whose keys reach their sign's floor, in order. Returns their count. */
INLINE int gather_entries(const float *v, Group group, const int floors[2], u16 *entries, Pace *pace, int per_block) {
    int count = 0;
    Ints above = ALL(floors[0] - 1), below = ALL(floors[1] - 1);
    for (i64 i = 0; i < group.size; fetch_more(pace, per_block), i += BLOCK) {
        u32 hits = 0;
        EACH_VECTOR(j) {
            Ints keys = INTS(v + i + WIDTH * j);
            hits |= bits_from(exceeds(keys, above) | exceeds(keys ^ SIGN_BIT, below)) << WIDTH * j;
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

/* The same for one floor, which many values reach. */
INLINE int gather_many_entries(const float *v, Group group, int floor, u16 *entries) {
#if WIDTH == 16
    int count = 0;
    Ints places = {EACH_LANE(TIMES, 2)};
    for (i64 i = 0; i < group.size; fetch_ahead(group.ahead[1], i), i += BLOCK)
        EACH_VECTOR(j) {
            Ints bits = INTS(v + i + WIDTH * j);
            Mask hits = exceeds(bits & SIZE_BITS, ALL(floor - 1));
            __m512i all = (__m512i)(places - (bits >> 31)), sent = _mm512_mask_compress_epi32(all, hits, all);
            _mm256_storeu_si256((void *)(entries + count), _mm512_cvtepi32_epi16(sent));
            count += __builtin_popcount(hits);
            places += 2 * WIDTH;
        }
    return count;
#else
    Pace pace = pace_for(group);
    return gather_entries(v, group, (int[]){floor, floor}, entries, &pace, 4 * BLOCK);
#endif
}

static int pack_threshold(const Frame *frame, const float *v, Group group, u8 *out) {
    u16 entries[MOST_VALUES + BLOCK];
    float level = threshold_level(frame, &group, sum_squares(v, group));
    int floor = level > 0 ? bits_of(level) : 1;
    int count = gather_many_entries(v, group, floor, entries);
    write_float(out, level);
    write_float(out + 4, -level);
    return 8 + pack_entries(entries, count, group.size, frame->rice, out + 8);
}

INLINE int count_from(const int *keys, int size, int floor) {
#if WIDTH == 16
    int count = 0;
    for (i64 i = 0; i < size; i += BLOCK)
        EACH_VECTOR(j) count += __builtin_popcount(exceeds(INTS(keys + i + WIDTH * j), ALL(floor - 1)));
    return count;
#else
    Ints counts = {0};
    for (i64 i = 0; i < size; i += BLOCK)
        EACH_VECTOR(j) counts = count_in(counts, exceeds(INTS(keys + i + WIDTH * j), ALL(floor - 1)));
    return total_count(counts);
#endif
}

/* A floor in [low, high] that `quota` keys reach, and no more than `slack` others, ties aside. */
INLINE int find_floor(const int *keys, int size, int low, int high, int quota, int slack, Pace *pace) {
    /* The floor is mostly within a few octaves of the peak, so the first guess is there. */
    int middle = high - low > 4 << 23 ? high - (4 << 23) : low + (high - low + 1) / 2;
    for (; low < high; middle = low + (high - low + 1) / 2) {
        int count = count_from(keys, size, middle);
        fetch_more(pace, SEARCH_PACE);
        if (count >= quota && count <= quota + slack) return middle;
        if (count < quota) high = middle - 1;
        else low = middle;
    }
    return low;
}

enum { SUBSETS = 256 };

/* For each sign: how many values have it, and the largest key in each of some disjoint subsets. */
typedef struct {
    int maxima[2][SUBSETS], counts[2], subsets, is_taken;
    Pace pace;
} Survey;

/* Of x + residual, which goes to `sum` unless that is null. Returns the bits of the peak. */
INLINE int take_survey(const float *x, const float *residual, Group group, float *sum, Survey *survey) {
    i64 size = group.size, subsets = size < SUBSETS ? whole_blocks(size) : SUBSETS;
    Ints positives = {0}, negatives = {0}, peaks = {0};
    Pace pace = pace_for(group);
    for (i64 subset = 0; subset < subsets; subset += BLOCK) {
        Ints above[VECTORS] = {{0}}, below[VECTORS] = {{0}};
        for (i64 i = subset; i < size; fetch_more(&pace, SURVEY_PACE), i += SUBSETS)
            EACH_VECTOR(j) {
                Ints positive = (Ints)add_at(x, residual, i + WIDTH * j, sum), negative = positive ^ SIGN_BIT;
                above[j] = larger(above[j], positive), below[j] = larger(below[j], negative);
                positives = count_in(positives, exceeds(positive, ALL(0)));
                negatives = count_in(negatives, exceeds(negative, ALL(0)));
            }
        EACH_VECTOR(j) {
            INTS(survey->maxima[0] + subset + WIDTH * j) = above[j];
            INTS(survey->maxima[1] + subset + WIDTH * j) = below[j];
            peaks = larger(peaks, larger(above[j], below[j]));
        }
    }
    survey->counts[0] = total_count(positives), survey->counts[1] = total_count(negatives);
    survey->subsets = subsets, survey->pace = pace;
    return largest_lane(peaks);
}

/* Of any disjoint subsets, the k-th largest maximum is no more than the k-th largest key. So a
   search among a few maxima leaves few candidates, and a search among those is exact. */
static int pack_adaptive(const Frame *frame, const float *v, Group group, Survey *survey, u8 *out) {
    int keys[2][MOST_VALUES + BLOCK] ALIGNED, size = group.size;
    int peak = group.peak > 0 ? bits_of(group.peak * group.unit) : 1;
    if (!survey->is_taken) take_survey(v, 0, group, 0, survey);
    Pace pace = survey->pace;
    int quotas[2], floors[2], ties[2], counts[2] = {0};
    for (int s = 0; s < 2; s++) {
        quotas[s] = (survey->counts[s] + frame->proportion - 1) / frame->proportion;
        floors[s] = find_floor(survey->maxima[s], survey->subsets, 1, peak, quotas[s], quotas[s] / 4 + 1, &pace);
    }
    u16 entries[MOST_VALUES + BLOCK];
    int candidates = gather_entries(v, group, floors, entries, &pace, GATHER_PACE), chosen = 0;
    for (int i = 0; i < candidates; i++) {
        int key = bits_of(v[entries[i] >> 1]);
        keys[0][counts[0]] = keys[1][counts[1]] = key & SIZE_BITS;
        counts[0] += key > 0, counts[1] += key < 0;
    }
    float totals[2];
    for (int s = 0; s < 2; s++) {
        memset(keys[s] + counts[s], 0, BLOCK * sizeof(int));
        floors[s] = find_floor(keys[s], counts[s], floors[s], peak, quotas[s], 0, &pace);
        ties[s] = quotas[s] - count_from(keys[s], counts[s], floors[s] + 1);
        Eight total = {0};
        for (int i = 0; i < counts[s]; i += BLOCK) {
            Floats sent[VECTORS];
            EACH_VECTOR(j) {
                Ints key = INTS(keys[s] + i + WIDTH * j);
                sent[j] = (Floats)pick(exceeds(key, ALL(floors[s])), key, ALL(0)) * group.inverse;
            }
            for (int j = 0; j < BLOCK / 8; j++) total += ((Eight *)sent)[j];
        }
        totals[s] = sum_eight(total) + (float)ties[s] * (float_of(floors[s]) * group.inverse);
    }
    for (int i = 0; i < candidates; i++) {
        int entry = entries[i], s = entry & 1, key = bits_of(v[entry >> 1]) & SIZE_BITS;
        entries[chosen] = entry;
        chosen += key == floors[s] ? ties[s]-- > 0 : key > floors[s];
    }
    write_float(out, mean_level(&group, totals[0], quotas[0]));
    write_float(out + 4, mean_level(&group, 0 - totals[1], quotas[1]));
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
