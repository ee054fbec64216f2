/* Convolution's kernels. A checksum of their library is part of every measurement's key. */
#if ONCE
#include "jobs.h"
#endif
#include "vector.h"

#include "planes.h"

#include "bias.h"
#include "direct.h"
#include "folds.h"
#include "im2col.h"
/* Built here as well, so that the checksum covers all that a pass runs. */
#include "../../ops/products.h"

#include "lanes.h"
#include "panels.h"
#include "points.h"
#include "strips.h"
#include "tiles.h"

#include "filters.h"
