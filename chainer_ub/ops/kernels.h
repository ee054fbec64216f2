/* The ops' kernels. Python reads each job's struct from its header, so keep those plain. */
#include "vector.h"

#include "elementwise.h"
#include "normalization.h"
#include "pooling.h"
#include "products.h"

/* Each of these builds on those before it. */
#include "matmul.h"
#include "lstm.h"
#include "recurrent.h"
