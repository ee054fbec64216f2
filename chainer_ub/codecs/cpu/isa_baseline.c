#include <math.h>
#include <string.h>

#define EXPORTED(name) __attribute__((visibility("default"))) ub_##name##_baseline
#include "frame.h"

__attribute__((visibility("default"))) int ub_has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("popcnt");
#else
    return 0;
#endif
}
