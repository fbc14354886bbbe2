// One end of a send and its receive.
#pragma once

#include <optional>

#include "exchange/refusals.h"
#include "format/layout.h"
#include "plan/signature.h"

namespace car {

struct Message {
  Layout tensor;
  /// `spec.rank` is the rank at the other end.
  AddressedSpec spec;
};

/// Returns the call that the other end must make, if `rank` makes the call `spec`.
inline AddressedSpec matchOf(AddressedSpec spec, int rank) {
  spec.kind = spec.kind == Operator::kSend ? Operator::kRecv : Operator::kSend;
  spec.rank = rank;
  return spec;
}

struct Messages {
  std::optional<Message> sent;
  std::optional<Message> received;
};

}  // namespace car
