// What an XPU build of torch does with SYCL: it makes in-order queues, describes the device,
// allocates, and records graphs.
#include <sstream>
#include <sycl/sycl.hpp>

namespace syclex = sycl::ext::oneapi::experimental;
using Graph = syclex::command_graph<syclex::graph_state::modifiable>;

#pragma GCC visibility push(default)
extern "C" {

sycl::queue* new_queue() {
  return new sycl::queue(sycl::gpu_selector_v, sycl::property::queue::in_order{});
}

sycl::queue* default_queue() {
  static sycl::queue* const queue = new_queue();
  return queue;
}

bool is_recording(sycl::queue* queue) {
  return queue->ext_oneapi_get_state() == syclex::queue_state::recording;
}

void wait_for(sycl::queue* queue) {
  if (!is_recording(queue)) queue->wait_and_throw();
}

void* allocate_on_host(size_t bytes) {
  return sycl::aligned_alloc_host(512, bytes, *default_queue());
}

Graph* begin_recording(sycl::queue* queue) {
  auto* const graph = new Graph(queue->get_context(), queue->get_device());
  graph->begin_recording(*queue);
  return graph;
}

void end_recording(Graph* graph) { graph->end_recording(); }

void replay(Graph* graph, sycl::queue* queue) {
  auto ready = graph->finalize();
  queue->ext_oneapi_graph(ready);
  queue->wait_and_throw();
}

const char* describe() {
  namespace info = sycl::info::device;
  const sycl::device device = default_queue()->get_device();
  std::ostringstream json;
  json << R"({"name": ")" << device.get_info<info::name>() << R"(", "platform_name": ")"
       << device.get_platform().get_info<sycl::info::platform::name>()
       << R"(", "driver_version": ")" << device.get_info<info::driver_version>()
       << R"(", "architecture": )"
       << uint64_t(device.get_info<syclex::info::device::architecture>()) << R"(, "gpu_eu_count": )"
       << device.get_info<sycl::ext::intel::info::device::gpu_eu_count>() << R"(, "total_memory": )"
       << device.get_info<info::global_mem_size>() << R"(, "has_fp64": )"
       << device.has(sycl::aspect::fp64) << "}";
  static const std::string text = json.str();
  return text.c_str();
}
}
#pragma GCC visibility pop
