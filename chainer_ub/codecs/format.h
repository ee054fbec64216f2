/* The parts of the wire format that the C and CUDA kernels share. It includes nothing, for NVRTC. */
#ifndef SCALAR
#define SCALAR static inline
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
#ifndef UB_POOL_H
typedef long long i64;
#endif

enum { EXACT, FP16, BF16, INT8, INT4, ONEBIT, ROTATED, THRESHOLD, ADAPTIVE, INCEPTIONN };
enum { BAD_LENGTH = 1, BAD_CHECKSUM, BAD_INDEX, BAD_GROUP };
enum { MOST_VALUES = 4096, SIZE_BITS = 0x7FFFFFFF, INFINITE = 0x7F800000, NOT_A_NUMBER = 0x7FC00000 };

typedef struct {
    i64 rows, columns, group, kind, indexed, full_bytes, tail_bytes, key, proportion, rice;
    float level, multiple;
} Frame;

/* Sums are taken in `unit`, a power of two near the peak; it is NaN if the group is not finite. */
typedef struct {
    int size;
    u32 number, seed;
    float peak, unit, inverse;
    i64 ahead[2]; /* On a CPU, where the next group's input and output are. */
} Group;

SCALAR u32 bits_of(float value) {
    u32 bits;
    memcpy(&bits, &value, 4);
    return bits;
}

