// The buffers in which a tensor's parts travel whole. They are the tensor itself if its layout will
// do, and otherwise a copy that is packed, and encoded if there is a codec.
#pragma once

#include <vector>

#include "compute/memory_access.h"
#include "format/pitched_span.h"

namespace car {

class WireBuffers {
 public:
  /// The layout that the kernel or NCCL needs. `kJoined` is flat, with no gaps between the parts.
  enum class Shape : uint8_t {
    kPitched,
    kFlat,
    kJoined,
  };

  /// `parts` must outlive the buffers.
  WireBuffers(std::span<const Layout> parts, Codec codec, Shape shape, const MemoryAccess& memory);

  const std::vector<PitchedSpan>& spans() const { return spans_; }
  bool areCopies() const { return copy_ != nullptr; }

  /// `fill` copies or encodes the tensor into the buffers, and `deliver` does the reverse.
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
