/* Reads frames from stdin. Encodes into, and decodes from, heap blocks of the exact size, so that
   a sanitizer sees any stray access. Forged payloads get a right checksum to reach the decoders. */
#include <stdio.h>
#include <stdlib.h>

#include SOURCE

/* Backwards, so that no run relies on an earlier one. */
void ub_parallel(int threads, i64 count, Task task, const void *job) {
    while (count--) task(job, count, 0);
}

static u32 below(u32 limit) {
    static u32 counter;
    return mix(++counter) % limit;
}

int main(int count, char **arguments) {
    Frame frame;
    long accepted = 0, refused = 0;
    while (fread(&frame, sizeof frame, 1, stdin)) {
        i64 values = frame.rows * frame.columns;
        float *x = malloc(4 * values), *out = calloc(values, 4);
        u8 *sound = malloc(payload_bytes(&frame, most_body_bytes(&frame)));
        i64 size = 0;
        for (int trial = 0; trial < atoi(arguments[1]); trial++) {
            if (trial % 50 == 0) { /* Any bits at all, or a few small values with many ties. */
                for (i64 i = 0; i < values; i++)
                    x[i] = trial % 100 ? float_of(below(~0u)) : ((int)below(9) - 4) / 512.0f;
                size = ENCODE(1 + trial % 3, &frame, x, x, trial, sound);
                if (DECODE(1 + trial % 3, &frame, sound, size, out, 1, 0)) return 1;
            }
            i64 length = below(4) ? size : below(size + 16);
            u8 *forged = malloc(length);
            for (i64 i = 0; i < length; i++) {
                i64 from = i < length / 2 ? i : size - length + i; /* The index stays at the end. */
                forged[i] = from >= 0 && from < size ? sound[from] : below(256);
            }
            for (int harm = below(4) ? 1 + below(3) : length; length && harm; harm--)
                forged[below(2) ? below(length) : below(length < 40 ? length : 40)] = below(256);
            if (length >= 4) {
                u32 check = frame.key + sum_bytes(forged, 0, length / 4 * 4 - 4);
                memcpy(forged + length - 4, &check, 4);
            }
            *(DECODE(1 + trial % 3, &frame, forged, length, out, 1, trial % 2) ? &refused : &accepted) += 1;
            free(forged);
        }
        free(x), free(out), free(sound);
    }
    printf("%ld %ld\n", accepted, refused);
}
