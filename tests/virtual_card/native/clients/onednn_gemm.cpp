// oneDNN's own GPU GEMM. Its kernels come from another generator than ours, and use other forms of
// the instructions, so they test the interpreter independently.
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_sycl.hpp>

using dnnl::memory;

// A 2-D tensor. The strides count elements, and `type` is a dnnl_data_type_t.
struct Matrix {
  void* data;
  memory::dim rows, cols, row_stride, col_stride, type;

  memory::desc description() const {
    return {{rows, cols}, memory::data_type(type), memory::dims{row_stride, col_stride}};
  }
};

// out = a @ b, with SiLU if it is asked for. Quantized weights have scales and zero points for
// groups along k. Returns the implementation's name.
extern "C" [[gnu::visibility("default")]] const char* gemm(sycl::queue* queue, const Matrix* a,
                                                           const Matrix* b, const Matrix* out,
                                                           const Matrix* scales,
                                                           const Matrix* zero_points, bool silu) {
  static const dnnl::engine& engine =
      *new dnnl::engine(dnnl::sycl_interop::make_engine(queue->get_device(), queue->get_context()));
  dnnl::stream stream = dnnl::sycl_interop::make_stream(engine, *queue);
  std::unordered_map<int, memory> arguments;
  const auto pass = [&](int name, const Matrix* matrix) {
    arguments[name] = dnnl::sycl_interop::make_memory(
        matrix->description(), engine, dnnl::sycl_interop::memory_kind::usm, matrix->data);
  };
  pass(DNNL_ARG_SRC, a);
  pass(DNNL_ARG_WEIGHTS, b);
  pass(DNNL_ARG_DST, out);

  dnnl::primitive_attr attributes;
  attributes.set_deterministic(true);  // so no work-group waits for another
  if (silu) {
    dnnl::post_ops epilogue;
    epilogue.append_eltwise(dnnl::algorithm::eltwise_swish, 1, 0);
    attributes.set_post_ops(epilogue);
  }
  if (scales) {
    const bool is_bf16 = memory::data_type(a->type) == memory::data_type::bf16;
    const memory::dims group{b->rows / scales->rows, 1};
    constexpr int kBothDimensions = 3;
    attributes.set_fpmath_mode(is_bf16 ? dnnl::fpmath_mode::bf16 : dnnl::fpmath_mode::f16, true);
    attributes.set_scales(DNNL_ARG_WEIGHTS, kBothDimensions, group,
                          memory::data_type(scales->type));
    attributes.set_zero_points(DNNL_ARG_WEIGHTS, kBothDimensions, group,
                               memory::data_type(zero_points->type));
    pass(DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, scales);
    pass(DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_WEIGHTS, zero_points);
  }
  const dnnl::matmul::primitive_desc plan(engine, a->description(), b->description(),
                                          out->description(), attributes);
  dnnl::matmul(plan).execute(stream, arguments);
  stream.wait();
  static std::string name;
  name = plan.impl_info_str();
  return name.c_str();
}
