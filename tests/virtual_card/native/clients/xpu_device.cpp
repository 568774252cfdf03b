// Gives a CPU build of torch two "xpu" devices. Their tensors have the real dispatch key and device
// type, but lie in host memory, which the virtual card can reach. torch's own operators run on the
// CPU. It must be loaded before torch, which looks for its accelerator once.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace at {
namespace {

constexpr DeviceIndex kDevices = 2;
using Guard = c10::impl::FakeGuardImpl<kXPU>;
C10_REGISTER_GUARD_IMPL(XPU, Guard);

struct XPUHooks : XPUHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasXPU() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return Guard::getDeviceIndex(); }
};
REGISTER_XPU_HOOKS(XPUHooks);

bool is_capturing = false;  // what a graph uses must outlive its tensors

struct HostAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* const data = c10::alloc_cpu(bytes);
    return {data, is_capturing ? nullptr : data, c10::free_cpu, {kXPU, Guard::getDeviceIndex()}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;
REGISTER_ALLOCATOR(kXPU, &allocator)

using std::optional;
constexpr DispatchKeySet kKeys(DispatchKey::XPU);

Tensor allocate(IntArrayRef size, optional<ScalarType> type, optional<Layout>,
                optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return detail::empty_generic(size, &allocator, kKeys, dtype_or_default(type), format);
}

Tensor allocate_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> type,
                        optional<Layout>, optional<Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return detail::empty_strided_generic(size, stride, &allocator, kKeys, dtype_or_default(type));
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const Storage& storage = tensor.storage();
  const Storage alias({}, storage.nbytes(), DataPtr(storage.mutable_data(), kCPU));
  return empty({0}, tensor.options().device(kCPU))
      .set_(alias, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

Tensor& copy_into(Tensor& self, const Tensor& source, bool) {
  on_host(self).copy_(on_host(source));
  return self;
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (const Storage& storage = self.storage(); bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(self.device());
    DataPtr larger = allocator.allocate(bytes);
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return self;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& to) {
  on_host(to.resize_(source.sizes())).copy_(on_host(source));
  return to;
}

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(aten, XPU, m) {
  m.impl("empty.memory_format", allocate);
  m.impl("empty_strided", allocate_strided);
  m.impl("copy_", copy_into);
  m.impl("resize_", resize);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, XPU, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_the_cpu>());
}

}  // namespace
}  // namespace at

#pragma GCC visibility push(default)
extern "C" {
int device_count() { return at::kDevices; }
int current_device() { return at::Guard::getDeviceIndex(); }
void set_device(int index) { at::Guard::setDeviceIndex(index); }
void set_capturing(bool capturing) { at::is_capturing = capturing; }
}
#pragma GCC visibility pop
