// What ranks must agree on in a call. It travels in the call's header.
#pragma once

#include <cstdint>
#include <string>

#include "car/types.h"
#include "format/numeric.h"

namespace car {

/// What all ranks share about an allreduce: all that a plan may depend on.
struct AllreduceSpec {
  int64_t count = 0;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  /// 0 without a bias.
  int64_t biasCount = 0;
  Codec codec = Codec::kNone;
};

/// Each word fits in 48 bits, which leaves room for a tag beside it.
struct Signature {
  /// The operator and its options. 0 comes from a rank whose communicator has failed.
  uint64_t options;
  uint64_t count;
  /// How many calls the rank has been refused.
  uint64_t refusals;

  CAR_INLINE bool operator==(const Signature& other) const {
    return options == other.options && count == other.count && refusals == other.refusals;
  }
};

/// Leaves `refusals` at 0: the engines count those.
Signature signatureOf(const AllreduceSpec& spec);

std::string describe(const Signature& signature);

}  // namespace car
