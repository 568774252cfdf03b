/* The C ABI of every kernel library. It is private to the package: onednn_ops/_runtime/abi.py
 * mirrors it, and ONEDNN_OPS_ABI_VERSION goes up with each change.
 *
 * The caller checks arguments and allocates. Strides count elements. A function that returns a
 * string returns null on success, and otherwise a message that lasts until the thread's next call.
 */
#ifndef ONEDNN_OPS_H_
#define ONEDNN_OPS_H_

#include <stdint.h>

#define ONEDNN_OPS_ABI_VERSION 5
#define ONEDNN_OPS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum OnednnOpsType {
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt32,
  kInt64,
  kInt8,
  kUInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kE8M0,
  kFloat4E2M1,
  kUInt4
};

enum OnednnOpsFormat {
  kFormatNone,
  kFormatMxFp8,
  kFormatMxFp8E5M2,
  kFormatMxFp4,
  kFormatNvFp4,
  kFormatFp8,
  kFormatFp8E5M2,
  kFormatInt8,
  kFormatInt4,
  kFormatUInt8
};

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

/* The dimension of a GEMM that the groups divide between them. */
enum OnednnOpsRagged { kRaggedNone, kRaggedRows, kRaggedK };

/* Where a gated GEMM keeps each gate g and its linear term u among b's columns. */
enum OnednnOpsGateLayout { kGateNone, kGateHalves, kGateInterleaved };

enum OnednnOpsEngine { kEngineAuto, kEnginePortable, kEngineHopper, kEngineXe, kEngineXeHpg };

/* A SYCL engine's tile shapes. One that lacks a shape, or cannot use it, takes a larger one. */
enum OnednnOpsShape { kShapeAuto, kShapeDecode, kShapeMedium, kShapeLarge };

/* A stack of matrices. A null `data` stands for an absent one. 4-bit elements are two a byte, the
 * low nibble first, along a dimension of stride 1; their other strides are even. */
typedef struct {
  void* data;
  int64_t group_stride, row_stride, col_stride;
  int32_t type;
} OnednnOpsMatrix;

/* One value for each block of `rows` x `cols` elements of another matrix. */
typedef struct {
  OnednnOpsMatrix values;
  int64_t rows, cols;
} OnednnOpsBlocks;

/* An element stands for (element - zero_point) * scale. Either may be absent. */
typedef struct {
  OnednnOpsBlocks zero_point, scale;
} OnednnOpsScaling;

/* The scales that do not change along k, and so can wait for the sums. */
enum { kRowScale, kTensorScaleOfA, kColumnScale, kTensorScaleOfB, kSumScales };

/* `ends` is dense and holds each group's end. If it is null, each group has `step`. Kernels raise
 * each end to the one before it, and cut it to the ragged dimension's size. */
typedef struct {
  const void* ends;
  int64_t count, step;
  int32_t type;
} OnednnOpsGroups;

typedef struct {
  int32_t algorithm;
  float alpha, beta;
} OnednnOpsEltwise;

/* activation(min(g, limit)) * (clamp(u, -limit, limit) + linear_offset) */
typedef struct {
  int32_t layout;
  float limit, linear_offset;
} OnednnOpsGate;

/* out[g] = activation(a[g] @ b[g] + bias[g] + residual_scale * residual[g]), with a [m, k] and
 * b [k, n]. With a gate, `out` has n / 2 columns.
 * A matrix that has the ragged dimension is shared by the groups, so its group stride is 0.
 * `out` and `pre_activation` have dense rows. Their rows past the last group are set to zero.
 *
 * Only a `low_precision` GEMM has types other than the three floats, or any field after that
 * one. Its sums are multiplied by each of `sum_scales`, and its result is divided by `out_scale`
 * before `out_zero_point` is added. All broadcast, and only kColumnScale may change along a row.
 * With an `out_format`, `out` gets the elements, and `out_scales` a byte for each block of a row.
 */
