/* The C ABI of every kernel library. It is private to the package: onednn_ops/_backends/abi.py
 * mirrors it, and ONEDNN_OPS_ABI_VERSION goes up with each change.
 *
 * The caller checks arguments and allocates. Strides count elements. A function that returns a
 * string returns null on success, and otherwise a message that lasts until the thread's next call.
 */
#ifndef ONEDNN_OPS_H_
#define ONEDNN_OPS_H_

#include <stdint.h>

#define ONEDNN_OPS_ABI_VERSION 1
#define ONEDNN_OPS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum OnednnOpsType { kFloat32, kBFloat16, kFloat16, kInt32, kInt64 };

enum OnednnOpsAlgorithm {
  kIdentity,
  kRelu,
  kTanh,
  kElu,
  kSquare,
  kAbs,
  kSqrt,
  kLinear,
  kSoftRelu,
  kLogistic,
  kExp,
  kGeluTanh,
  kSwish,
  kLog,
  kClip,
  kClipV2,
  kPow,
  kGeluErf,
  kRound,
  kMish,
  kHardswish,
  kHardsigmoid
};

/* The dimension of a product that the groups divide between them. */
enum OnednnOpsRagged { kRaggedNone, kRaggedRows, kRaggedDepth };

enum OnednnOpsEngine { kEngineAuto, kEnginePortable, kEngineHopper, kEngineXe, kEngineXeHpg };

/* A SYCL engine's tile shapes. One that lacks a shape, or cannot use it, takes a larger one. */
enum OnednnOpsShape { kShapeAuto, kShapeDecode, kShapeMedium, kShapeLarge };

/* A stack of matrices. A null `data` stands for an absent one. */
typedef struct {
  void* data;
  int64_t group_stride, row_stride, col_stride;
  int32_t type;
} OnednnOpsMatrix;

/* `ends` is dense and holds each group's end; it is null where nothing is ragged. Kernels raise
 * each end to the one before it, and cut it to the ragged dimension's size. */
typedef struct {
  const void* ends;
  int64_t count;
  int32_t type;
} OnednnOpsGroups;

typedef struct {
  int32_t algorithm;
  float alpha, beta;
} OnednnOpsEltwise;

/* out[g] = activation(a[g] @ b[g] + bias[g]), with a [m, k] and b [k, n].
 * A matrix that has the ragged dimension is shared by the groups, so its group stride is 0.
 * `out` and `pre_activation` have dense rows. Their rows past the last group are set to zero. */
typedef struct {
  OnednnOpsMatrix a, b, bias, out, pre_activation;
  OnednnOpsGroups groups;
  int64_t m, n, k;
  int32_t ragged;
  OnednnOpsEltwise activation;
} OnednnOpsProduct;

/* out = grad * activation'(pre_activation). `out` has dense rows, and may be `pre_activation`. */
typedef struct {
  OnednnOpsMatrix grad, pre_activation, out;
  int64_t rows, cols;
  OnednnOpsEltwise activation;
} OnednnOpsEltwiseBackward;

/* Row g of `out`, which has dense rows, is the sum of group g's rows of `in`. */
typedef struct {
  OnednnOpsMatrix in, out;
  OnednnOpsGroups groups;
  int64_t rows, cols;
} OnednnOpsGroupSums;

/* Where and how a call runs.
 * An XMX engine's library has the product alone. It leaves `ran` null and launches nothing for a
 * problem that it does not support, or whose variant is not among the `trusted`. */
typedef struct {
  void* stream;          /* a sycl::queue* or a CUstream */
  int32_t* tile_counter; /* device memory for one integer, with any value; may be null */
  const char* ran;       /* set by the call: the instruction set, or the engine and its shape */
  uint64_t trusted;      /* a bit for each XMX kernel variant that may be launched */
  uint64_t variant;      /* set by the call: the bit of the XMX kernel that fits, if one does */
  int32_t device;        /* CUDA ordinal */
  int32_t threads;       /* CPU threads */
  int32_t engine;        /* used for every problem that it supports */
  int32_t shape;         /* the call sets it to the one that it chose */
} OnednnOpsContext;

ONEDNN_OPS_API int32_t onednn_ops_abi_version(void);
ONEDNN_OPS_API const char* onednn_ops_product(const OnednnOpsProduct*, OnednnOpsContext*);
ONEDNN_OPS_API const char* onednn_ops_eltwise_backward(const OnednnOpsEltwiseBackward*,
                                                       OnednnOpsContext*);
ONEDNN_OPS_API const char* onednn_ops_group_sums(const OnednnOpsGroupSums*, OnednnOpsContext*);

/* The CPU libraries alone: the best instruction set here. 0 is baseline, 1 AVX2, 2 AVX-512. */
ONEDNN_OPS_API int32_t onednn_ops_cpu_level(void);

/* The SYCL library alone: an in-order queue on the CPU device, and a wait for a queue's work. */
ONEDNN_OPS_API const char* onednn_ops_cpu_queue(void** queue);
ONEDNN_OPS_API const char* onednn_ops_wait(void* queue);

#ifdef __cplusplus
}
#endif

#endif
