/* INCEPTIONN: 16 tag bits, then the payloads, for each eight values. A body is built and read in
   a buffer with room to spare, so that whole vectors can be moved. */
enum { BOUNDED_BYTES = 1024 / 8 * 34 + 64 };

#ifdef WITH_AVX2
/* By the tags of four values: the shuffles between their words and their packed payloads. */
static u8 squeeze[256][16] ALIGNED, spread[256][16] ALIGNED, packed_bytes[256];
static u16 even_bits[256];
/* By the bits of a mask: the shuffle that moves the marked ones of eight bytes to the front. */
static u8 marked_first[256][8] ALIGNED;

__attribute__((constructor, target("no-avx"))) static void fill_tables(void) {
    for (int tags = 0; tags < 256; tags++) {
        int at = 0;
        for (int byte = 0; byte < 16; byte++) {
            int tag = tags >> byte / 4 * 2 & 3, used = byte % 4 < tag + (tag == 3);
            spread[tags][byte] = used ? at : 0x80;
            if (used) squeeze[tags][at++] = byte;
        }
        packed_bytes[tags] = at;
        for (int bit = 0, marked = 0; bit < 8; bit++)
            if (tags >> bit & 1) even_bits[tags] |= 1 << 2 * bit, marked_first[tags][marked++] = bit;
    }
}

INLINE __m256i both_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)), _mm_loadu_si128(high), 1);
}

INLINE int pack_eight(const float *v, float half_step, u8 *out, float *y) {
    Ints bits = INTS(v), sign = bits & SIGN_BIT;
    Floats halves = (Floats)(bits & SIZE_BITS) * (1 / half_step);
    Ints steps = ((Ints)_mm256_cvttps_epi32(_mm256_min_ps(halves, _mm256_set1_ps(65535))) + 1) >> 1;
    Ints some = steps > 0, wide = steps > 127, whole = steps > 32767;
    Ints words = steps | pick(wide, (Ints)((Words)sign >> 16), (Ints)((Words)sign >> 24));
    u32 tags = even_bits[bits_from(some ^ wide ^ whole)] | even_bits[bits_from(wide)] << 1;
    __m256i order = both_halves(squeeze[tags & 255], squeeze[tags >> 8]);
    __m256i packed = _mm256_shuffle_epi8((__m256i)pick(whole, bits, words), order);
    int first = packed_bytes[tags & 255];
    INTS(y) = pick(whole, bits, (Ints)(__builtin_convertvector(steps, Floats) * (2 * half_step)) | sign);
    write16(out, tags);
    _mm_storeu_si128((void *)(out + 2), _mm256_castsi256_si128(packed));
    _mm_storeu_si128((void *)(out + 2 + first), _mm256_extracti128_si256(packed, 1));
    return 2 + first + packed_bytes[tags >> 8];
}