SCALAR float float_of(u32 bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* A body may start at any address. */
SCALAR u32 read16(const u8 *at) {
    u16 bits;
    memcpy(&bits, at, 2);
    return bits;
}

SCALAR void write16(u8 *at, u32 bits) {
    u16 low = (u16)bits;
    memcpy(at, &low, 2);
}

SCALAR float read_float(const u8 *at) {
    float value;
    memcpy(&value, at, 4);
    return value;
}

SCALAR void write_float(u8 *at, float value) { memcpy(at, &value, 4); }

SCALAR int is_elementwise(const Frame *frame) {
    return frame->kind == EXACT || frame->kind == BF16 || frame->kind == INCEPTIONN;
}

/* Returns whether the group is finite. If not, its values have to be taken as zeros. */
SCALAR int set_unit(Group *group, int peak_bits) {
    int finite = peak_bits < INFINITE, exponent = peak_bits >> 23;
    exponent = exponent < 32 ? 32 : exponent > 253 ? 253 : exponent;
    group->inverse = float_of((u32)(254 - exponent) << 23);
    group->unit = float_of(finite ? (u32)exponent << 23 : (u32)NOT_A_NUMBER);
    group->peak = finite ? float_of(peak_bits) * group->inverse : 0;
    return finite;
}

SCALAR float mean_level(const Group *group, float total, int count) {
    return total / (float)(count > 1 ? count : 1) * group->unit;
}

SCALAR float finite_or_zero(float value) {
    return (int)(bits_of(value) & SIZE_BITS) < INFINITE ? value : 0;
}

/* To even, for sizes under 2^22. */
SCALAR int nearest(float value) { return (int)bits_of(value + 12582912.0f) - 0x4B400000; }

/* The value is finite and in range, so half precision needs no instruction of its own. */
SCALAR u32 to_half(float value) {
    u32 size = bits_of(value) & SIZE_BITS;
    u32 small = bits_of(float_of(size) + 0.5f) - 0x3F000000;
    u32 normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    return ((int)size < 113 << 23 ? small : normal) | (bits_of(value) >> 16 & 0x8000);
}

SCALAR float from_half(u32 half) {
    int size = half & 0x7FFF;
    u32 bits = size < 0x400 ? bits_of((float)size * (1.0f / 16777216)) : (size << 13) + (112u << 23);
    return float_of(bits | (half & 0x8000) << 16);
}

SCALAR u32 to_bfloat(float value) {
    int size = bits_of(value) & SIZE_BITS;
    int rounded = ((u32)size + 0x7FFF + (size >> 16 & 1)) >> 16;
    int upper = size > INFINITE ? 0x7FC0 : size == INFINITE ? 0x7F80 : rounded < 0x7F7F ? rounded : 0x7F7F;
    return upper | (bits_of(value) >> 16 & 0x8000);
}

SCALAR u32 mix(u32 word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

/* The random signs of values 32 * word and onward in a rotated group. */
SCALAR u32 random_signs(const Group *group, int word) {
    return mix(mix(group->seed) + group->number * 8 + word + 1);
}

SCALAR int rotated_width(int size) {
    int width = 8;
    while (width < size) width *= 2;
    return width;
}

SCALAR float threshold_level(const Frame *frame, const Group *group, float squares) {
    if (frame->level > 0) return frame->level + 0 * group->unit;
    float level = sqrtf(squares / (float)group->size) * frame->multiple;
    return (level < group->peak ? level : group->peak) * group->unit;
}

SCALAR int remainder_bits(int size, int count) {
    int width = 0;
    while (size / count >> (width + 1)) width++;
    return width;
}

/* An entry is twice a position, plus one if the value is negative. Returns the bytes written. */
SCALAR int pack_entries(const u16 *entries, int count, int size, int rice, u8 *out) {
    if (!rice || !count) {
        for (int i = 0; i < count; i++) write16(out + 2 * i, entries[i]);
        return 2 * count;
    }
    int width = remainder_bits(size, count), bytes = 2, held = 0;
    u32 bits = 0;
    write16(out, count);
    for (int unary = 0; unary < 2; unary++)
        for (int i = 0, next = 0; i < count; next = (entries[i++] >> 1) + 1) {
            u32 field = entries[i] - 2 * next;
            if (unary) {
                for (held += field >> (width + 1); held >= 8; held -= 8, bits >>= 8) out[bytes++] = (u8)bits;
                bits |= 1u << held++;
            } else {
                bits |= (field & ((2u << width) - 1)) << held;
                held += width + 1;
            }
            for (; held >= 8; held -= 8, bits >>= 8) out[bytes++] = (u8)bits;
        }
    if (held) out[bytes++] = (u8)bits;
    return bytes;
}

/* Adds scale times its sign's level at each sent position. Returns 0 if the body is malformed. */
SCALAR int scatter_entries(const u8 *body, int bytes, int size, int rice, float scale, float *y) {
    if (bytes < 8) return 0;
    float levels[2] = {read_float(body) * scale, read_float(body + 4) * scale};
    const u8 *data = body + 8;
    int next = 0;
    bytes -= 8;
    if (!rice || !bytes) {
        for (int at = 0; at + 1 < bytes; at += 2) {
            int entry = read16(data + at);
            if (entry >> 1 < next || entry >> 1 >= size) return 0;
            y[entry >> 1] += levels[entry & 1];
            next = (entry >> 1) + 1;
        }
        return bytes % 2 == 0;
    }
    int count = bytes > 2 ? read16(data) : 0;
    if (count == 0 || count > size) return 0;
    int width = remainder_bits(size, count), end = 8 * bytes, stop = 16 + count * (width + 1);
    for (int i = 0, at = 16; i < count; i++, at += width + 1, stop++) {
        int quotient = 0;
        for (; stop < end && !(data[stop >> 3] >> (stop & 7) & 1); stop++) quotient++;
        if (stop >= end) return 0;
        u32 field = 0;
        for (int byte = (at + width) >> 3; byte >= at >> 3; byte--) field = field << 8 | data[byte];
        field = field >> (at & 7) & ((2u << width) - 1);
        next += (quotient << width) + (field >> 1);
        if (next >= size) return 0;
        y[next++] += levels[field & 1];
    }
    return (stop + 7) / 8 == bytes;
}

SCALAR float sparse_background(const u8 *body) {
    float level = read_float(body);
    return level == level ? 0 : float_of(NOT_A_NUMBER);
}

SCALAR int tag_bytes(u32 tag) { return tag + (tag == 3); }

/* INCEPTIONN's payload for one value, with its tag. */
SCALAR u32 bounded_word(float value, float half_step, u32 *tag) {
    u32 bits = bits_of(value);
    float halves = float_of(bits & SIZE_BITS) * (1 / half_step);
    u32 steps = ((int)(halves < 65535 ? halves : 65535) + 1) >> 1;
    *tag = (steps > 0) + (steps > 127) + (steps > 32767);
    return *tag == 3 ? bits : steps | bits >> 31 << (*tag == 1 ? 7 : 15);
}

SCALAR float bounded_value(u32 word, u32 tag, float half_step) {
    int sign = tag == 1 ? 7 : 15;
    u32 size = bits_of((float)(int)(word & ((1u << sign) - 1)) * (2 * half_step));
    return float_of(tag == 3 ? word : size | word >> sign << 31);
}
