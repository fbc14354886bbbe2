// A rank's last calls, for the error that a failed communicator raises.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plan/signature.h"

namespace car {

void record(CallHistory& history, uint64_t number, const Signature& call);

/// Returns the lines that follow the reason for a failure, which `reporter` met in the call or step
/// `number`, as `unit` says. `histories` has each rank's history, or null for that rank.
std::string describeHistories(const std::vector<CallHistory*>& histories, std::string_view unit,
                              uint64_t reporter, uint64_t number);

}  // namespace car
