// What a kernel tells the compilers about its work-groups.
#pragma once

// Left alone, NVIDIA's compiler takes so many registers that too few loads are in flight. It is
// asked to leave room for `resident` work-groups on a compute unit.
#ifdef __NVPTX__
#define ONEDNN_OPS_WORK_GROUPS(work_items, resident) \
  [[intel::max_work_group_size(1, 1, work_items), intel::min_work_groups_per_cu(resident)]]
#else
#define ONEDNN_OPS_WORK_GROUPS(work_items, resident) [[sycl::reqd_work_group_size(work_items)]]
#endif
