/* A payload, in one pass over memory. Threads take runs of its groups. */
#include "pool.h"

#include "../format.h"

#include "vectors.h"

#include "fields.h"

#include "bounded.h"
#include "dense.h"
#include "signs.h"
#include "sparse.h"

#include "group.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire format is little-endian."
#endif

enum { MOST_RUNS = 128, RUNS_PER_THREAD = 4, SUMMED_AT_ONCE = 8192, LEAST_AHEAD = 2048 };

/* Neighbouring groups, and the bytes of the payload that their bodies take. */
typedef struct {
    i64 first, end, start_byte, end_byte;
    i64 summed_to; /* The bytes before this one are in `sum`. */
    u32 sum;
    int is_malformed;
} Run;

typedef struct {
    const Frame *frame;
    Run *runs;
    u8 *payload, *index;
    u32 seed;
    const float *x;
    float *residual;
    Sink sink;
} Job;

/* What bytes `start` to `end` add to the checksum. It is linear, so a word may be split. */
static u32 sum_bytes(const u8 *data, i64 start, i64 end) {
    u32 sum = 0, word;
    for (; start < end && start % 4; start++) sum += ((u32)data[start] << start % 4 * 8) * (u32)(start / 4 * 2 + 1);
    for (; start < end && end % 4; end--) sum += ((u32)data[end - 1] << (end - 1) % 4 * 8) * (u32)((end - 1) / 4 * 2 + 1);
    u32 weight = start / 4 * 2 + 1;
    for (i64 i = start / 4; i < end / 4; i++, weight += 2) {
        memcpy(&word, data + 4 * i, 4);
        sum += word * weight;
    }
    return sum;
}

static i64 groups_in_row(const Frame *frame) { return (frame->columns + frame->group - 1) / frame->group; }
static i64 count_groups(const Frame *frame) { return frame->rows * groups_in_row(frame); }

/* The most that the bodies of the first so many groups take. */
static i64 most_bytes_of(const Frame *frame, i64 groups) {
    i64 in_row = groups_in_row(frame), row_bytes = frame->columns / frame->group * frame->full_bytes + frame->tail_bytes;
    return groups ? groups / in_row * row_bytes + groups % in_row * frame->full_bytes : 0;
}

static i64 most_body_bytes(const Frame *frame) { return most_bytes_of(frame, count_groups(frame)); }

static i64 payload_bytes(const Frame *frame, i64 body_bytes) {
    return (body_bytes + 2 * count_groups(frame) * frame->indexed + 3) / 4 * 4 + 8;
}

/* Returns the place of a group's first value. */
static i64 find_group(const Frame *frame, i64 number, i64 *column) {
    *column = number % groups_in_row(frame) * frame->group;
    return number / groups_in_row(frame) * frame->columns + *column;
}

/* Sizes the next group of a row, and returns the most that its body takes. */
INLINE int next_group(const Frame *frame, i64 *column, Group *group) {
    i64 left = frame->columns - *column;
    group->size = left < frame->group ? left : frame->group;
    *column = left == group->size ? 0 : *column + group->size;
    return left < frame->group ? frame->tail_bytes : frame->full_bytes;
}

/* The address to fetch while a group is coded: that of the next, or further if groups are short. */
INLINE i64 ahead_of(const float *values, const Group *group) {
    return (i64)values + 4 * (group->size > LEAST_AHEAD ? group->size : LEAST_AHEAD);
}

/* Each run starts where it would if all bodies took their most. Returns how many there are. */
static i64 cut_runs(const Frame *frame, int threads, Run *runs) {
    i64 groups = count_groups(frame), count = threads > 1 ? RUNS_PER_THREAD * threads : 1;
    count = count < MOST_RUNS ? count : MOST_RUNS, count = count < groups ? count : groups;
    for (i64 i = 0; i < count; i++) {
        i64 first = groups * i / count, end = groups * (i + 1) / count, start = most_bytes_of(frame, first);
        runs[i] = (Run){first, end, start, most_bytes_of(frame, end), start, 0, 0};
    }
    return count;
}

static void encode_run(const void *shared, i64 index, int thread) {
    const Job *job = shared;
    const Frame *frame = job->frame;
    Run run = job->runs[index];
    Group group = {.seed = job->seed};
    i64 column, at = find_group(frame, run.first, &column), used = run.start_byte;
    int stays = !frame->indexed || index == 0; /* Then its bytes are summed while in the cache. */
    for (i64 number = run.first; number < run.end; number++, at += group.size) {
        int bytes = next_group(frame, &column, &group);
        float *residual = job->residual ? job->residual + at : 0;
        group.number = number;
        group.ahead[0] = ahead_of(job->x + at, &group);
        group.ahead[1] = residual ? ahead_of(residual, &group) : group.ahead[0];
        used += bytes = encode_group(frame, job->x + at, residual, &group, bytes, job->payload + used);
        if (frame->indexed) write16(job->index + 2 * number, bytes);
        if (stays && (used - run.summed_to >= SUMMED_AT_ONCE || number + 1 == run.end))
            run.sum += sum_bytes(job->payload, run.summed_to, used), run.summed_to = used;
    }
    run.end_byte = used;
    job->runs[index] = run;
}

