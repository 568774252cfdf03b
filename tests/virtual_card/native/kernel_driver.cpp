// A stand-in for Linux's xe kernel driver. Preloaded, it answers open() and ioctl() for one render
// node, so Intel's user-space driver finds a card. Each batch has run by the time its ioctl
// returns.
#include <dlfcn.h>
#include <drm/xe_drm.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <ctime>
#include <map>
#include <mutex>
#include <vector>

#include "commands.hpp"
#include "memory.hpp"

namespace card {
namespace {

constexpr char kRenderNode[] = "/dev/dri/renderD128";
constexpr uint64_t kPage = 65536;

int refuse() { return errno = EINVAL, -1; }

class Reply {
 public:
  template <class... T>
  void add(const T&... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  }

  // The driver asks for the size first.
  void send(drm_xe_device_query& query) const {
    if (query.size) bytes_.copy(reinterpret_cast<char*>(query.data), bytes_.size());
    query.size = bytes_.size();
  }

 private:
  std::string bytes_;
};

// The firmware's table of keys, lengths and values. The keys are Linux's intel_hwconfig_types.h.
void describe_firmware(const Hardware& h, Reply& reply) {
  enum { kSlices = 1, kCores, kEngines, kL3BankKib = 64, kThreads = 15, kMaxComputeEngines = 23 };
  enum { kMemoryChannels = 10, kMemoryType, kMaxVideoEngines = 24, kCommandBufferKib = 62 };
  const std::pair<int, int> entries[] = {
      {kSlices, h.slices},     {kCores, h.cores},     {kEngines, h.engines_per_core},
      {kMemoryChannels, 8},    {kMemoryType, 4},      {kThreads, h.threads_per_engine},
      {kMaxComputeEngines, 1}, {kMaxVideoEngines, 1}, {kCommandBufferKib, 24},
      {kL3BankKib, 512}};
  for (const auto& [key, value] : entries) reply.add(key, 1, value);
}

int answer(drm_xe_device_query& query) {
  const Hardware& h = hardware();
  const uint64_t vram = uint64_t(h.memory_gib) << 30;
  Reply reply;
  switch (query.query) {
    case DRM_XE_DEVICE_QUERY_CONFIG: {
      const uint64_t id = h.device_id | h.revision << 16, has_vram = vram != 0;
      const uint64_t count = 5, alignment = vram ? kPage : 4096, address_bits = 48, priority = 2;
      reply.add(count, id, has_vram, alignment, address_bits, priority);
      break;
    }
    case DRM_XE_DEVICE_QUERY_ENGINES:
      reply.add(uint64_t{3}, drm_xe_engine{{DRM_XE_ENGINE_CLASS_RENDER}},
                drm_xe_engine{{DRM_XE_ENGINE_CLASS_COPY}},
                drm_xe_engine{{DRM_XE_ENGINE_CLASS_COMPUTE}});
      break;
    case DRM_XE_DEVICE_QUERY_MEM_REGIONS:
      reply.add(uint64_t(vram ? 2 : 1),
                drm_xe_mem_region{DRM_XE_MEM_REGION_CLASS_SYSMEM, 0, 4096, uint64_t{16} << 30});
      if (vram) reply.add(drm_xe_mem_region{DRM_XE_MEM_REGION_CLASS_VRAM, 1, kPage, vram, 0, vram});
      break;
    case DRM_XE_DEVICE_QUERY_GT_LIST: {
      drm_xe_gt tile{};
      tile.reference_clock = 19'200'000;
      tile.near_mem_regions = vram ? 2 : 1;
      tile.far_mem_regions = vram != 0;
      tile.ip_ver_major = h.ip_major;
      tile.ip_ver_minor = h.ip_minor;
      tile.ip_ver_rev = h.ip_revision;
      reply.add(uint64_t{1}, tile);
      break;
    }
    case DRM_XE_DEVICE_QUERY_HWCONFIG:
      describe_firmware(h, reply);
      break;
    case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY:
      for (const auto& [kind, count] : {std::pair{DRM_XE_TOPO_DSS_GEOMETRY, h.cores},
                                        {DRM_XE_TOPO_DSS_COMPUTE, h.cores},
                                        {DRM_XE_TOPO_EU_PER_DSS, h.engines_per_core},
                                        {DRM_XE_TOPO_L3_BANK, 16}}) {
        const uint64_t mask = (uint64_t{1} << count) - 1;
        reply.add(uint16_t{0}, uint16_t(kind), uint32_t{sizeof mask}, mask);
      }
      break;
    case DRM_XE_DEVICE_QUERY_ENGINE_CYCLES: {
      timespec now;
      clock_gettime(CLOCK_MONOTONIC_RAW, &now);
      drm_xe_query_engine_cycles cycles{};
      cycles.width = 36;
      cycles.cpu_timestamp = now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
      cycles.engine_cycles = cycles.cpu_timestamp / 52;  // at the reference clock
      reply.add(cycles);
      break;
    }
    default:
      return refuse();
  }
  reply.send(query);
  return 0;
}

// Buffers are ranges of one sparse file, so the driver's mmap of the device needs no help.
class Device {
 public:
  Device() : file_(memfd_create("virtual_card", MFD_CLOEXEC)) {
    if (ftruncate(file_, kFileBytes) || fstat(file_, &identity_)) std::abort();
    void* const all =
        mmap(nullptr, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_, 0);
    if (all == MAP_FAILED) std::abort();
    memory_ = static_cast<uint8_t*>(all);
  }

  int open() const { return dup(file_); }

