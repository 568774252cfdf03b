// Lets a library that DPC++ 2025.3 has linked register its kernels with libsycl.so.9, whose record
// of a device image lacks two pointers. The linker sends the two calls here, by --wrap.
//
// Both layouts are private to the runtime. So a release is served only once `make test-dist` has
// run on it: see TESTED in onednn_ops/_build/oneapi.py.
#include <algorithm>
#include <cstdint>

namespace {

struct Header {
  std::uint16_t version;
  std::uint8_t kind, format;
  const char *target, *compile_options, *link_options;
};
// The rest is where the binary, the entries and the properties begin and end.
struct ImageOf2025 {
  Header header;
  const void *manifest[2], *rest[6];
};
struct ImageOf2026 {
  Header header;
  const void* rest[6];
};
constexpr std::uint16_t kVersionOf2026 = 3;

}  // namespace

struct DeviceImages {
  std::uint16_t version, count;
  const void *images, *host_entries[2];
};

extern "C" void __real___sycl_register_lib(DeviceImages*);

// The runtime keeps pointers to the copies, and the library is never unloaded.
extern "C" void __wrap___sycl_register_lib(DeviceImages* linked) {
  const auto* const from = static_cast<const ImageOf2025*>(linked->images);
  auto* const to = new ImageOf2026[linked->count];
  for (int i = 0; i < linked->count; ++i) {
    to[i].header = from[i].header;
    to[i].header.version = kVersionOf2026;
    std::copy_n(from[i].rest, 6, to[i].rest);
  }
  auto* const converted = new DeviceImages(*linked);
  converted->images = to;
  __real___sycl_register_lib(converted);
}

extern "C" void __wrap___sycl_unregister_lib(DeviceImages*) {}
