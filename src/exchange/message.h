// One end of a send and its receive.
#pragma once

#include <optional>

#include "exchange/refusals.h"
#include "format/layout.h"
#include "plan/signature.h"

namespace car {

struct Message {
  Layout tensor;
  /// Its `rank` is the other end.
  AddressedSpec spec;
};

/// The call of the other end of the message that `rank` makes with `spec`.
inline AddressedSpec matchOf(AddressedSpec spec, int rank) {
  spec.kind = spec.kind == Operator::kSend ? Operator::kRecv : Operator::kSend;
  spec.rank = rank;
  return spec;
}

/// A call has one of them, or both.
struct Messages {
  std::optional<Message> sent;
  std::optional<Message> received;
};

}  // namespace car
