#include "operators/norm/block_lanes.cuh"
#include "operators/norm/held_row.cuh"
#include "operators/norm/norm_launch.cuh"

namespace car {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 16;

template <class T>
__global__ __launch_bounds__(kThreads) void quantizeKernel(const T* normed,
                                                           CAR_PARAMETER FlatBlocks blocks) {
  const float global = globalScaleOf(blocks);
  const uint64_t inRow = blocks.width() / kBlockRun;
  const uint64_t count = blocks.map.rows * inRow;
  clearPadding(blocks, threadInGrid(), threadsInGrid());
  for (uint64_t number = threadInGrid(); number - laneInWarp() < count; number += threadsInGrid()) {
    const auto run = reinterpret_cast<const Packed<T, kBlockRun>*>(normed)[min(number, count - 1)];
    const Packed<float, 1> largest{{{largestMagnitude(widened(run))}}};
    quantizeRun(blocks, global, widened(run), largestOfBlocks(blocks, largest)[0],
                {number < count, number, number / inRow, number % inRow});
  }
}

template <class T, int kHeld>
__global__ __launch_bounds__(kRowThreads) void heldBlockKernel(CAR_PARAMETER FlatNorm norm,
                                                               CAR_PARAMETER FlatBlocks blocks) {
  forEachRowOfBlock(norm, [&](int64_t row) {
    const float global = globalScaleOf(blocks);
    const HeldRow<T, kHeld> held(norm, row);
    roundAndQuantize<T, kHeld>(
        blocks, global, norm.normed, [&](int n) { return held.valuesAt(n); },
        [&](int n) {
          return RunPlace{held.exists(n), static_cast<uint64_t>(held.index(n)),
                          static_cast<uint64_t>(row), held.column(n)};
        });
  });
  clearPadding(blocks, threadInGrid(), threadsInGrid());
}

template <class Grid>
struct BlockArgs {
  Grid grid;
  NormRows norm;
  FlatBlocks blocks;
  Divisor<uint64_t> byRow;
};

// The epilogue of a plain norm, which goes on to quantize its rounded result.
template <class T, class Team>
class QuantizeBlocks : public Normalize<T, true, Team, BlockArgs<typename Team::Grid>> {
  using Plain = Normalize<T, true, Team, BlockArgs<typename Team::Grid>>;

 public:
  using Plain::Plain;

  // The padding is written while the peers' data is on its way.
  __device__ void loadConstants() {
    Plain::loadConstants();
    global_ = globalScaleOf(this->task_.blocks);
    if (const ThreadRange range = this->range(); range.at(0) < kNowhere) {
      clearPadding(this->task_.blocks, range.at(0),
                   Team::kIsLean ? this->sum_.vectors() : range.stride);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void complete(Step& step, const Batch<kCount>& results) {
    const auto& task = this->task_;
    this->normalize(step, results, [&](const auto& valuesAt) {
      roundAndQuantize<T, kCount>(task.blocks, global_, task.norm.normed, valuesAt, [&](int n) {
        const uint32_t index = results.index[n];
        return RunPlace{this->exists(index), index, task.byRow.divide(index), this->team_.column()};
      });
    });
  }

  __device__ void finish(Step& step) const { step.finish(Poison{&this->task_, &this->sum_}); }

 private:
  struct Poison {
    __device__ void operator()(uint32_t thread, uint32_t threads) const {
      const auto fill = [&](void* data, int64_t bytes, uint8_t with) {
        for (int64_t i = thread; data != nullptr && i < bytes; i += threads) {
          static_cast<uint8_t*>(data)[i] = with;
        }
      };
      const FlatBlocks& blocks = args->blocks;
      fill(args->norm.sums, sum->bytes, BlockScaling::kNan);
      fill(args->norm.normed, sum->bytes, BlockScaling::kNan);
      fill(blocks.scales, blocks.map.bytes(), BlockScaling::kNan);
      fill(blocks.codes, blocks.codeBytes(), blocks.scaling.hasFp4Codes() ? 0 : BlockScaling::kNan);
    }

    const Plain::Args* args;
    const FusedTask* sum;
  };

  float global_ = 1;
};

template <class T>
  requires(sizeof(T) == 2)
struct BlockNorm : QuantizeBlocks<T, RowTeam> {
  using QuantizeBlocks<T, RowTeam>::QuantizeBlocks;
};

template <class T>
  requires(sizeof(T) == 2)
struct ShortBlockNorm : QuantizeBlocks<T, RowCluster> {
  using QuantizeBlocks<T, RowCluster>::QuantizeBlocks;
};

}  // namespace

void quantizeOnGpu(const std::byte* normed, DType dtype, const FlatBlocks& blocks, Stream stream) {
  const int64_t runs = blocks.map.rows * blocks.width() / kBlockRun;
  visitFloating(dtype, [&]<class T>(T /*type*/) {
    launch<quantizeKernel<T>>(Launch::covering(runs, kThreads, kThreads, stream, kMostBlocks),
                              reinterpret_cast<const T*>(normed), blocks);
  });
}

void normalizeToBlocks(const FlatNorm& norm, const FlatBlocks& blocks, Stream stream) {
  requireQueued(withHeldRows(norm, [&]<class T, int kHeld> {
    launch<heldBlockKernel<T, kHeld>>(rowLaunch(norm, stream), norm, blocks);
  }));
}

void fusedQuantizedNorm(const FusedCall& sum, const FlatNorm& norm, const FlatBlocks& blocks) {
  // A kernel has at most 2^20 vectors, in rows of at most 2^12.
  static_assert(kChunkBytes / kVectorBytes * kMaxSegments * kWarp <= uint64_t{1} << 32);
  const auto argsFor = [&]<class Grid>(const Grid& grid) {
    return BlockArgs<Grid>{grid, norm, blocks, Divisor<uint64_t>(grid.vectors)};
  };
  requireQueued(launchNorm<WholeTensor, ShortBlockNorm, BlockNorm>(sum, norm, NoArgs{}, argsFor));
}

}  // namespace car
