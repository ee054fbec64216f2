#include <math.h>
#include <string.h>

#define WIDTH 4 /* SSE2 or NEON. */
#define NAME(name) ub_##name##_baseline
#include "frame.h"
