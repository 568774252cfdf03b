// Gives a CPU build of torch two "xpu" devices. Their tensors have the real dispatch key and device
// type, but lie in host memory, which the virtual card can reach. torch's own operators run on the
// CPU. A copy on another stream than the first spoils its target, and happens only once it is
// waited for. This must be loaded before torch, which looks for its accelerator once.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <deque>

namespace at {
namespace {

constexpr DeviceIndex kDevices = 2;
using Guard = c10::impl::FakeGuardImpl<kXPU>;

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const Storage& storage = tensor.storage();
  const Storage alias({}, storage.nbytes(), DataPtr(storage.mutable_data(), kCPU));
  return empty({0}, tensor.options().device(kCPU))
      .set_(alias, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

std::deque<std::pair<Tensor, Tensor>> waiting_copies;  // each one's target and source
size_t finished_copies = 0;

// An event is the number of copies that were issued before it.
struct GuardWithStreams : c10::impl::DeviceGuardImplInterface {
  Guard fake;

  DeviceType type() const override { return kXPU; }
  Device exchangeDevice(Device device) const override { return fake.exchangeDevice(device); }
  Device getDevice() const override { return fake.getDevice(); }
  void setDevice(Device device) const override { fake.setDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    fake.uncheckedSetDevice(device);
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Stream getStream(Device device) const override { return fake.getStream(device); }
  Stream exchangeStream(Stream stream) const override { return fake.exchangeStream(stream); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, device, 1);
  }
  bool queryEvent(void*) const override { return true; }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(stream.id() ? finished_copies + waiting_copies.size() : 0);
  }
  void block(void* event, const Stream&) const override {
    const c10::InferenceMode any_tensor;
    for (; finished_copies < reinterpret_cast<size_t>(event); ++finished_copies) {
      on_host(waiting_copies.front().first).copy_(waiting_copies.front().second);
      waiting_copies.pop_front();
    }
  }
};
C10_REGISTER_GUARD_IMPL(XPU, GuardWithStreams);

struct XPUHooks : XPUHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasXPU() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return Guard::getDeviceIndex(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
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

Tensor& copy_into(Tensor& self, const Tensor& source, bool) {
  if (self.is_xpu() && Guard::getCurrentStreamIdFor(self.get_device())) {
    std::memset(self.data_ptr(), 0xff, self.nbytes());
    waiting_copies.emplace_back(self.tensor_data(), source.tensor_data());
  } else {
    on_host(self).copy_(on_host(source));
  }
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
  m.impl("record_stream", [](Tensor&, Stream) {});
  m.impl("resize_", resize);
  m.impl("set_.source_Storage", native::set_);
  m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("view_as_real", native::view_as_real);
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
