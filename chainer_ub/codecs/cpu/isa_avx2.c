#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,bmi,f16c,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,bmi,f16c,popcnt")
#endif

#define WIDTH 8
#define NAME(name) ub_##name##_avx2
#include "frame.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