typedef struct {
  OnednnOpsMatrix a, b, bias, residual, out, pre_activation;
  OnednnOpsGroups groups;
  const int32_t* a_rows; /* if not null, row i of the GEMM is made from row a_rows[i] of a */
  int32_t* tile_counter; /* device memory for one integer, with any value; may be null */
  int64_t m, n, k;
  int32_t ragged;
  float residual_scale;
  OnednnOpsEltwise activation;
  OnednnOpsGate gate;
  int32_t low_precision;
  /* kInt32: both operands are integers without a scale, and the sums are exact. Otherwise the sums
   * are float32, and this is the narrowest float type to which the operands may be rounded. */
  int32_t arithmetic;
  int32_t exact; /* the int32 sums are stored as they are */
  int32_t out_format;
  OnednnOpsScaling a_scaling, b_scaling;
  OnednnOpsMatrix sum_scales[kSumScales], out_scale, out_zero_point, out_scales;
} OnednnOpsGemm;

/* out = grad * activation'(pre_activation). `out` has dense rows, and may be `pre_activation`. */
typedef struct {
  OnednnOpsMatrix grad, pre_activation, out;
  int64_t rows, cols;
  OnednnOpsEltwise activation;
} OnednnOpsEltwiseBackward;

/* Row g of `out`, which has dense rows, is the sum of group g's rows of `in`. Without `ends`, the
 * library sets the groups' `step` to an even share of the rows. */
typedef struct {
  OnednnOpsMatrix in, out;
  OnednnOpsGroups groups;
  const float* row_weights; /* may be null */
  int64_t rows, cols;
} OnednnOpsGroupSums;

/* A slot is one of a token's top_k choices. This gives each slot a row, so that the rows are in
 * the order of the experts and then of the slots. A slot whose id names no expert gets row -1, and
 * the rows that are left over at the end get token 0. */
typedef struct {
  OnednnOpsMatrix ids;
  int32_t *ends, *row_of_slot, *token_of_row;
  int32_t* counts; /* a GPU's workspace, [chunks, experts] */
  int32_t tokens, top_k, experts, chunks;
} OnednnOpsSortSlots;

/* out[i] = in[in_rows[i]]. `out` has dense rows. On a GPU this also dequantizes a quantized `in`,
 * for which `in_rows` is null. */
typedef struct {
  OnednnOpsMatrix in, out;
  const int32_t* in_rows;
  int64_t rows, cols;
  OnednnOpsScaling scaling;
} OnednnOpsGather;

/* out[row] = in[token], for each slot that has a row. It reads each token once, where a gather
 * would read it top_k times. `out` has dense rows, and those of no slot are left unset. */
typedef struct {
  OnednnOpsMatrix in, out;
  const int32_t* row_of_slot;
  int64_t tokens, top_k, cols;
} OnednnOpsPermute;

/* out[token] = the sum over its slots, in their order, of weight * in[row]. Absent weights are 1.
 * `in` and `out` have dense rows. */
typedef struct {
  OnednnOpsMatrix in, weights, out;
  const int32_t* row_of_slot;
  int64_t tokens, top_k, cols;
} OnednnOpsCombine;

/* Each slot's way back from an expert's second GEMM to its first. `grad` is the token's row of
 * `grad_out` times the second weight, without the routing weight. From it come
 * `grad_pre_activation` and `grad_weights`. `weighted` is the second GEMM's input times the
 * routing weight, and may be `grad`. Any result may be absent. Rows of no slot are left unset.
 * With `terms`, an XMX engine may do this in the GEMM just before, and leave `grad` unset. */
typedef struct {
  OnednnOpsMatrix pre_activation, grad, weights, grad_out, down_bias;
  OnednnOpsMatrix grad_pre_activation, weighted, grad_weights;
  OnednnOpsGroups groups;
  const int32_t* row_of_slot;
  float* row_weights;
  int64_t tokens, top_k, cols, out_cols; /* `grad` has cols, and `grad_out` has out_cols */
  OnednnOpsEltwise activation;
  OnednnOpsGate gate;
  float* terms; /* a workspace with a value for each kColsOfTerm of grad; may be null */
} OnednnOpsGateBackward;

