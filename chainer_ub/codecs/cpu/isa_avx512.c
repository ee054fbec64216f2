#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,bmi,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,bmi,popcnt")
#endif

#define WIDTH 16
#define NAME(name) ub_##name##_avx512
#include "frame.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
