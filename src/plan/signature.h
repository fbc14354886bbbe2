// What ranks must agree on in a call. It travels in the call's header.
#pragma once

#include <cstdint>
#include <string>

#include "car/types.h"
#include "device/records.h"
#include "format/dtype.h"
#include "plan/operators.h"

namespace car {

/// What all ranks share about an allreduce: all that a plan may depend on.
struct AllreduceSpec {
  int64_t count = 0;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  int64_t biasCount = 0;
  /// A call that asks for the lossless codec has none here, since it has the same result and route.
  Codec codec = Codec::kNone;
  bool isLossless = false;

  Codec askedCodec() const { return isLossless ? Codec::kLossless : codec; }
};

inline size_t bytesOf(const AllreduceSpec& spec) {
  return spec.count * elementBytes(spec.dtype);
}

/// What all ranks share about a call whose options do not all fit in a signature.
struct DigestedSpec {
  Operator kind = Operator::kNone;
  /// The count is that of the output, or of one of its rows if the output is sparse.
  int64_t count = 0;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Codec codec = Codec::kNone;
  /// The digest covers everything else that ranks must agree on.
  uint64_t digest = 0;
};

/// A call with one other rank, or with a root.
struct AddressedSpec {
  Operator kind;
  int64_t count;
  DType dtype;
  uint8_t tag;
  int rank;
};

/// These leave `refusals` at 0, since the engines count refusals.
Signature signatureOf(const AllreduceSpec& spec);
Signature signatureOf(const DigestedSpec& spec);
Signature signatureOf(const AddressedSpec& spec);

std::string describe(const Signature& signature);

}  // namespace car
