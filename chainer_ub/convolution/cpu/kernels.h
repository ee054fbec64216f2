/* Every kernel, in float32 and float64, for the instruction set that the including file names
 * with ISA, VECTOR_BYTES, VECTOR_REGISTERS and IN_REGISTER, and perhaps STREAM and END_STREAM. */
#define JOIN_(name, isa, bytes) ub_##name##_##isa##_##bytes
#define JOIN(name, isa, bytes) JOIN_(name, isa, bytes)
#define NAME(name) JOIN(name, ISA, REAL_BYTES)

#ifndef STREAM
#define STREAM(to, value) (AT(to) = (value))
#define END_STREAM() (void)0
#endif

#ifndef real
#define real float
#define REAL_BYTES 4
#include "kernels.h"
#undef real
#undef REAL_BYTES
#define real double
#define REAL_BYTES 8
#endif

#include "vector.h"

#include "planes.h"

#include "direct.h"
#include "im2col.h"
#include "products.h"

#include "lanes.h"
#include "panels.h"
#include "points.h"
#include "strips.h"
#include "tiles.h"

#include "filters.h"

#include "elementwise.h"
#include "normalization.h"
#include "pooling.h"
