// The collective steps that larger operators are made of, on buffers that are dense and aligned.
#pragma once

#include <vector>

#include "collective/staged_allreduce.h"

namespace car {

class Steps {
 public:
  Steps(int rank, int worldSize, Exchange& exchange, Compute& compute, const Scratch& scratch)
      : rank_(rank),
        worldSize_(worldSize),
        exchange_(exchange),
        compute_(compute),
        scratch_(scratch) {}

  int rank() const { return rank_; }
  int worldSize() const { return worldSize_; }

  /// `parts[r]` is this rank's place for rank r's part. Its own is filled, and the others' will be.
  void allGather(std::span<const Piece> parts);

  /// Each rank passes as many values. Returns all, in rank order.
  template <class T>
  std::vector<T> gatherValues(const std::vector<T>& own) {
    std::vector<T> all(own.size() * worldSize_);
    std::ranges::copy(own, all.begin() + (rank_ * own.size()));
    allGather(consecutive(reinterpret_cast<std::byte*>(all.data()),
                          std::vector(worldSize_, own.size() * sizeof(T))));
    return all;
  }

  /// `data` has `count` elements for each rank. This rank's become their sum over the ranks. With a
  /// codec they are float32 or float64, and the sum is not encoded again.
  void reduceScatter(std::byte* data, int64_t count, DType dtype, Codec codec);

  /// In place.
  void allreduce(std::byte* data, int64_t count, DType dtype, ReduceOp op, Codec codec);

  /// Parts of these sizes, one after the other.
  static std::vector<Piece> consecutive(std::byte* data, std::span<const size_t> sizes);

 private:
  int rank_;
  int worldSize_;
  Exchange& exchange_;
  Compute& compute_;
  Scratch scratch_;
};

}  // namespace car