/* `out` has room for the longest payload. If x is the residual itself, it counts once. */
EXPORT i64 NAME(encode)(int threads, const Frame *frame, const float *x, float *residual, u32 seed, u8 *out) {
    Run runs[MOST_RUNS];
    Job job = {frame, runs, out, out + most_body_bytes(frame), seed, .x = x, .residual = residual};
    i64 count = cut_runs(frame, threads, runs), used = 0, summed_to = 0;
    ub_parallel(threads, count, encode_run, &job);
    u32 check = frame->key;
    for (Run *run = runs; run < runs + count; run++) {
        if (run->start_byte != used) memmove(out + used, out + run->start_byte, run->end_byte - run->start_byte);
        used += run->end_byte - run->start_byte;
        if (run->summed_to > run->start_byte) check += run->sum, summed_to = used;
    }
    i64 size = payload_bytes(frame, used), index_bytes = 2 * count_groups(frame) * frame->indexed;
    memmove(out + size - 8 - index_bytes, job.index, index_bytes);
    memset(out + used, 0, size - 8 - index_bytes - used);
    memcpy(out + size - 8, &seed, 4);
    check += sum_bytes(out, summed_to, size - 4);
    memcpy(out + size - 4, &check, 4);
    return size;
}

/* Gives the runs the places that the index says. Returns 0 if it does not fit the payload. */
static int follow_index(const Job *job, i64 count, i64 size) {
    i64 column = 0, used = 0;
    Group group;
    for (Run *run = job->runs; run < job->runs + count; run++) {
        run->start_byte = used;
        for (i64 number = run->first; number < run->end; number++) {
            int bytes = read16(job->index + 2 * number);
            if (bytes > next_group(job->frame, &column, &group)) return 0;
            used += bytes;
        }
        run->end_byte = used;
    }
    return payload_bytes(job->frame, used) == size;
}

static void sum_run(const void *shared, i64 index, int thread) {
    const Job *job = shared;
    Run *run = job->runs + index;
    run->sum = sum_bytes(job->payload, run->start_byte, run->end_byte);
}

static void decode_run(const void *shared, i64 index, int thread) {
    const Job *job = shared;
    const Frame *frame = job->frame;
    Run *run = job->runs + index;
    Group group = {.seed = job->seed};
    const u8 *body = job->payload + run->start_byte;
    i64 column;
    Sink sink = job->sink;
    sink.values += find_group(frame, run->first, &column);
    for (i64 number = run->first; number < run->end; number++, sink.values += group.size) {
        int bytes = next_group(frame, &column, &group);
        if (frame->indexed) bytes = read16(job->index + 2 * number);
        group.number = number;
        group.ahead[1] = ahead_of(sink.values, &group);
        if (!decode_group(frame, body, bytes, &group, sink)) {
            run->is_malformed = 1;
            return;
        }
        body += bytes;
    }
}

/* Writes or adds scale * values to `out`. Returns 0, or what is wrong with the payload. */
EXPORT i64 NAME(decode)(int threads, const Frame *frame, const u8 *payload, i64 size, float *out, float scale, int accumulate) {
    i64 most = most_body_bytes(frame);
    if (size % 4 || size > payload_bytes(frame, most)) return BAD_LENGTH;
    if (size < payload_bytes(frame, frame->indexed ? 0 : most)) return BAD_LENGTH;
    Run runs[MOST_RUNS];
    u8 *trailer = (u8 *)payload + size - 8;
    Job job = {frame, runs, (u8 *)payload, trailer - 2 * count_groups(frame) * frame->indexed, .sink = {out, scale, accumulate}};
    memcpy(&job.seed, trailer, 4);
    i64 count = cut_runs(frame, threads, runs);
    int fits = !frame->indexed || follow_index(&job, count, size);
    i64 summed = fits ? count : 0;
    ub_parallel(threads, summed, sum_run, &job);
    u32 check = frame->key + sum_bytes(payload, summed ? runs[summed - 1].end_byte : 0, size - 4);
    for (i64 i = 0; i < summed; i++) check += runs[i].sum;
    if (memcmp(&check, trailer + 4, 4)) return BAD_CHECKSUM;
    if (!fits) return BAD_INDEX;
    ub_parallel(threads, count, decode_run, &job);
    for (i64 i = 0; i < count; i++)
        if (runs[i].is_malformed) return BAD_GROUP;
    return 0;
}
