// The Hopper product, for bf16 and fp16 operands whose lines are aligned to 16 bytes.
// One warp of a persistent work-group finds tiles and fills a ring of stages by TMA, 64 of k each.
// Each consumer warp group multiplies 64 rows by wgmma, and each of its warps stores its own 16.
#pragma once
#include <cstddef>
#include <sycl/sycl.hpp>

#include "sycl/hopper/plan.hpp"
#include "sycl/hopper/ptx.hpp"
#include "sycl/hopper/wgmma.hpp"
#include "sycl/schedule.hpp"

namespace onednn_ops::gpu::hopper {

// A matrix that the groups share has one layer in its tensor map.
ONEDNN_OPS_INLINE int layer_of(const Matrix& matrix, const Tile<int32_t>& tile) {
  return matrix.group_stride ? tile.group : 0;
}

// A place in the ring of stages. A tile's description travels with its first stage, and a tile of
// depth 0 takes one stage with no data. A tile with no rows ends the work.
template <class S>
struct Ring {
  struct alignas(16) Control {
    Tile<int32_t> tile;
    uint64_t full, empty;
  };
  static_assert(sizeof(Control) * S::kStages <= 1024);
  using LocalControl = __attribute__((opencl_local)) Control;

  uint32_t base, stage = 0, lap = 0;

  ONEDNN_OPS_INLINE uint32_t a() const { return base + stage * S::kStageBytes; }
  ONEDNN_OPS_INLINE uint32_t b() const { return a() + S::kABytes; }
  ONEDNN_OPS_INLINE uint32_t control() const {
    return base + S::kControlAt + stage * sizeof(Control);
  }
  ONEDNN_OPS_INLINE uint32_t full() const { return control() + offsetof(Control, full); }
  ONEDNN_OPS_INLINE uint32_t empty() const { return control() + offsetof(Control, empty); }
  ONEDNN_OPS_INLINE Tile<int32_t>& tile() const {
    return static_cast<Control*>(reinterpret_cast<LocalControl*>(uint64_t{control()}))->tile;
  }

