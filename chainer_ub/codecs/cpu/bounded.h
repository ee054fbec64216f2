/* INCEPTIONN: 16 tag bits, then the payloads, for each eight values. A body is read in a buffer
   with room to spare, so that whole vectors can be moved. */
enum { BOUNDED_BYTES = 1024 / 8 * 34 + 64 };

#if WIDTH > 4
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

typedef int EightInts __attribute__((vector_size(32), aligned(4), may_alias));
typedef u32 EightWords __attribute__((vector_size(32), aligned(4), may_alias));
#define PICK_EIGHT(mask, yes, no) ((EightInts)_mm256_blendv_ps((__m256)(no), (__m256)(yes), (__m256)(mask)))

/* Like all that pack here, it also writes what was lost, unless `error` is null. */
INLINE int pack_eight(const float *v, float half_step, u8 *out, float *error) {
    EightInts bits = (EightInts)EIGHT(v), sign = bits & SIGN_BIT;
    Eight halves = (Eight)(bits & SIZE_BITS) * (1 / half_step);
    EightInts steps = ((EightInts)_mm256_cvttps_epi32(_mm256_min_ps(halves, _mm256_set1_ps(65535))) + 1) >> 1;
    EightInts some = steps > 0, wide = steps > 127, whole = steps > 32767;
    EightInts words = steps | PICK_EIGHT(wide, (EightWords)sign >> 16, (EightWords)sign >> 24);
    u32 tags = even_bits[_mm256_movemask_ps((__m256)(some ^ wide ^ whole))] | even_bits[_mm256_movemask_ps((__m256)wide)] << 1;
    __m256i order = both_halves(squeeze[tags & 255], squeeze[tags >> 8]);
    __m256i packed = _mm256_shuffle_epi8((__m256i)PICK_EIGHT(whole, bits, words), order);
    int first = packed_bytes[tags & 255];
    EightInts rounded = (EightInts)(__builtin_convertvector(steps, Eight) * (2 * half_step)) | sign;
    if (error) EIGHT(error) = (Eight)bits - (Eight)PICK_EIGHT(whole, bits, rounded);
    write16(out, tags);
    _mm_storeu_si128((void *)(out + 2), _mm256_castsi256_si128(packed));
    _mm_storeu_si128((void *)(out + 2 + first), _mm256_extracti128_si256(packed, 1));
    return 2 + first + packed_bytes[tags >> 8];
}

/* A group whose payloads are a byte at most, as in nearly all. Returns the bytes of its whole blocks. */
INLINE i64 pack_narrow(const float *v, Group group, float half_step, u8 *out, float *error) {
    u8 payloads[1024] ALIGNED, sent[1024 / 8];
    i64 size = group.size / BLOCK * BLOCK;
    for (i64 i = 0; i < size; fetch_ahead(group.ahead[0], i), i += BLOCK) {
        Ints words[VECTORS];
        EACH_VECTOR(j) {
            Ints bits = INTS(v + i + WIDTH * j), sign = bits & SIGN_BIT;
            Ints steps = (__builtin_convertvector((Floats)(bits ^ sign) * (1 / half_step), Ints) + 1) >> 1;
            Ints rounded = (Ints)(__builtin_convertvector(steps, Floats) * (2 * half_step)) | sign;
            if (error) FLOATS(error + i + WIDTH * j) = (Floats)bits - (Floats)rounded;
            words[j] = steps | sign >> 24;
        }
        __m256i bytes = as_bytes(words);
        u32 marks = ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_add_epi8(bytes, bytes), _mm256_setzero_si256()));
        memcpy(payloads + i, &bytes, BLOCK);
        memcpy(sent + i / 8, &marks, 4);
    }
    u8 *at = out;
    for (i64 first = 0; first < size / 8; fetch_ahead(group.ahead[1], 8 * first), first += BLOCK / 8)
        for (i64 eight = first, j = 0; j < BLOCK / 8; eight++, j++) {
            i64 marks = sent[eight];
            write16(at, even_bits[marks]);
            _mm_storel_epi64((void *)(at + 2), _mm_shuffle_epi8(BYTES_8(payloads + 8 * eight), BYTES_8(marked_first[marks])));
            at += 2 + __builtin_popcountll(marks);
        }
    return at - out;
}