  bool is(int descriptor) const {
    struct stat other;
    return !fstat(descriptor, &other) && other.st_ino == identity_.st_ino &&
           other.st_dev == identity_.st_dev;
  }

  int ioctl(uint32_t request, void* argument) {
    const std::lock_guard lock(mutex_);
    switch (request) {
      case DRM_IOCTL_VERSION: {
        auto& version = *static_cast<drm_version*>(argument);
        if (version.name_len > 2) std::strcpy(version.name, "xe");
        version.name_len = 2;
        return 0;
      }
      case DRM_IOCTL_XE_DEVICE_QUERY:
        return answer(*static_cast<drm_xe_device_query*>(argument));
      case DRM_IOCTL_XE_VM_CREATE:
        static_cast<drm_xe_vm_create*>(argument)->vm_id = ++last_id_;
        return 0;
      case DRM_IOCTL_XE_EXEC_QUEUE_CREATE:
        static_cast<drm_xe_exec_queue_create*>(argument)->exec_queue_id = ++last_id_;
        return 0;
      case DRM_IOCTL_XE_GEM_CREATE: {
        auto& create = *static_cast<drm_xe_gem_create*>(argument);
        create.handle = ++last_id_;
        buffers_[create.handle] = {used_, create.size};
        used_ += (create.size + kPage - 1) / kPage * kPage;
        return 0;
      }
      case DRM_IOCTL_XE_GEM_MMAP_OFFSET: {
        auto& query = *static_cast<drm_xe_gem_mmap_offset*>(argument);
        query.offset = buffers_[query.handle].offset;
        return 0;
      }
      case DRM_IOCTL_GEM_CLOSE:
        if (auto closed = buffers_.extract(static_cast<drm_gem_close*>(argument)->handle))
          fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, closed.mapped().offset,
                    closed.mapped().bytes);
        return 0;
      case DRM_IOCTL_XE_VM_BIND:
        bind(*static_cast<drm_xe_vm_bind*>(argument));
        return 0;
      case DRM_IOCTL_XE_EXEC:
        submit(*static_cast<drm_xe_exec*>(argument));
        return 0;
      case DRM_IOCTL_XE_WAIT_USER_FENCE:
      case DRM_IOCTL_XE_VM_DESTROY:
      case DRM_IOCTL_XE_EXEC_QUEUE_DESTROY:
      case DRM_IOCTL_XE_EXEC_QUEUE_GET_PROPERTY:
        return 0;
    }
    return refuse();
  }

 private:
  static constexpr uint64_t kFileBytes = uint64_t{1} << 40;
  struct Buffer {
    uint64_t offset, bytes;
  };

  void bind(const drm_xe_vm_bind& request) {
    const auto* const operations =
        request.num_binds == 1 ? &request.bind
                               : reinterpret_cast<drm_xe_vm_bind_op*>(request.vector_of_binds);
    for (const auto* op = operations; op < operations + request.num_binds; ++op) {
      if (op->op == DRM_XE_VM_BIND_OP_MAP && op->obj)
        map(op->addr, op->range, memory_ + buffers_[op->obj].offset + op->obj_offset);
      if (op->op == DRM_XE_VM_BIND_OP_MAP_USERPTR)
        map(op->addr, op->range, reinterpret_cast<uint8_t*>(op->userptr));
      if (op->op == DRM_XE_VM_BIND_OP_UNMAP) unmap(op->addr);
    }
    // A bind's fences are at host addresses, and a batch's at the card's.
    const auto* const fences = reinterpret_cast<drm_xe_sync*>(request.syncs);
    for (const auto* fence = fences; fence < fences + request.num_syncs; ++fence)
      store(reinterpret_cast<void*>(fence->addr), fence->timeline_value);
  }

  void submit(const drm_xe_exec& request) {
    streamers_[request.exec_queue_id].run(request.address);
    const auto* const fences = reinterpret_cast<drm_xe_sync*>(request.syncs);
    for (const auto* fence = fences; fence < fences + request.num_syncs; ++fence)
      store(host_address(fence->addr, 8), fence->timeline_value);
  }

  const int file_;
  struct stat identity_;
  uint8_t* memory_;
  uint64_t used_ = kPage;
  uint32_t last_id_ = 0;
  std::map<uint32_t, Buffer> buffers_;
  std::map<uint32_t, CommandStreamer> streamers_;
  std::mutex mutex_;
};

Device* device;  // never destroyed

int open_file(const char* path, int flags, int mode) {
  if (std::strcmp(path, kRenderNode)) return openat(AT_FDCWD, path, flags, mode);
  if (!device) device = new Device;
  return device->open();
}

}  // namespace
}  // namespace card

#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return card::open_file(path, flags, mode);
}
[[gnu::alias("open")]] int open64(const char* path, int flags, ...);

// What a build with _FORTIFY_SOURCE calls.
int __open_2(const char* path, int flags) { return card::open_file(path, flags, 0); }
int __open64_2(const char* path, int flags) { return card::open_file(path, flags, 0); }

int ioctl(int descriptor, unsigned long request, ...) noexcept {
  va_list rest;
  va_start(rest, request);
  void* const argument = va_arg(rest, void*);
  va_end(rest);
  if (card::device && card::device->is(descriptor)) return card::device->ioctl(request, argument);
  static const auto system_ioctl =
      reinterpret_cast<int (*)(int, unsigned long, ...)>(dlsym(RTLD_NEXT, "ioctl"));
  return system_ioctl(descriptor, request, argument);
}
}
#pragma GCC visibility pop
