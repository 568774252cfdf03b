// The ring of stages in local memory, through which the producers feed the consumers.
#pragma once
#include <cstddef>

#include "sycl/gemm/hopper/ptx.hpp"
#include "sycl/gemm/hopper/shapes.hpp"

namespace onednn_ops::gpu::hopper {

// Named barriers: one for each consumer, and one at which the gathering warps get each tile.
inline constexpr int kConsumerBarriers = 1, kGatherBarrier = 3;

// A matrix that the groups share has one plane in its tensor map.
ONEDNN_OPS_INLINE int plane_of(const Matrix& matrix, const Tile<int32_t>& tile) {
  return matrix.group_stride ? tile.group : 0;
}

// A place in the ring of stages. A tile's description travels with its first stage, and a tile of
// k_size 0 takes one stage with no data. A tile with no rows ends the work.
template <class S>
struct Ring {
  struct alignas(16) Control {
    Tile<int32_t> tile;
    uint64_t full, empty;
  };
  // The ring's depth keeps the cluster's first member from overwriting a claim that the second has
  // not read.
  static constexpr int kNotesAt = 512, kNotes = 8;
  static_assert(sizeof(Control) * S::kStages <= kNotesAt);
  static_assert(S::kCluster == 1 || S::kStages + 1 < kNotes);

  uint32_t base, stage = 0, lap = 0;

  ONEDNN_OPS_INLINE uint32_t a(int layer = 0) const {
    return base + (stage * S::kLayers + layer) * S::kLayerBytes;
  }
  ONEDNN_OPS_INLINE uint32_t b(int layer = 0) const { return a(layer) + S::kABytes; }
  ONEDNN_OPS_INLINE uint32_t control() const {
    return base + S::kControlAt + stage * sizeof(Control);
  }
  ONEDNN_OPS_INLINE uint32_t full() const { return control() + offsetof(Control, full); }
  ONEDNN_OPS_INLINE uint32_t empty() const { return control() + offsetof(Control, empty); }
  ONEDNN_OPS_INLINE Tile<int32_t>& tile() const { return ptx::local<Control>(control()).tile; }
  ONEDNN_OPS_INLINE uint32_t note(uint32_t turn) const {
    return base + S::kControlAt + kNotesAt + turn % kNotes * sizeof(uint64_t);
  }

  ONEDNN_OPS_INLINE void wait_full() const { ptx::wait(full(), lap); }
  // Does not wait on the first trip around the ring.
  ONEDNN_OPS_INLINE void wait_empty() const { ptx::wait(empty(), lap ^ 1); }
  ONEDNN_OPS_INLINE void advance() {
    if (++stage == S::kStages) stage = 0, lap ^= 1;
  }

  // A consumer warp is done with a stage. All of the cluster's members load into it, and must know.
  ONEDNN_OPS_INLINE static void release(uint32_t empty, int lane) {
    if (lane >= S::kCluster) return;
    S::kCluster > 1 ? ptx::arrive_at(ptx::address_in(lane, empty)) : ptx::arrive(empty);
  }

  // For a consumer warp that has no part in a tile.
  ONEDNN_OPS_INLINE void skip(int k_size) {
#pragma nounroll
    do {
      wait_full();
      ptx::sync_warp();
      release(empty(), ptx::lane());
      advance();
    } while ((k_size -= S::kStep) > 0);
  }
};

// A tile's columns come in pieces of kLine. Where they are `paired`, each piece of a gate's first
// half is followed by its twin in the second.
struct Piece {
  int col, cols;  // `cols` is what is left of the tile, and may be more than kLine or below 0

  ONEDNN_OPS_INLINE Piece(const Params& params, const Tile<int32_t>& tile, int index) {
    const int first = (index >> params.paired) * kLine;
    col = tile.col + first + (index & params.paired) * int(tiled_cols(params.p));
    cols = tile.cols - first;
  }
};

ONEDNN_OPS_INLINE int count_pieces(const Params& params, int tile_cols) {
  return ceil_div(tile_cols, kLine) << params.paired;
}

}  // namespace onednn_ops::gpu::hopper
