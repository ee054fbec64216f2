/* Moves a block between vectors and narrow fields: signed bytes, nibbles that hold 8 more than
   their value, the upper halves of words, and half precision. */
#if WIDTH == 4
/* The compiler vectorizes these loops, but under Python's -fwrapv only with wide indices. */
#define EACH_VALUE(i, step) _Pragma("GCC unroll 1") for (i64 i = 0; i < BLOCK; i += step)
typedef int Lane __attribute__((may_alias));

INLINE void write_bytes(u8 *restrict out, const Ints *codes) { EACH_VALUE(i, 1) out[i] = ((Lane *)codes)[i]; }
INLINE void read_bytes(const u8 *restrict in, Ints *codes) { EACH_VALUE(i, 1) ((Lane *)codes)[i] = (signed char)in[i]; }

INLINE void write_nibbles(u8 *restrict out, const Ints *codes) {
    const Lane *code = (Lane *)codes;
    EACH_VALUE(i, 2) out[i / 2] = code[i] + 16 * code[i + 1] + 0x88;
}

INLINE void read_nibbles(const u8 *restrict in, Ints *codes) {
    Lane *code = (Lane *)codes;
    for (i64 i = 0; i < BLOCK / 2; i++) code[2 * i] = (in[i] & 15) - 8, code[2 * i + 1] = (in[i] >> 4) - 8;
}

INLINE void write_uppers(u8 *restrict out, const Ints *words) {
    EACH_VALUE(i, 1) write16(out + 2 * i, ((Lane *)words)[i] >> 16);
}

INLINE void read_uppers(const u8 *restrict in, Ints *words) {
    EACH_VALUE(i, 1) ((Lane *)words)[i] = read16(in + 2 * i) << 16;
}

INLINE void write_halves(u8 *restrict out, const Floats *values) {
    EACH_VALUE(i, 1) write16(out + 2 * i, to_half(float_of(((Lane *)values)[i])));
}

INLINE void read_halves(const u8 *restrict in, Floats *values) {
    EACH_VALUE(i, 1) ((Lane *)values)[i] = bits_of(from_half(read16(in + 2 * i)));
}
#else
#define BYTES_8(at) _mm_loadl_epi64((const void *)(at))
#define BYTES_16(at) _mm_loadu_si128((const void *)(at))
#define BYTES_32(at) _mm256_loadu_si256((const void *)(at))

#if WIDTH == 8
INLINE __m256i as_bytes(const Ints *codes) {
    __m256i low = _mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]);
    __m256i high = _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]);
    return _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE void read_bytes(const u8 *in, Ints *codes) {
    EACH_VECTOR(j) codes[j] = (Ints)_mm256_cvtepi8_epi32(BYTES_8(in + 8 * j));
}

INLINE void read_nibbles(const u8 *in, Ints *codes) {
    EACH_VECTOR(j) codes[j] = (ALL(bits_of(read_float(in + 4 * j))) >> (Ints){EACH_LANE(TIMES, 4)} & 15) - 8;
}

INLINE void write_uppers(u8 *out, const Ints *words) {
    for (int j = 0; j < VECTORS; j += 2) {
        __m256i packed = _mm256_packs_epi32((__m256i)(words[j] >> 16), (__m256i)(words[j + 1] >> 16));
        _mm256_storeu_si256((void *)(out + 16 * j), _mm256_permute4x64_epi64(packed, 0xD8));
    }
}

INLINE void read_uppers(const u8 *in, Ints *words) {
    EACH_VECTOR(j) words[j] = (Ints)((Words)_mm256_cvtepu16_epi32(BYTES_16(in + 16 * j)) << 16);
}

INLINE void write_halves(u8 *out, const Floats *values) {
    EACH_VECTOR(j) _mm_storeu_si128((void *)(out + 16 * j), _mm256_cvtps_ph(values[j], _MM_FROUND_TO_NEAREST_INT));
}

INLINE void read_halves(const u8 *in, Floats *values) { EACH_VECTOR(j) values[j] = _mm256_cvtph_ps(BYTES_16(in + 16 * j)); }
#else
INLINE __m256i as_bytes(const Ints *codes) {
    __m256i low = _mm256_castsi128_si256(_mm512_cvtepi32_epi8((__m512i)codes[0]));
    return _mm256_inserti128_si256(low, _mm512_cvtepi32_epi8((__m512i)codes[1]), 1);
}

INLINE void read_bytes(const u8 *in, Ints *codes) {
    EACH_VECTOR(j) codes[j] = (Ints)_mm512_cvtepi8_epi32(BYTES_16(in + 16 * j));
}

INLINE void read_nibbles(const u8 *in, Ints *codes) {
    EACH_VECTOR(j) {
        __m512i pairs = _mm512_cvtepu8_epi64(BYTES_8(in + 8 * j));
        codes[j] = (((Ints)pairs | (Ints)_mm512_slli_epi64(pairs, 28)) & 15) - 8;
    }
}

INLINE void write_uppers(u8 *out, const Ints *words) {
    EACH_VECTOR(j) _mm256_storeu_si256((void *)(out + 32 * j), _mm512_cvtepi32_epi16((__m512i)(words[j] >> 16)));
}

INLINE void read_uppers(const u8 *in, Ints *words) {
    EACH_VECTOR(j) words[j] = (Ints)((Words)_mm512_cvtepu16_epi32(BYTES_32(in + 32 * j)) << 16);
}

INLINE void write_halves(u8 *out, const Floats *values) {
    EACH_VECTOR(j) _mm256_storeu_si256((void *)(out + 32 * j), _mm512_cvtps_ph(values[j], _MM_FROUND_TO_NEAREST_INT));
}

INLINE void read_halves(const u8 *in, Floats *values) { EACH_VECTOR(j) values[j] = _mm512_cvtph_ps(BYTES_32(in + 32 * j)); }
#endif

INLINE void write_bytes(u8 *out, const Ints *codes) { _mm256_storeu_si256((void *)out, as_bytes(codes)); }

INLINE void write_nibbles(u8 *out, const Ints *codes) {
    __m256i nibbles = _mm256_add_epi8(as_bytes(codes), _mm256_set1_epi8(8));
    __m256i pairs = _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(1 | 16 << 8));
    _mm_storeu_si128((void *)out, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}
#endif
