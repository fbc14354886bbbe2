// One call for each way through the protocol, with data that differs by rank, call and position.
#pragma once

#include <array>

#include "rank.h"

namespace car::test {

/// Each kind of work is named for the kernel that a GPU runs for it.
enum class Work : uint8_t {
  kPush,
  kRollCall,
  kPushTwoShot,
  kOneShot,
  kInPlaceOneShot,
  kTwoShot,
  kInPlaceTwoShot,
  kStreamed,
  kStaged,
  kLossless,
  kPushLookup,
  kFlaggedLookup,
  kBags,
  kNorm,
  kShortNorm,
  kExperts,
  kTiles,
  kSkinnyGemm,
  kSparse,
  kScatterAndGather,
  kPushMoves,
  kStreamedMoves,
  kPooled,
  kBatches,
  /// On a GPU the ring needs NCCL.
  kRing,
};

inline constexpr std::array kAllWork{
    Work::kPush,           Work::kRollCall,       Work::kPushTwoShot,
    Work::kOneShot,        Work::kInPlaceOneShot, Work::kTwoShot,
    Work::kInPlaceTwoShot, Work::kStreamed,       Work::kStaged,
    Work::kLossless,       Work::kPushLookup,     Work::kFlaggedLookup,
    Work::kBags,           Work::kNorm,           Work::kShortNorm,
    Work::kTiles,          Work::kSparse,         Work::kScatterAndGather,
    Work::kPushMoves,      Work::kStreamedMoves,  Work::kSkinnyGemm,
    Work::kExperts,        Work::kPooled,         Work::kBatches};

std::string_view name(Work work);

class Workload {
 public:
  /// Collective.
  Workload(Rank& rank, const Options& options);

  /// Collective. Returns what was wrong with the result, or the error, or nothing.
  std::string run(Work work);

  /// Overwrites the input that peers read in place.
  void spoilReachableInput() const;

  Communicator& communicator() const { return *communicator_; }

 private:
  template <class T>
  std::string sum(const std::shared_ptr<void>& input, const AllreduceOptions& options);
  template <class T>
  std::string lookUp(bool inBags);
  std::string sumInAChain();
  std::string sumWithoutLoss();
  std::string normalize(int64_t rows);
  std::string combineAndQuantize();
  std::string multiply();
  std::string multiplyInAChain();
  std::string sumRows();
  std::string scatterAndGather();
  std::string swapParts();
  std::string swapUnevenParts();
  std::string sendSums();
  std::string sendBagsAndLookUp();
  std::string passOn();

  /// Returns the sum of the current call's inputs on the ranks from `begin` up to `end`.
  template <class T>
  std::vector<T> valuesOf(int begin, int end) const;
  template <class T>
  std::string compare(const std::vector<T>& expected) const {
    return compare(output_, expected);
  }
  template <class T>
  std::string compare(const std::shared_ptr<void>& output, const std::vector<T>& expected) const;

  Rank& rank_;
  std::unique_ptr<Communicator> communicator_;
  std::shared_ptr<void> plain_;
  std::shared_ptr<void> reachable_;
  std::shared_ptr<void> output_;
  std::shared_ptr<void> counting_;
  std::shared_ptr<void> sparseIndices_;
  int turn_ = 0;
};

}  // namespace car::test
