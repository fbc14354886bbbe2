// The rounds of a kernel in which each rank has a part for each peer. In round t, a block
//
// 1. writes its share of the next chunk of each part to half t % 2 of its staging area;
// 2. tells the peers' blocks of its number, and hears the same from them;
// 3. reads its share of their chunks.
//
// Two ranks take only the rounds that their parts for each other need. So no rank has to know the
// sizes of the parts between the others.
#pragma once

#include "device/pull.cuh"

namespace car {

/// Thread r passes the `rounds` that it takes with rank r, and other threads pass 0. In round 0 the
/// first warp calls `open(rounds)`, which receives the headers and may raise that number. A closing
/// barrier must follow.
template <class Stage, class Open, class Read>
__device__ __forceinline__ void moveInRounds(Step& step, uint32_t rounds, const Stage& stage,
                                             const Open& open, const Read& read) {
  const int peer = step.thread();
  uint32_t round = 0;
  do {
    step.stall(Point::kSend);
    if (step.ok()) {
      stage(round);
    }
    const bool signals = step.sync() && round < rounds;
    if (signals) {
      announceRounds(step, peer, round + 1);
    }
    if (round == 0 && peer < kWarp) {
      open(rounds);
    }
    if (signals) {
      awaitRounds(step, peer, round + 1);
    }
    if (!step.sync()) {
      break;
    }
    step.stall(Point::kRead);
    read(round);
  } while (__syncthreads_or(++round < rounds ? 1 : 0) != 0);
}

}  // namespace car
