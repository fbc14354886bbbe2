#include <numeric>
#include <stdexcept>
#include <utility>

#include "format/codec.h"
#include "format/text.h"
#include "operators/allreduce/allreduce.h"
#include "operators/sparse/sparse.h"

namespace car {
namespace {

// Calls `body(first, count)` for runs of elements that one step of a codec can take.
template <class Body>
void forEachRun(int64_t count, const Body& body) {
  constexpr int64_t kRun = int64_t{1} << 26;
  for (int64_t first = 0; first < count; first += kRun) {
    body(first, std::min(kRun, count - first));
  }
}

class SparseSum {
 public:
  // Each row has codec blocks of its own, so its codes do not depend on the other touched rows.
  SparseSum(const SparseAllreduce& call, const Steps& steps)
      : call_(call),
        steps_(steps),
        codec_(unlessLossless(call.options.codec)),
        dtype_(elementBytes(call.values.dtype) == 2 ? DType::kFloat32 : call.values.dtype),
        width_(isCoded() ? roundUp<int64_t>(call.width, kBlockElements) : call.width),
        bytesOnWire_(isCoded() ? codeBytes(codec_, width_) : width_ * elementBytes(dtype_)),
        groupCounts_(borrow<GroupCount>(steps.worldSize)) {}

  void run(const SparseAllocator& allocate) {
    const Borrowed indices = flattened(call_.indices, steps_.compute, steps_.memory);
    const Borrowed values = flattened(call_.values, steps_.compute, steps_.memory);
    own_ = group(flatLayout(indices.get(), call_.indices.dtype, call_.indices.count));
    const int64_t sent = agreeOnCounts();
    groupAll();
    const RowSum ownSums{.from = {values.get(), call_.values.dtype, call_.width},
                         .to = {},
                         .rows = ownCount_,
                         .groups = own_};
    const Last finish = [&](RowSum last) {
      const SparseOutput output = allocate(touched_);
      last.to = {static_cast<std::byte*>(output.values), call_.values.dtype, call_.width};
      steps_.rows.sum(last);
      copyKeys(all_, touched_, output.indices);
    };
    const Piece window = steps_.exchange.window();
    if (sent >= 2 * touched_) {
      finish(reduceDensely(ownSums));
    } else if (!isCoded() && window.data != nullptr &&
               std::ranges::max(places_) * bytesOnWire_ <= window.bytes) {
      readRowsInPlace(ownSums, window, finish);
    } else {
      finish(gatherRows(ownSums));
    }
  }

 private:
  /// A function that gives the last RowSum its destination, and runs it.
  using Last = std::function<void(RowSum)>;

  bool isCoded() const { return codec_ != Codec::kNone; }

  template <class T>
  T* borrow(size_t count) {
    borrowed_.push_back(steps_.memory.borrow(count * sizeof(T)));
    return reinterpret_cast<T*>(borrowed_.back().get());
  }

  Rows borrowSums(int64_t rows) {
    return {borrow<std::byte>(rows * width_ * elementBytes(dtype_)), dtype_, width_};
  }

  Groups group(const Layout& indices, std::span<const int64_t> runs = {}) {
    const int64_t room = indices.count + Groups::kKeyPadding;
    auto* words = borrow<int64_t>(3 * room);
    const Groups groups{words, words + room, words + (2 * room)};
    steps_.rows.group(indices, runs, call_.tableRows, groups, groupCounts_ + steps_.rank);
    return groups;
  }

  void copyKeys(const Groups& groups, int64_t count, void* to) {
    steps_.compute.pack(flatLayout(groups.keys, DType::kInt64, count), 0, count,
                        static_cast<std::byte*>(to));
  }

  // Returns how many groups the ranks have together.
  int64_t agreeOnCounts() {
    steps_.allGather(groupCounts_, sizeof(GroupCount));
    steps_.exchange.confirm();
    std::vector<GroupCount> all(steps_.worldSize);
    steps_.memory.read(all.data(), reinterpret_cast<std::byte*>(groupCounts_),
                       all.size() * sizeof(GroupCount));
    // The counts are padded so that each rank's keys, and its rows, start on a vector.
    const auto multiple =
        static_cast<int64_t>(kVectorBytes / std::gcd(bytesOnWire_, sizeof(int64_t)));
    int64_t total = 0;
    for (const GroupCount& groupCount : all) {
      if (groupCount.strayPosition >= 0) {
        throw std::out_of_range(concat("indices has ", groupCount.stray, " on rank ",
                                       places_.size(), ", at position ", groupCount.strayPosition,
                                       ", but num_rows is ", call_.tableRows));
      }
      places_.push_back(roundUp(groupCount.groups, multiple));
      total += groupCount.groups;
    }
    ownCount_ = all[steps_.rank].groups;
    allPlaces_ = std::reduce(places_.begin(), places_.end());
    return total;
  }

