// The CUDA library: launches the SYCL kernels, compiled to PTX, through the driver.
#include <map>
#include <mutex>
#include <typeinfo>

#include "common/exports.hpp"
#include "sycl/launch/cuda/driver.hpp"
#include "sycl/launch/dispatch.hpp"

// Pairs of a kernel's entry name and its PTX, ended by null. The build writes this table.
extern const char* const onednn_ops_ptx[];

namespace onednn_ops::gpu::cuda {
namespace {

std::string for_sm_80(std::string ptx) {
  ptx.replace(ptx.find("sm_90"), 5, "sm_80");
  return ptx.insert(ptx.find("griddepcontrol"), "// ");
}

class Device {
 public:
  Handle context;
  int multiprocessors, major, minor;

  static Device& at(int ordinal) {
    static std::mutex mutex;
    static std::map<int, Device> devices;
    const std::lock_guard lock(mutex);
    return devices.try_emplace(ordinal, ordinal).first->second;
  }

  explicit Device(int ordinal) {
    int device;
    driver().device(&device, ordinal);
    driver().retain_primary_context(&context, device);
    driver().device_attribute(&multiprocessors, kMultiprocessorCount, device);
    driver().device_attribute(&major, kCapabilityMajor, device);
    driver().device_attribute(&minor, kCapabilityMinor, device);
  }

  bool overlaps_launches() const { return major >= 9; }

  // Each kernel is a module of its own, so the driver compiles only those that are used.
  Handle kernel(const std::type_info& pointer_type, int scratch_bytes) {
    const std::lock_guard lock(mutex_);
    Handle& cached = kernels_[&pointer_type];
    if (cached) return cached;
    // SYCL names an entry after its functor's type, which follows the "P" of the pointer's.
    const std::string name = std::string("_ZTS") + (pointer_type.name() + 1);
    const char* const* entry = onednn_ops_ptx;
    while (*entry && name != *entry) entry += 2;
    if (!*entry) throw std::logic_error("the build holds no PTX for " + name);

    Handle module, function;
    driver().load_module(&module, overlaps_launches() ? entry[1] : for_sm_80(entry[1]).c_str());
    driver().module_function(&function, module, name.c_str());
    driver().set_function_attribute(function, kMaxDynamicSharedBytes, scratch_bytes);
    return cached = function;
  }

 private:
  std::mutex mutex_;
  std::map<const std::type_info*, Handle> kernels_;
};

class DriverLauncher {
 public:
  static constexpr bool kCuda = true;
  const void* lone_result = nullptr;  // if the last launch was a Hopper GEMM, all that it writes

  DriverLauncher(Device& device, Handle stream) : device_(device), stream_(stream) {}

  int compute_units() const { return device_.multiprocessors; }
  bool is_hopper() const { return device_.major == 9 && device_.minor == 0; }

  void encode(hopper::TensorMap& map, const hopper::TensorMapSpec& spec) {
    const uint32_t box[] = {spec.line_bytes / spec.element_bytes, spec.box_lines, 1},
                   steps[] = {1, 1, 1};
    const int type = spec.element_bytes == 1 ? kTensorMapUint8 : kTensorMapUint16;
    const int swizzle = kSwizzle32Bytes + spec.line_bytes / 64;
    driver().encode_tensor_map(&map, type, 3, spec.data, spec.sizes, spec.stride_bytes, box, steps,
                               0, swizzle, kL2Promotion256Bytes, 0);
  }

  template <class Kernel, class Params>
  void launch(const Params& params, Grid grid) {
    lone_result = nullptr;
    void* arguments[] = {const_cast<Params*>(&params)};
    const LaunchAttribute attributes[] = {{kOverlapEarlierKernel, {1}},
                                          {kClusterDimension, {grid.cluster, 1, 1}}};
    const LaunchConfig config{{unsigned(grid.work_groups), 1, 1},
                              {unsigned(grid.work_items), 1, 1},
                              unsigned(grid.scratch_bytes),
                              stream_,
                              attributes,
                              grid.cluster > 1 ? 2u : device_.overlaps_launches()};
    driver().launch(&config, device_.kernel(typeid(Kernel*), grid.scratch_bytes), arguments,
                    nullptr);
  }

 private:
  Device& device_;
  Handle stream_;
};

// The tensors' device may not be the thread's current one, and a new thread has none.
void run(const std::vector<Step>& steps, Context& context) {
  Device& device = Device::at(context.device);
  DriverLauncher launcher(device, context.stream);
  Handle popped;
  driver().push_context(device.context);
  try {
    context.ran = run_steps(
        steps, "portable",
        [&](const Gemm& p, int32_t shape) { return dispatch(launcher, p, context.engine, shape); },
        [&](const auto& problem) { dispatch(launcher, problem); });
  } catch (...) {
    driver().pop_context(&popped);
    throw;
  }
  driver().pop_context(&popped);
}

}  // namespace
}  // namespace onednn_ops::gpu::cuda

ONEDNN_OPS_EXPORT_RUN(onednn_ops::gpu::cuda::run)

int32_t onednn_ops_engine_takes(const OnednnOpsGemm* p, uint64_t) {
  namespace hopper = onednn_ops::gpu::hopper;
  return hopper::supports(*p) || hopper::supports_packed(*p);
}
