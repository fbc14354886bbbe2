#include "operators/redistribute/gpu_wire_buffers.h"

#include "format/codec.h"
#include "operators/redistribute/schedule.h"

namespace car {
namespace {

bool haveShape(std::span<const Layout> parts, WireBuffers::Shape shape) {
  const std::byte* next = parts[0].data;
  for (const Layout& part : parts) {
    const bool fits =
        shape == WireBuffers::Shape::kPitched ? PitchedSpan::describes(part) : part.isFlat();
    if (!fits || (shape == WireBuffers::Shape::kJoined && part.data != next)) {
      return false;
    }
    next = part.data + (part.count * elementBytes(part.dtype));
  }
  return true;
}

}  // namespace

WireBuffers::WireBuffers(std::span<const Layout> parts, Codec codec, Shape shape,
                         const MemoryAccess& memory)
    : parts_(parts), codec_(codec) {
  spans_.reserve(parts.size());
  if (codec == Codec::kNone && haveShape(parts, shape)) {
    std::ranges::transform(parts, std::back_inserter(spans_), PitchedSpan::of);
    return;
  }
  const auto bytesOf = [&](const Layout& part) {
    return wireBytesOf(part.count, part.dtype, codec);
  };
  const auto roomFor = [&](const Layout& part) {
    return roundUp<size_t>(bytesOf(part), shape == Shape::kJoined ? 1 : kVectorBytes);
  };
  size_t room = 0;
  for (const Layout& part : parts) {
    room += roomFor(part);
  }
  copy_ = room > 0 ? memory.borrow(room) : nullptr;
  for (std::byte* next = copy_.get(); const Layout& part : parts) {
    spans_.emplace_back(next, bytesOf(part));
    next += roomFor(part);
  }
}

// Calls `body(part, first element, count, place of the dense elements, place of their codes)`.
template <class Body>
void WireBuffers::forEachCodedChunk(Compute& compute, const Scratch& scratch,
                                    const Body& body) const {
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Layout& part = parts_[i];
    const size_t width = elementBytes(part.dtype);
    const auto step = static_cast<int64_t>(scratch.bytes / width);
    for (int64_t begin = 0; begin < part.count; begin += step) {
      body(part, begin, std::min(step, part.count - begin),
           part.isFlat(compute.alignment()) ? part.data + (begin * width) : scratch.data,
           spans_[i].data + codeBytes(codec_, begin));
    }
  }
}

void WireBuffers::fill(Compute& compute, const Scratch& scratch) const {
  if (codec_ != Codec::kNone) {
    forEachCodedChunk(compute, scratch,
                      [&](const Layout& part, int64_t begin, int64_t count, std::byte* elements,
                          std::byte* codes) {
                        if (elements == scratch.data) {
                          compute.pack(part, begin, count, elements);
                        }
                        compute.encode(codec_, part.dtype, elements, codes, count);
                      });
    return;
  }
  for (size_t i = 0; areCopies() && i < parts_.size(); ++i) {
    if (parts_[i].count > 0) {
      compute.pack(parts_[i], 0, parts_[i].count, spans_[i].data);
    }
  }
}

void WireBuffers::deliver(Compute& compute, const Scratch& scratch) const {
  if (codec_ != Codec::kNone) {
    forEachCodedChunk(compute, scratch,
                      [&](const Layout& part, int64_t begin, int64_t count, std::byte* elements,
                          const std::byte* codes) {
                        compute.decode(codec_, part.dtype, codes, elements, count, {});
                        if (elements == scratch.data) {
                          compute.unpack(elements, part, begin, count);
                        }
                      });
    return;
  }
  for (size_t i = 0; areCopies() && i < parts_.size(); ++i) {
    if (parts_[i].count > 0) {
      compute.unpack(spans_[i].data, parts_[i], 0, parts_[i].count);
    }
  }
}

}  // namespace car
