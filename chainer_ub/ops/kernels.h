/* The ops' kernels. Python reads each job's struct from its header, so keep those plain. */
#include "vector.h"

#include "accumulation.h"
#include "normalization.h"

/* Each of these builds on those before it. */
#include "elementwise.h"
#include "dropout.h"
#include "lines.h"
#include "softmax.h"
#include "group_normalization.h"
#include "copies.h"
#include "update.h"
#include "pooling.h"
#include "products.h"
#include "matmul.h"
#include "lstm.h"
#include "recurrent.h"
