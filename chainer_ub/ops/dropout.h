/* Dropout's mask, from the numbers that NumPy's Mersenne Twister would give `rand`.
 *
 * Each number is 27 bits of one word and 26 of the next. The second word only breaks ties. */

#if ONCE
#define TWISTER_WORDS 624
#define TWISTS_AT_ONCE 4

/* A value is kept if its 53 bits are at least `threshold`. */
typedef struct { i64 size, threshold; double scale; } DropoutDraw;

INLINE uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return word ^ (word >> 18);
}

/* Appends `count` words to a state. NumPy's update in place is this one recurrence. */
static void twist(uint32_t *words, i64 count) {
    for (i64 i = 0; i < count; i++) {
        const uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7fffffff);
        words[i + TWISTER_WORDS] = words[i + 397] ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
    }
}
#endif

INLINE void NAME(keep_or_drop)(const DropoutDraw *d, const uint32_t *restrict words,
                               real *restrict mask, i64 count) {
    const int32_t high = d->threshold >> 26;
    const real scale = d->scale;
    int32_t ties = 0;
    for (i64 i = 0; i < count; i++) {
        const int32_t bits = tempered(words[2 * i]) >> 5;
        mask[i] = bits > high ? scale : 0;
        ties |= -(bits == high);
    }
    for (i64 i = 0; ties && i < count; i++) {
        const i64 bits = (i64)(tempered(words[2 * i]) >> 5) << 26 | tempered(words[2 * i + 1]) >> 6;
        mask[i] = bits >= d->threshold ? scale : 0;
        __asm__(""); /* Too rare to vectorize. */
    }
}

/* `state` is the generator's words, and then how many of them are spent. Each number depends on
 * those before it, so one thread draws them all. */
EXPORT void NAME(dropout_mask)(int threads, const DropoutDraw *d, real *mask, uint32_t *state) {
    _Alignas(64) uint32_t words[(1 + TWISTS_AT_ONCE) * TWISTER_WORDS];
    i64 spent = state[TWISTER_WORDS];
    memcpy(words, state, TWISTER_WORDS * sizeof *words);
    for (i64 left = d->size; left;) {
        const i64 fresh = MIN(TWISTS_AT_ONCE, (spent + 2 * left - 1) / TWISTER_WORDS) * TWISTER_WORDS;
        const i64 count = MIN(left, (TWISTER_WORDS + fresh - spent) / 2);
        twist(words, fresh);
        NAME(keep_or_drop)(d, words + spent, mask, count);
        memmove(words, words + fresh, TWISTER_WORDS * sizeof *words);
        mask += count, left -= count, spent += 2 * count - fresh;
    }
    memcpy(state, words, TWISTER_WORDS * sizeof *words);
    state[TWISTER_WORDS] = spent;
}
