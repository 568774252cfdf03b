// Learns each kernel's name and address, and times the driver's builds, by Level Zero's tracer.
#include <cxxabi.h>
#include <level_zero/layers/zel_tracing_api.h>
#include <level_zero/layers/zel_tracing_register_cb.h>
#include <level_zero/ze_api.h>

#include <chrono>
#include <map>
#include <mutex>

#include "launch.hpp"

namespace card {
namespace {

using Clock = std::chrono::steady_clock;
constexpr uint64_t kAddressMask = (uint64_t{1} << 48) - 1;
// A launch may skip the prologue that loads the local ids, which is shorter than this.
constexpr uint64_t kPrologueBytes = 512;

std::mutex mutex;
auto& kernels = *new std::map<uint64_t, KernelInfo>;
ze_result_t (*base_address_of)(ze_kernel_handle_t, uint64_t*);
thread_local Clock::time_point build_start;
std::chrono::duration<double> build_time;

// SYCL names a kernel after the type_info of its functor.
std::string readable(const std::string& name) {
  const bool is_type = name.rfind("_ZTS", 0) == 0;
  char* const type =
      is_type ? abi::__cxa_demangle(name.c_str() + 4, nullptr, nullptr, nullptr) : nullptr;
  const std::string result = type ? type : name;
  std::free(type);
  return result;
}

void after_kernel_create(ze_kernel_create_params_t* call, ze_result_t result, void*, void**) {
  if (result != ZE_RESULT_SUCCESS) return;
  ze_kernel_properties_t properties{ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES};
  uint64_t address = 0;
  zeKernelGetProperties(**call->pphKernel, &properties);
  base_address_of(**call->pphKernel, &address);
  const std::lock_guard lock(mutex);
  kernels[address & kAddressMask] = {readable((*call->pdesc)->pKernelName),
                                     properties.spillMemSize};
}

void before_module_create(ze_module_create_params_t*, ze_result_t, void*, void**) {
  build_start = Clock::now();
}

void after_module_create(ze_module_create_params_t*, ze_result_t, void*, void**) {
  const std::lock_guard lock(mutex);
  build_time += Clock::now() - build_start;
}

}  // namespace

KernelInfo kernel_at(uint64_t address) {
  const std::lock_guard lock(mutex);
  address &= kAddressMask;
  const auto after = kernels.upper_bound(address);
  if (after == kernels.begin() || address - std::prev(after)->first >= kPrologueBytes) return {};
  return std::prev(after)->second;
}

// Call it once the driver is initialised. Returns whether it worked.
VIRTUAL_CARD_API bool virtual_card_watch_kernels() {
  ze_driver_handle_t driver;
  uint32_t one = 1;
  const zel_tracer_desc_t description{ZEL_STRUCTURE_TYPE_TRACER_DESC, nullptr, &kernels};
  zel_tracer_handle_t tracer;
  return !zeInit(ZE_INIT_FLAG_GPU_ONLY) && !zeDriverGet(&one, &driver) &&
         !zeDriverGetExtensionFunctionAddress(driver, "zexKernelGetBaseAddress",
                                              reinterpret_cast<void**>(&base_address_of)) &&
         !zelTracerCreate(&description, &tracer) &&
         !zelTracerKernelCreateRegisterCallback(tracer, ZEL_REGISTER_EPILOGUE,
                                                after_kernel_create) &&
         !zelTracerModuleCreateRegisterCallback(tracer, ZEL_REGISTER_PROLOGUE,
                                                before_module_create) &&
         !zelTracerModuleCreateRegisterCallback(tracer, ZEL_REGISTER_EPILOGUE,
                                                after_module_create) &&
         !zelTracerSetEnabled(tracer, true);
}

// What the driver has spent on loading or compiling modules.
VIRTUAL_CARD_API double virtual_card_driver_seconds() { return build_time.count(); }

}  // namespace card
