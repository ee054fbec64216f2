/* The kernels for any processor (SSE2, NEON), and the test for the faster sets. */
#include "jobs.h"

#define ISA baseline
#define VECTOR_BYTES 16
#ifdef __aarch64__
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif
#define IN_REGISTER(v) (void)(v)
#include "kernels.h"

/* 0 for the baseline, 1 for AVX2, 2 for AVX-512. */
EXPORT int ub_instruction_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 2 : 1;
#endif
    return 0;
}
