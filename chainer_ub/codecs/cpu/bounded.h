/* INCEPTIONN: 16 tag bits, then the payloads, for each eight values. A body is built and read in
   a buffer with room to spare, so that whole vectors can be moved. */
enum { BOUNDED_BYTES = 1024 / 8 * 34 + 64 };

#ifdef WITH_AVX2
/* By the tags of four values: the shuffles between their words and their packed payloads. */
static u8 squeeze[256][16] ALIGNED, spread[256][16] ALIGNED, packed_bytes[256];
static u16 even_bits[256];

__attribute__((constructor, target("no-avx"))) static void fill_tables(void) {
    for (int tags = 0; tags < 256; tags++) {
        int at = 0;
        for (int byte = 0; byte < 16; byte++) {
            int tag = tags >> byte / 4 * 2 & 3, used = byte % 4 < tag + (tag == 3);
            spread[tags][byte] = used ? at : 0x80;
            if (used) squeeze[tags][at++] = byte;
        }
        packed_bytes[tags] = at;
        for (int bit = 0; bit < 8; bit++) even_bits[tags] |= (tags >> bit & 1) << 2 * bit;
    }
}

INLINE __m256i both_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)), _mm_loadu_si128(high), 1);
}

INLINE int pack_eight(const float *v, float half_step, u8 *out) {
    Ints bits = INTS(v), sign = bits & SIGN_BIT;
    Floats halves = (Floats)(bits & SIZE_BITS) * (1 / half_step);
    Ints steps = ((Ints)_mm256_cvttps_epi32(_mm256_min_ps(halves, _mm256_set1_ps(65535))) + 1) >> 1;
    Ints some = steps > 0, wide = steps > 127, whole = steps > 32767;
    Ints words = steps | pick(wide, (Ints)((Words)sign >> 16), (Ints)((Words)sign >> 24));
    u32 tags = even_bits[bits_from(some ^ wide ^ whole)] | even_bits[bits_from(wide)] << 1;
    __m256i order = both_halves(squeeze[tags & 255], squeeze[tags >> 8]);
    __m256i packed = _mm256_shuffle_epi8((__m256i)pick(whole, bits, words), order);
    int first = packed_bytes[tags & 255];
    write16(out, tags);
    _mm_storeu_si128((void *)(out + 2), _mm256_castsi256_si128(packed));
    _mm_storeu_si128((void *)(out + 2 + first), _mm256_extracti128_si256(packed, 1));
    return 2 + first + packed_bytes[tags >> 8];
}

INLINE int unpack_eight(const u8 *in, float half_step, float *y) {
    int first = packed_bytes[in[0]];
    __m256i order = both_halves(spread[in[0]], spread[in[1]]);
    Ints words = (Ints)_mm256_shuffle_epi8(both_halves(in + 2, in + 2 + first), order);
    Words tags = ((Words){0} + read16(in)) >> 2 * LANES & 3;
    Words shift = 32 - 8 * tags, aligned = (Words)_mm256_sllv_epi32((__m256i)words, (__m256i)shift);
    Ints steps = (Ints)_mm256_srlv_epi32((__m256i)(aligned & SIZE_BITS), (__m256i)shift);
    Floats sizes = __builtin_convertvector(steps, Floats) * (2 * half_step);
    INTS(y) = pick(tags == 3, words, (Ints)sizes | ((Ints)aligned & SIGN_BIT));
    return 2 + first + packed_bytes[in[1]];
}
#else
INLINE int pack_eight(const float *v, float half_step, u8 *out) {
    u32 tags = 0, tag, at = 2;
    for (int i = 0; i < 8; i++) {
        u32 word = bounded_word(v[i], half_step, &tag);
        memcpy(out + at, &word, 4);
        at += tag_bytes(tag);
        tags |= tag << 2 * i;
    }
    write16(out, tags);
    return at;
}

INLINE int unpack_eight(const u8 *in, float half_step, float *y) {
    u32 tags = read16(in), at = 2, word;
    for (int i = 0; i < 8; i++, at += tag_bytes(tags & 3), tags >>= 2) {
        memcpy(&word, in + at, 4);
        y[i] = tags & 3 ? bounded_value(word, tags & 3, half_step) : 0;
    }
    return at;
}
#endif

static int pack_bounded(const Frame *frame, const float *v, int size, u8 *out) {
    u8 body[BOUNDED_BYTES];
    float half_step = frame->level;
    int at = 0;
    for (int i = 0; i < size; i += 8) at += pack_eight(v + i, half_step, body + at);
    memcpy(out, body, at);
    return at;
}

static int unpack_bounded(const Frame *frame, const u8 *in, int bytes, int size, float *y) {
    u8 body[BOUNDED_BYTES];
    float half_step = frame->level;
    int at = 0, i = 0;
    memcpy(body, in, bytes);
    memset(body + bytes, 0, 64);
    for (; i < size && at < bytes; i += 8) at += unpack_eight(body + at, half_step, y + i);
    return i >= size && at == bytes;
}
