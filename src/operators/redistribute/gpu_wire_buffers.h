// The parts of a tensor as they travel whole: where they are if that will do, and else in a copy
// that is packed, and encoded if there is a codec.
#pragma once

#include <vector>

#include "compute/memory_access.h"
#include "format/pitched_span.h"

namespace car {

class WireBuffers {
 public:
  /// What their carrier needs.
  enum class Shape : uint8_t {
    kPitched,
    kFlat,
    /// Flat, and each right after the one before.
    kJoined,
  };

  /// `parts` outlives them.
  WireBuffers(std::span<const Layout> parts, Codec codec, Shape shape, const MemoryAccess& memory);

  const std::vector<PitchedSpan>& spans() const { return spans_; }
  bool areCopies() const { return copy_ != nullptr; }

  /// From the tensor, and to it.
  void fill(Compute& compute, const Scratch& scratch) const;
  void deliver(Compute& compute, const Scratch& scratch) const;

 private:
  template <class Body>
  void forEachCodedChunk(Compute& compute, const Scratch& scratch, const Body& body) const;

  std::span<const Layout> parts_;
  Codec codec_;
  Borrowed copy_;
  std::vector<PitchedSpan> spans_;
};

}  // namespace car