  ONEDNN_OPS_INLINE void wait_full() const { ptx::wait(full(), lap); }
  // Passes at once on the first lap.
  ONEDNN_OPS_INLINE void wait_empty() const { ptx::wait(empty(), lap ^ 1); }
  ONEDNN_OPS_INLINE void advance() {
    if (++stage == S::kStages) stage = 0, lap ^= 1;
  }
};

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct ProductKernel {
  using Sums = float[S::kCols / 2];
  static constexpr int kPieces = S::kCols / kLine, kPieceSums = kLine / 2;
  static constexpr int kBlockBytes = kLine * kLineBytes;
  Params params;

  [[intel::max_work_group_size(1, 1, S::kWorkItems),
    intel::min_work_groups_per_cu(S::kPerComputeUnit)]] void
  operator()(sycl::nd_item<1> item) const {
    namespace syclex = sycl::ext::oneapi::experimental;
    const auto scratch = syclex::static_address_cast<sycl::access::address_space::local_space>(
        static_cast<char*>(syclex::get_work_group_scratch_memory()));
    const uint32_t start = reinterpret_cast<std::uintptr_t>(scratch.get_decorated());
    const Ring<S> ring{(start + 1023) & ~1023u};
    const int id = item.get_local_id(0);
    // The shuffle tells the compiler that the value is the same in every lane.
    const int warp = sycl::select_from_group(item.get_sub_group(), id / 32, 0);

    if (id < S::kStages) {
      const Ring<S> own{ring.base, uint32_t(id)};
      ptx::barrier_init(own.full(), 1);
      ptx::barrier_init(own.empty(), 4 * S::kConsumers);
      ptx::fence_async();
    } else if (id == 32) {
      ptx::prefetch_map(ptx::parameters() + offsetof(Params, a_map));
      ptx::prefetch_map(ptx::parameters() + offsetof(Params, b_map));
    }
    sycl::group_barrier(item.get_group());

    if (warp < 4) {
      if constexpr (S::kConsumers > 1) ptx::give_up_registers<56>();
      if (warp == 0) produce(ring, item);
    } else {
      if constexpr (S::kConsumers > 1) ptx::take_registers<224>();
      consume(ring, item.get_sub_group(), warp - 4, id % 32);
    }
  }

  ONEDNN_OPS_INLINE void produce(Ring<S> ring, sycl::nd_item<1> item) const {
    const bool leader = item.get_local_id(0) == 0;
    const auto feed = [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      if (leader) {
        ring.wait_empty();
        ring.tile() = tile;
        if (tile.depth == 0) {
          ptx::arrive(ring.full());
          ring.advance();
        }
#pragma nounroll
        for (int done = 0; done < tile.depth; done += kLine, ring.advance()) {
          ring.wait_empty();
          load_stage(ring, tile, done);
        }
      }
      ptx::sync_warp();
    };
    for_each_claimed_tile(params.p, {S::kRows, S::kCols, params.band}, item, params.tile_counter,
                          feed);
    feed({});
  }

  // Boxes run on into the next group. Its rows only give sums that are never stored.
  ONEDNN_OPS_INLINE void load_stage(const Ring<S>& ring, const Tile<int32_t>& tile,
                                    int done) const {
    const auto load = [&](uint32_t to, size_t map, const Matrix& matrix, bool dense_k,
                          int side) ONEDNN_OPS_INLINE_LAMBDA {
      const int k = tile.k + done;
      ptx::tma_load(to, ptx::parameters() + map,
                    {dense_k ? k : side, dense_k ? side : k, layer_of(matrix, tile)}, ring.full());
    };
    constexpr int kABoxBytes = S::kConsumerRows * kLineBytes;
    // Boxes wholly outside the tile are left out: TMA is slow to fill what is out of bounds.
    const int a_boxes = ceil_div(tile.rows, S::kConsumerRows);
    const int b_boxes = ceil_div(tile.cols, kLine);
    ptx::arrive_expecting(ring.full(), a_boxes * kABoxBytes + b_boxes * kBlockBytes);
#pragma unroll
    for (int box = 0; box < kPieces; ++box)
      if (box < b_boxes)
        load(ring.b() + box * kBlockBytes, offsetof(Params, b_map), params.p.b, BDenseK,
             tile.col + box * kLine);
#pragma unroll
    for (int box = 0; box < S::kConsumers; ++box)
      if (box < a_boxes)
        load(ring.a() + box * kABoxBytes, offsetof(Params, a_map), params.p.a, ADenseK,
             tile.row + box * S::kConsumerRows);
  }

  ONEDNN_OPS_INLINE void consume(Ring<S> ring, sycl::sub_group lanes, int warp, int lane) const {
    const int consumer = warp / 4, first_row = warp * kWarpRows;
    const uint32_t buffer = ring.base + S::kBuffersAt + warp * S::kWarpBufferBytes;
    const auto uniform = [&](int value) { return sycl::select_from_group(lanes, value, 0); };
    Sums sums = {};
    while (true) {
      ring.wait_full();
      const Tile<int32_t> tile = ring.tile();
      const int rows = uniform(tile.rows), depth = uniform(tile.depth);
      if (rows == 0) break;

      if (depth == 0 || rows <= consumer * kWarpGroupRows) {
        skip(ring, greater(ceil_div(depth, kLine), 1), lane);
#pragma unroll
        for (float& sum : sums) sum = 0;
      } else if (S::kCols > 128 && uniform(tile.cols) <= S::kCols / 2) {
        multiply<greater(S::kCols / 2, 64)>(ring, depth, warp, lane, sums);
      } else {
        multiply<S::kCols>(ring, depth, warp, lane, sums);
      }

      if (first_row >= rows) continue;
      // TMA stops at the tensor's edge, but not at a group's.
      if (params.plain_store && (first_row + kWarpRows <= rows || params.p.ragged != kRaggedRows))
        store_plain(tile, first_row, lane, buffer, sums);
      else
        store_finished(tile, first_row, lane, buffer, sums);
    }
    if (lane == 0) ptx::tma_store_wait<0>();
  }

  ONEDNN_OPS_INLINE static void skip(Ring<S>& ring, int steps, int lane) {
#pragma nounroll
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_full();
      ptx::sync_warp();
      if (lane == 0) ptx::arrive(ring.empty());
    }
  }

  // Where the groups divide k, a stage's last lines are the next group's, and may even be NaN.
  // Each consumer zeroes all that it will read, so that neither waits for the other.
  ONEDNN_OPS_INLINE static void zero_lines(const Ring<S>& ring, int begin, int warp, int lane) {
    const int consumer = warp / 4, id = warp % 4 * 32 + lane;
    for (int at = begin * kLineBytes + id * 16; at < kBlockBytes; at += kWarpGroup * 16) {
      ptx::store_16_zero_bytes(ring.a() + consumer * kBlockBytes + at);
#pragma unroll
      for (int block = 0; block < kPieces; ++block)
        ptx::store_16_zero_bytes(ring.b() + block * kBlockBytes + at);
    }
    ptx::fence_async();
    ptx::sync_warp_group(consumer);
  }