  // Borrows room for each rank's places, at `bytesInPlace` bytes a place.
  std::vector<Piece> borrowParts(size_t bytesInPlace) {
    std::vector<size_t> sizes(places_.begin(), places_.end());
    std::ranges::for_each(sizes, [&](size_t& size) { size *= bytesInPlace; });
    return Steps::consecutive(borrow<std::byte>(allPlaces_ * bytesInPlace), sizes);
  }

  void groupAll() {
    const std::vector<Piece> keys = borrowParts(sizeof(int64_t));
    copyKeys(own_, places_[steps_.rank], keys[steps_.rank].data);
    steps_.allGather(keys);
    all_ = group(flatLayout(keys[0].data, DType::kInt64, allPlaces_), places_);
    steps_.exchange.confirm();
    GroupCount groupCount{};
    steps_.memory.read(&groupCount, reinterpret_cast<std::byte*>(groupCounts_ + steps_.rank),
                       sizeof(groupCount));
    touched_ = groupCount.groups;
  }

  RowSum sumOfRanks(const Rows& everyones) const {
    return {.from = everyones,
            .to = {},
            .rows = touched_,
            .groups = all_,
            .divisor = call_.options.op == ReduceOp::kAvg ? steps_.worldSize : 1};
  }

  void readRowsInPlace(RowSum own, Piece window, const Last& finish) {
    own.to = {window.data, dtype_, width_};
    steps_.rows.sum(own);
    steps_.exchange.readWindows([&](std::span<const std::byte* const> windows) {
      RowSum total = sumOfRanks(own.to);
      total.parts.count = steps_.worldSize;
      std::ranges::copy(windows, total.parts.data);
      std::exclusive_scan(places_.begin(), places_.end(), total.parts.firstRow, int64_t{0});
      finish(total);
    });
  }

  // These two return the last RowSum, which has no destination yet.

  RowSum reduceDensely(RowSum own) {
    own.to = borrowSums(touched_);
    own.groupCount = std::exchange(own.rows, touched_);
    own.wanted = all_.keys;
    steps_.rows.sum(own);
    allreduceInSteps(
        steps_, own.to.data,
        {.count = touched_ * width_, .dtype = dtype_, .op = call_.options.op, .codec = codec_});
    return {own.to, {}, touched_};
  }

  RowSum gatherRows(RowSum own) {
    const std::vector<Piece> parts = borrowParts(bytesOnWire_);
    std::byte* wire = parts[0].data;
    const Rows everyones = isCoded() ? borrowSums(allPlaces_) : Rows{wire, dtype_, width_};
    own.to = isCoded() ? everyones : Rows{parts[steps_.rank].data, dtype_, width_};
    steps_.rows.sum(own);
    if (isCoded()) {
      encode(own.to, own.rows, parts[steps_.rank].data);
    }
    steps_.allGather(parts);
    RowSum total = sumOfRanks(everyones);
    if (!isCoded()) {
      return total;
    }
    decode(wire, everyones, allPlaces_);
    total.to = borrowSums(touched_);
    steps_.rows.sum(total);
    // The sums pass through the codec once more, as an allreduce's would.
    encode(total.to, touched_, wire);
    decode(wire, total.to, touched_);
    return {total.to, {}, touched_};
  }

  void encode(const Rows& from, int64_t rows, std::byte* codes) {
    forEachRun(rows * width_, [&](int64_t first, int64_t count) {
      steps_.compute.encode(codec_, dtype_, from.data + (first * elementBytes(dtype_)),
                            codes + codeBytes(codec_, first), count);
    });
  }

  void decode(const std::byte* codes, const Rows& to, int64_t rows) {
    forEachRun(rows * width_, [&](int64_t first, int64_t count) {
      steps_.compute.decode(codec_, dtype_, codes + codeBytes(codec_, first),
                            to.data + (first * elementBytes(dtype_)), count, {});
    });
  }

  const SparseAllreduce& call_;
  const Steps& steps_;
  Codec codec_;
  // These three describe a row of sums.
  DType dtype_;
  int64_t width_;
  size_t bytesOnWire_;

  std::vector<Borrowed> borrowed_;
  GroupCount* groupCounts_;
  Groups own_;
  int64_t ownCount_ = 0;
  /// Each rank has a place for each of its groups, and some padding. `all_` groups those places.
  std::vector<int64_t> places_;
  int64_t allPlaces_ = 0;
  Groups all_;
  int64_t touched_ = 0;
};

}  // namespace

void SparseAllreduce::runInSteps(const Steps& steps, const SparseAllocator& allocator) const {
  SparseSum(*this, steps).run(allocator);
}

}  // namespace car