enum { kColsOfTerm = 16 };

/* What both of a router's passes know. `ids` are dense, [tokens, top_k]. */
typedef struct {
  OnednnOpsMatrix logits;
  int64_t* ids;
  int64_t tokens;
  int32_t experts, top_k, sigmoid, renormalize;
  float scale;
} OnednnOpsRouter;

/* Writes each token's ids, the best first and of equals the lower, and their dense `weights`. With
 * `top_groups` below `groups`, only the groups whose best two scores sum highest count. */
typedef struct {
  OnednnOpsRouter router;
  OnednnOpsMatrix bias; /* may be absent */
  float* weights;
  uint32_t* ranks; /* a workspace, [tokens, experts + groups] */
  int32_t groups, top_groups;
} OnednnOpsRoute;

/* out = the logits' gradient, where `grad` is the weights'. */
typedef struct {
  OnednnOpsRouter router;
  OnednnOpsMatrix grad, out;
} OnednnOpsRouteBackward;

enum { kPreluInnerAxes = 2 };

typedef struct {
  int64_t x, weight, grad, out, sums;
} OnednnOpsPreluOffsets;

typedef struct {
  int64_t size;
  OnednnOpsPreluOffsets strides;
} OnednnOpsPreluAxis;

/* out = x > 0 ? grad : grad * weight, over [groups, rows, cols]; without `grad`, x stands for it.
 * A group's rows share their weights, and with `cols_share` so do its columns. The groups and the
 * rows may each span several axes: the matrices hold the outermost one's strides. Each group is cut
 * into `chunks`, and row c of `sums` gets chunk c's part of the weight's gradient.
 * `out` is dense, with dense rows. With `grad`, either result may be absent. */
typedef struct {
  OnednnOpsMatrix x, weight, grad, out, sums;
  OnednnOpsPreluAxis inner_groups[kPreluInnerAxes], inner_rows[kPreluInnerAxes];
  int64_t groups, rows, cols, chunks;
  int32_t cols_share;
} OnednnOpsPrelu;

/* Cuts each matrix of `in` into blocks, and writes their scales and elements, all dense. Without a
 * format, it writes to `scale` what nvfp4 takes as its `tensor_scale`. Block sizes are at least 1,
 * and an empty dimension may have one block. */
typedef struct {
  OnednnOpsMatrix in;
  uint8_t* data;
  void* scale;
  uint8_t* zero_point;
  const float* tensor_scale; /* one for each matrix; may be null */
  int32_t* ranges;           /* a GPU's workspace, [blocks, parts, 2], if parts is above 1 */
  int64_t groups, rows, cols, block_rows, block_cols, row_blocks, col_blocks;
  int32_t format, ceil, parts;
} OnednnOpsQuantize;

/* out = in / scale + zero_point, rounded and saturated to `out`'s 8-bit type. `out` is dense. */
typedef struct {
  OnednnOpsMatrix in, out;
  OnednnOpsScaling scaling;
  int64_t groups, rows, cols;
} OnednnOpsQuantizeStatic;

/* X(type, member) for each kind of problem. */
#define ONEDNN_OPS_PROBLEMS(X)         \
  X(Gemm, gemm)                        \
  X(EltwiseBackward, eltwise_backward) \
  X(GroupSums, group_sums)             \
  X(SortSlots, sort_slots)             \
  X(Gather, gather)                    \
  X(Permute, permute)                  \
  X(Combine, combine)                  \
  X(GateBackward, gate_backward)       \
  X(Route, route)                      \
  X(RouteBackward, route_backward)     \
  X(Prelu, prelu)                      \
  X(Quantize, quantize)                \
  X(QuantizeStatic, quantize_static)

#define ONEDNN_OPS_KIND(Type, member) kKind##Type,
enum OnednnOpsKind { ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_KIND) };

#define ONEDNN_OPS_MEMBER(Type, member) OnednnOps##Type member;
typedef union {
  ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_MEMBER)
} OnednnOpsProblem;

