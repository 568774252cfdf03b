// The kernels that every device can compile.
#pragma once
#include "sycl/gemm/portable/decode.hpp"
#include "sycl/gemm/portable/tiled.hpp"
#include "sycl/ops/dequantize.hpp"
#include "sycl/ops/gradients.hpp"
#include "sycl/ops/moe.hpp"
#include "sycl/ops/prelu.hpp"
#include "sycl/ops/prelu_integers.hpp"
#include "sycl/ops/quantize/blocks.hpp"
#include "sycl/ops/quantize/bytes.hpp"
#include "sycl/ops/quantize/dense.hpp"
#include "sycl/ops/route.hpp"
