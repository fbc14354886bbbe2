// A rank's last calls, for the error that a failed communicator raises.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plan/signature.h"

namespace car {

void record(CallHistory& history, uint64_t number, const Signature& call);

/// Lines to follow the reason for a failure that `reporter` met in call or step `number`, as `unit`
/// says. `histories` has one for each rank, or null.
std::string describeHistories(const std::vector<CallHistory*>& histories, std::string_view unit,
                              uint64_t reporter, uint64_t number);

}  // namespace car
