/* Coding runs at the speed of memory, so wider vectors would have little to add. */
#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,popcnt")
#endif

#define WITH_AVX2
#define EXPORTED(name) __attribute__((visibility("default"))) ub_##name##_avx2
#include "frame.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