/* Thirty-two values whose payloads are a byte at most, as nearly all are. */
INLINE int pack_narrow(const float *v, float half_step, u8 *out, float *y) {
    __m256i words[4];
    for (int j = 0; j < 4; j++) {
        Ints bits = INTS(v + 8 * j), sign = bits & SIGN_BIT;
        Ints steps = (__builtin_convertvector((Floats)(bits ^ sign) * (1 / half_step), Ints) + 1) >> 1;
        INTS(y + 8 * j) = (Ints)(__builtin_convertvector(steps, Floats) * (2 * half_step)) | sign;
        words[j] = (__m256i)(steps | (Ints)((Words)sign >> 24));
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(words[0], words[1]), _mm256_packus_epi32(words[2], words[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    u32 sent = ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_add_epi8(bytes, bytes), _mm256_setzero_si256()));
    u8 payloads[32] ALIGNED;
    memcpy(payloads, &bytes, 32);
    int at = 0;
    for (int j = 0; j < 4; j++, sent >>= 8) {
        __m128i order = _mm_loadl_epi64((void *)marked_first[sent & 255]);
        write16(out + at, even_bits[sent & 255]);
        _mm_storel_epi64((void *)(out + at + 2), _mm_shuffle_epi8(_mm_loadl_epi64((void *)(payloads + 8 * j)), order));
        at += 2 + __builtin_popcount(sent & 255);
    }
    return at;
}

INLINE void unpack_eight(const u8 *in, float half_step, float *y) {
    int first = packed_bytes[in[0]];
    __m256i order = both_halves(spread[in[0]], spread[in[1]]);
    Ints words = (Ints)_mm256_shuffle_epi8(both_halves(in + 2, in + 2 + first), order);
    if (__builtin_expect(!(read16(in) & 0xAAAA), 1)) { /* No payload is wider than a byte. */
        Floats sizes = __builtin_convertvector(words & 127, Floats) * (2 * half_step);
        INTS(y) = (Ints)sizes | (Ints)((Words)(words & 128) << 24);
        return;
    }
    Words tags = ((Words){0} + read16(in)) >> 2 * LANES & 3;
    Words shift = 32 - 8 * tags, aligned = (Words)_mm256_sllv_epi32((__m256i)words, (__m256i)shift);
    Ints steps = (Ints)_mm256_srlv_epi32((__m256i)(aligned & SIZE_BITS), (__m256i)shift);
    Floats sizes = __builtin_convertvector(steps, Floats) * (2 * half_step);
    INTS(y) = pick(tags == 3, words, (Ints)sizes | ((Ints)aligned & SIGN_BIT));
}
#else
INLINE int pack_eight(const float *v, float half_step, u8 *out, float *y) {
    u32 tags = 0, tag, at = 2;
    for (int i = 0; i < 8; i++) {
        u32 word = bounded_word(v[i], half_step, &tag);
        memcpy(out + at, &word, 4);
        y[i] = bounded_value(word, tag, half_step);
        at += tag_bytes(tag);
        tags |= tag << 2 * i;
    }
    write16(out, tags);
    return at;
}

INLINE void unpack_eight(const u8 *in, float half_step, float *y) {
    u32 tags = read16(in), at = 2, word;
    for (int i = 0; i < 8; i++, at += tag_bytes(tags & 3), tags >>= 2) {
        memcpy(&word, in + at, 4);
        y[i] = tags & 3 ? bounded_value(word, tags & 3, half_step) : 0;
    }
}
#endif

/* It has the decoded values at hand, so it also gives those. */
static int pack_bounded(const Frame *frame, const float *v, const Group *group, u8 *out, float *y) {
    u8 body[BOUNDED_BYTES];
    float half_step = frame->level;
    i64 at = 0, i = 0, size = group->size;
#ifdef WITH_AVX2
    for (int narrow = group->peak * group->unit < 255 * half_step; narrow && i + 32 <= size; i += 32) {
        fetch_ahead(group->ahead[0], i);
        at += pack_narrow(v + i, half_step, body + at, y + i);
    }
#endif
    for (; i < size; i += 8) at += pack_eight(v + i, half_step, body + at, y + i);
    memcpy(out, body, at);
    return at;
}

/* The payload bytes that the four tags in a byte stand for. */
INLINE u8 bytes_for(u8 tags) {
    u8 pairs = (tags & 0x33) + (tags >> 2 & 0x33), whole = tags & tags >> 1 & 0x55;
    pairs += (whole & 0x11) + (whole >> 2 & 0x11);
    return (pairs & 15) + (pairs >> 4);
}

static int unpack_bounded(const Frame *frame, const u8 *in, int bytes, const Group *group, float *y) {
    u8 body[BOUNDED_BYTES], steps[BOUNDED_BYTES];
    float half_step = frame->level;
    i64 at = 0, i = 0, size = group->size;
    memcpy(body, in, bytes);
    memset(body + bytes, 0, 64);
    /* Each eight's place follows from the last. Taking every byte for tags keeps that chain short. */
    for (i64 byte = 0; byte < (bytes + 31) / 32 * 32; byte++)
        steps[byte] = 2 + bytes_for(body[byte]) + bytes_for(body[byte + 1]);
    for (; i + 32 <= size && at + 3 * 34 < bytes; i += 32) {
        fetch_ahead(group->ahead[1], i);
        for (int j = 0; j < 32; j += 8, at += steps[at]) unpack_eight(body + at, half_step, y + i + j);
    }
    for (; i < size && at < bytes; i += 8, at += steps[at]) {
        fetch_ahead(group->ahead[1], i);
        unpack_eight(body + at, half_step, y + i);
    }
    return i >= size && at == bytes;
}
