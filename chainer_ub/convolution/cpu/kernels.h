/* Convolution's kernels. A checksum of their library is part of every measurement's key. */
#if ONCE
/* Never inlined, which keeps its registers for its own loop, and the build short. */
#define APART __attribute__((noinline)) static

#include "jobs.h"
#include "lines.h"
#endif
#include "vector.h"

#include "masks.h"
#include "planes.h"

#include "apart.h"
#include "bias.h"
#include "direct.h"
#include "folds.h"
#include "im2col.h"
/* Built here as well, so that the checksum covers all that a pass runs. */
#include "../../ops/products.h"

#include "pieces.h"

#include "packed.h"

#include "depthwise.h"

#include "lanes.h"
#include "panels.h"
#include "points.h"
#include "strips.h"

#include "filters.h"

#include "tiles.h"
#include "signals.h"