  template <int Cols>
  ONEDNN_OPS_INLINE static void multiply(Ring<S>& ring, int depth, int warp, int lane, Sums& sums) {
    uint32_t previous_empty = 0;
    wgmma::pin(sums);
    // A path around the loop would copy the sums, and ptxas would then serialise every wgmma.
    __builtin_assume(depth > 0);
#pragma nounroll
    for (int done = 0; done < depth; done += kLine, ring.advance()) {
      const wgmma::Operand<ADenseK> a{ring.a() + warp / 4 * kBlockBytes};
      const wgmma::Operand<BDenseK> b{ring.b()};
      ring.wait_full();
      if (!ADenseK && !BDenseK && depth - done < kLine) zero_lines(ring, depth - done, warp, lane);
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < kLine / 16; ++slice)
        wgmma::multiply<Cols, Type>(sums, a, b, slice, done > 0 || slice > 0);
      wgmma::commit();
      wgmma::wait<1>();  // the step before is done, so its stage is free
      if (done > 0 && lane == 0) ptx::arrive(previous_empty);
      previous_empty = ring.empty();
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    if (lane == 0) ptx::arrive(previous_empty);
  }

  // Rounds 16x64 pieces into the two halves of the warp's buffer in turn, for TMA to store.
  ONEDNN_OPS_INLINE void store_plain(const Tile<int32_t>& tile, int first_row, int lane,
                                     uint32_t buffer, const Sums& sums) const {
    const int line = lane % kWarpRows;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t half = buffer + piece % 2 * kWarpRows * kLineBytes;
      uint32_t pairs[kPieceSums / 2];
#pragma unroll
      for (int i = 0; i < kPieceSums / 2; ++i)
        pairs[i] = ptx::narrow_pair<Type>(sums[piece * kPieceSums + 2 * i],
                                          sums[piece * kPieceSums + 2 * i + 1]);
      if (lane == 0) ptx::tma_store_wait<(kPieces > 1)>();
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::store_16x16(half + line * kLineBytes + ((2 * i + lane / 16) ^ line % 8) * 16,
                         pairs + 4 * i);
      ptx::fence_async();
      ptx::sync_warp();
      if (lane == 0)
        ptx::tma_store(
            ptx::parameters() + offsetof(Params, out_map),
            {tile.col + piece * kLine, tile.row + first_row, layer_of(params.p.out, tile)}, half);
    }
  }

  // Passes float32 pieces through the warp's buffer, so that each lane gets runs of 8 columns and
  // the shared epilogue is compiled once, outside the unrolled code.
  ONEDNN_OPS_INLINE void store_finished(const Tile<int32_t>& tile, int first_row, int lane,
                                        uint32_t buffer, const Sums& sums) const {
    // The address of 4 columns. The swizzle keeps both the writes and the reads off shared banks.
    const auto quad = [&](int row, int index) ONEDNN_OPS_INLINE_LAMBDA {
      return buffer + row * kLine * 4 + (index ^ row % 4 * 2 ^ index / 8) * 16;
    };
    if (lane == 0) ptx::tma_store_wait<0>();
#pragma nounroll
    for (int piece = 0; piece * kLine < tile.cols; ++piece) {
      ptx::sync_warp();
#pragma unroll
      for (int candidate = 0; candidate < kPieces; ++candidate) {
        if (candidate != piece) continue;
#pragma unroll
        for (int i = 0; i < kPieceSums / 2; ++i)
          ptx::store_2(quad(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8,
                       sums + candidate * kPieceSums + 2 * i);
      }
      ptx::sync_warp();
#pragma nounroll
      for (int row = lane / 8; row < lesser(kWarpRows, tile.rows - first_row); row += 4) {
        float run[8];
        ptx::load_4(quad(row, lane % 8 * 2), run);
        ptx::load_4(quad(row, lane % 8 * 2 + 1), run + 4);
        finish_run(params.p, tile, first_row + row, piece * kLine + lane % 8 * 8, run);
      }
    }
  }
};

}  // namespace onednn_ops::gpu::hopper
