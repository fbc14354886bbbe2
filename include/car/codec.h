// The codecs on their own, without a communicator. docs/codecs.md gives the layouts of their bytes.
#pragma once

#include <cstddef>

#include "car/types.h"

namespace car {

/// The size of the codes of `count` elements. No function here takes `Codec::kNone`.
size_t encodedBytes(Codec codec, int64_t count);

/// The tensor is floating and dense. It and the codes lie apart on `device`, each aligned to 16
/// bytes. On a GPU the work is queued on `stream`.
void encode(Device device, Codec codec, const TensorView& input, void* codes,
            Stream stream = nullptr);
void decode(Device device, Codec codec, const void* codes, const TensorView& output,
            Stream stream = nullptr);

}  // namespace car