typedef struct {
  OnednnOpsProblem problem;
  int32_t kind, shape;
} OnednnOpsStep;

/* Each call adds `factor` times one of its arguments to the field at byte `at` of the steps. The
 * arguments are the number of rows, and then the buffers' addresses. */
typedef struct {
  int64_t factor;
  int32_t at, bytes, argument;
} OnednnOpsPatch;

/* An operator's steps for one layout of its tensors, and a range of row counts. */
typedef struct {
  const OnednnOpsStep* steps;
  const OnednnOpsPatch* patches;
  int32_t step_count, patch_count;
} OnednnOpsProgram;

/* Where and how a call runs.
 * Each XMX kernel variant has a bit. If the products that suit an XMX engine need variants that
 * are not `tested`, nothing runs, and `untested` names them. Those not `trusted` are refused.
 */
typedef struct {
  void* stream;    /* a sycl::queue* or a CUstream */
  void* xmx_gemm;  /* an XMX engine's onednn_ops_gemm, or null */
  const char* ran; /* set by the call: the instruction set, or each GEMM's engine and shape */
  uint64_t tested, trusted, untested;
  int32_t device;  /* CUDA ordinal */
  int32_t threads; /* CPU threads */
  int32_t engine;  /* used for every problem that it supports */
} OnednnOpsContext;

/* An XMX engine's kernels for floats have the general epilogue, the one in registers, or a gate's
 * backward. The packed one takes the usual weights, and the last any low-precision operands. */
enum OnednnOpsFamily {
  kFamilyGeneral,
  kFamilyFused,
  kFamilyThroughGate,
  kFamilyPacked,
  kFamilyLowPrecision,
  kFamilies
};

typedef struct {
  int32_t family, shape, type; /* the type is what dpas multiplies */
  int32_t a_dense_k, b_dense_k;
} OnednnOpsVariant;

/* What an XMX engine is asked. It passes over a `refused` variant, and launches a `trusted` one. */
typedef struct {
  void* queue;
  const OnednnOpsGateBackward* gate; /* if not null, the GEMM is wanted only with this fused */
  uint64_t trusted, refused;
  int32_t shape;
  uint64_t variant;     /* set if it supports the GEMM */
  int32_t cols_of_term; /* set with it: the columns that each of a gate's `terms` covers */
  const char* ran;      /* set if it launched */
} OnednnOpsXmxCall;

ONEDNN_OPS_API int32_t onednn_ops_abi_version(void);
ONEDNN_OPS_API const char* onednn_ops_run(const OnednnOpsProgram*, const int64_t* arguments,
                                          OnednnOpsContext*);

/* An XMX engine's library has this in place of onednn_ops_run. */
ONEDNN_OPS_API const char* onednn_ops_gemm(const OnednnOpsGemm*, OnednnOpsXmxCall*);
/* Likewise: the variant that has this bit, or null past the last. */
ONEDNN_OPS_API const OnednnOpsVariant* onednn_ops_variant(int32_t bit);

/* The XMX and CUDA libraries: whether their matrix engine takes a GEMM. It reads no memory. */
ONEDNN_OPS_API int32_t onednn_ops_engine_takes(const OnednnOpsGemm*, uint64_t refused);

/* The CPU libraries alone: the best instruction set here. 0 is baseline, 1 AVX2, 2 AVX-512,
 * 3 AVX-512 with products of bfloat16 pairs that are faster than float32, and 4 AMX. */
ONEDNN_OPS_API int32_t onednn_ops_cpu_level(void);
/* Likewise: advises Linux on a result that torch is about to write. */
ONEDNN_OPS_API void onednn_ops_prefer_huge_pages(void* data, int64_t bytes);

/* The SYCL library alone: an in-order queue on the CPU device, and a wait for a queue's work. */
ONEDNN_OPS_API const char* onednn_ops_cpu_queue(void** queue);
ONEDNN_OPS_API const char* onednn_ops_wait(void* queue);

#ifdef __cplusplus
}
#endif

#endif
