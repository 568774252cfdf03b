// The part of the CUDA driver API that launching needs. It is found at run time, so the build needs
// no CUDA installation. The constants are those of cuda.h.
#pragma once
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "common/base.hpp"

namespace onednn_ops::gpu::cuda {

using Handle = void*;  // a context, module, function or stream

inline constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kTensorMapUint8 = 0, kTensorMapUint16 = 1, kL2Promotion256Bytes = 3;
inline constexpr int kSwizzle32Bytes = 1;  // 64 and 128 bytes follow

inline constexpr int kClusterDimension = 4;
inline constexpr int kOverlapEarlierKernel = 6;  // "programmatic stream serialization"

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], scratch_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline void* find_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol)
    throw std::runtime_error(std::string("libcuda.so.1 is missing or has no ") + name +
                             "; install an NVIDIA driver for CUDA 12.5 or later");
  return symbol;
}

// A driver function that throws where it fails.
template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Args...)>(find_symbol(name))) {}

  void operator()(Args... args) const {
    const int status = function_(args...);
    if (status == 0) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(find_symbol("cuGetErrorString"))(status, &text);
    throw std::runtime_error(std::string(name_) + ": " + (text ? text : "unknown error"));
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  Function<int*, int> device{"cuDeviceGet"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<Handle> push_context{"cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Function<Handle*, const void*> load_module{"cuModuleLoadData"};
  Function<Handle*, Handle, const char*> module_function{"cuModuleGetFunction"};
  Function<Handle, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Function<const LaunchConfig*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
  Function<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
           const uint32_t*, int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace onednn_ops::gpu::cuda
