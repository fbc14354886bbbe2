// Releases resources on a thread of their own. Freeing GPU memory waits for the device, NCCL's
// teardown waits for graphs, and neither is allowed in the callback that reports a graph's end.
#pragma once

#include <functional>

#include "link/wait.h"

namespace car {

/// Starts `job`, and waits for it for `patience` at most. Exit waits briefly for jobs that are
/// running; a job that comes later, or in a forked child, is never run.
void runInBackground(std::function<void()> job, Seconds patience = Seconds(0)) noexcept;

}  // namespace car
