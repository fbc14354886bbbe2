// The forms of a pushed allreduce, and which of them have kernels.
#pragma once

#include "fused/push_one_shot.cuh"
#include "fused/push_two_shot.cuh"

namespace car {

/// The first two are one-shot. A long one is too long for a spared block and one vector a thread.
enum class Push : uint8_t { kShort, kLong, kTwoShot };

/// The vectors that a thread of a long one has in flight, between two ranks.
inline constexpr int kLongPushBatch = 4;

/// Only two ranks push long messages in batches, and only more push in two shots.
template <Push kForm, class Epilogue, int kCapacity>
auto pushKernel() -> void (*)(Group, FusedTask, typename Epilogue::Task) {
  if constexpr (kForm == Push::kTwoShot && kCapacity > 2) {
    return pushTwoShotKernel<Epilogue, kCapacity>;
  } else if constexpr (kForm == Push::kLong && kCapacity == 2) {
    return pushOneShotKernel<Epilogue, kCapacity, kLongPushBatch>;
  } else if constexpr (kForm == Push::kShort || (kForm == Push::kLong && !Epilogue::kIsPlainSum)) {
    return pushOneShotKernel<Epilogue, kCapacity, 1>;
  } else {
    return nullptr;
  }
}

}  // namespace car
