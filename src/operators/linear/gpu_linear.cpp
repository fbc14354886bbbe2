// Queues a GEMM and its allreduce. A large product is cut into tiles of whole rows, and a tile is
// exchanged on a side stream while the next one is multiplied.

#include <array>

#include "algorithms/launch_constants.h"
#include "exchange/peer_exchange.h"
#include "operators/gpu_call.h"
#include "operators/linear/gpu_gemm.h"
#include "operators/linear/gpu_side_stream.h"
#include "operators/linear/linear.h"

namespace car {
namespace {

struct LinearState {
  // cuBLASLt's workspace is the scratch for strided outputs, which is free since this one is dense.
  explicit LinearState(const GpuResources& resources)
      : gemms(resources.gpu.index, resources.scratch.data, resources.scratch.bytes),
        multiprocessors(attributeOf(resources.gpu.index, cudaDevAttrMultiProcessorCount)) {}

  Gemms gemms;
  int multiprocessors;
  SideStream side;
  SideStream::Mark multiplied;
  // The even tiles share one mark, and the odd tiles the other.
  std::array<SideStream::Mark, 2> exchanged;
};

struct Tile {
  Gemms::Ready gemm;
  Allreduce sum;
};

uint32_t blocksBesideGemm(const Group& group) {
  return std::min(std::max(group.maxBlocks / fitted::kDivisorBesideGemm, 2U), group.maxBlocks);
}

// All tiles are planned first, so that nothing is sent if one of them is refused.
std::vector<Tile> cut(const GpuCall& on, const Linear& call, const Product& product,
                      int multiprocessors) {
  const TilePlan& plan = call.tiles;
  const int64_t rows = call.gemm.input.rows;
  const int64_t width = call.gemm.weight.rows;
  static_assert(2 * kTileBytes <= kChunkBytes);
  const size_t room = plan.several ? kTileBytes : kChunkBytes;
  const int others = std::max(multiprocessors - static_cast<int>(blocksBesideGemm(on.group)), 1);
  std::vector<Tile> tiles;
  for (int64_t first = 0; tiles.empty() || first < rows; first += plan.rows) {
    const int64_t count = std::min(plan.rows, rows - first);
    Allreduce sum = call.sum;
    sum.spec.count = count * width;
    std::byte* place = sum.output.data + (first * width * elementBytes(sum.spec.dtype));
    sum.input = sum.output = flatLayout(place, sum.spec.dtype, sum.spec.count);
    sum.schedule = plan.scheduleOf(on.resources.topology, sum.spec);
    if (rowOf(sum.schedule.method).form == Form::kPulled && !on.group.heapsOnHost &&
        bytesOf(sum.spec) <= room) {
      sum.input.data = on.group.ownHeap + HeapMap::kProducts + (tiles.size() % 2 * room);
    }
    tiles.push_back({product.rows(first, count, sum.input.data, first > 0 ? others : 0), sum});
  }
  return tiles;
}

// A GEMM's cluster needs several free multiprocessors side by side. On a crowded GPU, the ranks
// that wait for it with whole grids might leave it none. So there they first wait with one block.
void meetIfCrowded(const GpuCall& on) {
  if (on.resources.isCrowded && on.route == Route::kCustom) {
    meetPeers(on.group, on.signature, on.stream);
  }
}

void overlap(const GpuCall& on, const LinearState& state, const std::vector<Tile>& tiles) {
  cudaStream_t side = state.side.beside(on.stream);
  Group narrow = on.group;
  narrow.maxBlocks = blocksBesideGemm(on.group);
  const auto join = [&] {
    state.exchanged[0].set(side);
    state.exchanged[0].await(on.stream);
  };
  try {
    for (size_t i = 0; i < tiles.size(); ++i) {
      // The peers must have read the tile that was last in this half of the products' area.
      if (i >= 2 && keeps(Guard::kTileWait)) {
        state.exchanged.at(i % 2).await(on.stream);
      }
      state.gemms.run(tiles[i].gemm, on.stream);
      state.multiplied.set(on.stream);
      state.multiplied.await(side);
      GpuCall part =
          on.with(on.resources, i + 1 < tiles.size() ? narrow : on.group, on.route, side);
      // After the first tile, no peer is far behind.
      part.inBackground = on.inBackground && i == 0;
      meetIfCrowded(part);
      tiles[i].sum.queueOnGpu(part);
      state.exchanged.at(i % 2).set(side);
    }
  } catch (...) {
    errorOf(join);
    throw;
  }
  join();
}

// A `norm` follows the allreduce. If the product is one tile, the two may share a kernel.
void queue(const GpuCall& on, const Linear& call, const NormedAllreduce* norm) {
  auto& state = on.resources.stateOf<LinearState>();
  const Product product(state.gemms, call.gemm, beforeSending(on.memory), on.stream);
  const std::vector<Tile> tiles = cut(on, call, product, state.multiprocessors);
  if (tiles.size() == 1) {
    state.gemms.run(tiles[0].gemm, on.stream);
    meetIfCrowded(on);
    norm != nullptr ? NormedAllreduce{tiles[0].sum, norm->task, norm->spec}.queueOnGpu(on)
                    : tiles[0].sum.queueOnGpu(on);
    return;
  }
  overlap(on, state, tiles);
  // A tile that fails poisons its own rows, but not those of the tiles before it.
  on.poisonIfFailed(call.sum.output);
  if (norm != nullptr) {
    norm->queueWithoutSum(on);
  }
}

}  // namespace

void Linear::queueOnGpu(const GpuCall& on) const {
  requireAlignedProduct(sum.output);
  queue(on, *this, nullptr);
}

void NormedLinear::queueOnGpu(const GpuCall& on) const {
  norm.checkForGpu();
  if (!asAllreduceRmsNorm) {
    queue(on, linear, &norm);
    return;
  }
  Product(on.resources.stateOf<LinearState>().gemms, linear.gemm, beforeSending(on.memory),
          on.stream)
      .queueWhole(norm.sum.input.data);
  norm.queueOnGpu(on);
}

}  // namespace car
