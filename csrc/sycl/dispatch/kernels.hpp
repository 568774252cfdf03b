// The kernels that every device can compile.
#pragma once
#include "sycl/expand.hpp"
#include "sycl/gradients.hpp"
#include "sycl/moe.hpp"
#include "sycl/portable/decode.hpp"
#include "sycl/portable/tiled.hpp"
#include "sycl/prelu.hpp"
#include "sycl/prelu_integers.hpp"
#include "sycl/quantize/blocks.hpp"
#include "sycl/quantize/bytes.hpp"
#include "sycl/quantize/dense.hpp"
#include "sycl/route.hpp"