INLINE Eight unpack_eight(const u8 *in, float half_step) {
    int first = packed_bytes[in[0]];
    __m256i order = both_halves(spread[in[0]], spread[in[1]]);
    EightWords words = (EightWords)_mm256_shuffle_epi8(both_halves(in + 2, in + 2 + first), order);
    if (__builtin_expect(!(read16(in) & 0xAAAA), 1)) { /* No payload is wider than a byte. */
        Eight sizes = __builtin_convertvector((EightInts)words & 127, Eight) * (2 * half_step);
        return (Eight)((EightWords)sizes | (words & 128) << 24);
    }
    EightWords tags = ((EightWords){0} + read16(in)) >> (EightWords){0, 2, 4, 6, 8, 10, 12, 14} & 3;
    EightWords shift = 32 - 8 * tags, aligned = (EightWords)_mm256_sllv_epi32((__m256i)words, (__m256i)shift);
    EightInts steps = (EightInts)_mm256_srlv_epi32((__m256i)(aligned & SIZE_BITS), (__m256i)shift);
    Eight sizes = __builtin_convertvector(steps, Eight) * (2 * half_step);
    return (Eight)PICK_EIGHT(tags == 3, words, (EightInts)sizes | ((EightInts)aligned & SIGN_BIT));
}
#else
INLINE int pack_eight(const float *v, float half_step, u8 *out, float *error) {
    u32 tags = 0, tag, at = 2;
    for (int i = 0; i < 8; i++) {
        u32 word = bounded_word(v[i], half_step, &tag);
        memcpy(out + at, &word, 4);
        if (error) error[i] = v[i] - bounded_value(word, tag, half_step);
        at += tag_bytes(tag);
        tags |= tag << 2 * i;
    }
    write16(out, tags);
    return at;
}

INLINE Eight unpack_eight(const u8 *in, float half_step) {
    float y[8];
    u32 tags = read16(in), at = 2, word;
    for (int i = 0; i < 8; i++, at += tag_bytes(tags & 3), tags >>= 2) {
        memcpy(&word, in + at, 4);
        y[i] = tags & 3 ? bounded_value(word, tags & 3, half_step) : 0;
    }
    return EIGHT(y);
}
#endif

static int pack_bounded(const Frame *frame, const float *v, Group group, u8 *out, float *error) {
    float half_step = frame->level;
    i64 at = 0, i = 0;
#if WIDTH > 4
    if (group.peak * group.unit < 255 * half_step)
        at = pack_narrow(v, group, half_step, out, error), i = group.size / BLOCK * BLOCK;
#endif
    for (; i < group.size; i += 8) {
        __builtin_prefetch((const char *)group.ahead[i / 8 % 2] + 4 * i);
        at += pack_eight(v + i, half_step, out + at, error ? error + i : 0);
    }
    return at;
}

INLINE void put_eight(Sink sink, i64 i, Eight values) {
    if (sink.accumulate) EIGHT(sink.values + i) += values * sink.scale;
    else EIGHT(sink.values + i) = values * sink.scale;
}

/* The payload bytes that the four tags in a byte stand for. */
INLINE u8 bytes_for(u8 tags) {
    u8 pairs = (tags & 0x33) + (tags >> 2 & 0x33), whole = tags & tags >> 1 & 0x55;
    pairs += (whole & 0x11) + (whole >> 2 & 0x11);
    return (pairs & 15) + (pairs >> 4);
}

static int unpack_bounded(const Frame *frame, const u8 *in, int bytes, Group group, Sink sink) {
    u8 body[BOUNDED_BYTES], steps[BOUNDED_BYTES];
    float half_step = frame->level;
    i64 at = 0, i = 0, size = group.size;
    memcpy(body, in, bytes);
    memset(body + bytes, 0, 64);
    /* Each eight's place follows from the last. Taking every byte for tags keeps that chain short. */
    for (i64 byte = 0; byte < (bytes + 31) / 32 * 32; byte++)
        steps[byte] = 2 + bytes_for(body[byte]) + bytes_for(body[byte + 1]);
    for (; i + 32 <= size && at + 3 * 34 < bytes; i += 32) {
        fetch_ahead(group.ahead[1], i);
        for (int j = 0; j < 32; j += 8, at += steps[at]) put_eight(sink, i + j, unpack_eight(body + at, half_step));
    }
    for (; i < size && at < bytes; i += 8, at += steps[at]) {
        fetch_ahead(group.ahead[1], i);
        put_eight(sink, i, unpack_eight(body + at, half_step));
    }
    return i >= size && at == bytes;
}
