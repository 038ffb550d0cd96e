/* The kernels, each after those that it uses. The including file has defined its instruction set's parts. */

#include "activation.h"
#include "attention.h"
#include "float_linear.h"
#include "full_attention.h"
#include "linear.h"

#include "adapters.h"
#include "norm.h"
#include "projection.h"

#include "block.h"
#include "decoder.h"
#include "encoder.h"
