// The codecs on their own, without a communicator. docs/codecs.md gives the layouts of their bytes.
#pragma once

#include <cstddef>

#include "car/types.h"

namespace car {

/// Returns the size in bytes of the codes of `count` elements. No function here takes
/// `Codec::kNone`.
size_t encodedBytes(Codec codec, int64_t count);

/// The tensor must be floating and dense. It and the codes must be on `device`, aligned to 16
/// bytes, and must not overlap. On a GPU the work is queued on `stream`.
void encode(Device device, Codec codec, const TensorView& input, void* codes,
            Stream stream = nullptr);
void decode(Device device, Codec codec, const void* codes, const TensorView& output,
            Stream stream = nullptr);

}  // namespace car
