#include "link/background.h"

#include <condition_variable>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "link/posix.h"

namespace car {
namespace {

constexpr std::chrono::seconds kPatienceAtExit{3};

struct Jobs {
  std::mutex mutex;
  std::condition_variable idle;
  int running = 0;
  bool exiting = false;
  int generation = forkGeneration();
};

void awaitJobs();

// The instance is never destroyed, as jobs may outlive static objects. It is made at first use,
// after CUDA and NCCL have registered their exit handlers, so that its handler runs before theirs.
Jobs& jobs() {
  static Jobs* const instance = [] {
    std::atexit(awaitJobs);
    return new Jobs;
  }();
  return *instance;
}

void awaitJobs() {
  if (jobs().generation == forkGeneration()) {
    std::unique_lock lock(jobs().mutex);
    jobs().idle.wait_for(lock, kPatienceAtExit, [] { return jobs().running == 0; });
    jobs().exiting = true;
  }
}

}  // namespace

void runInBackground(std::function<void()> job, Seconds patience) noexcept {
  try {
    if (jobs().generation != forkGeneration()) {
      return;
    }
    std::packaged_task<void()> task(std::move(job));
    const std::future<void> done = task.get_future();
    {
      const std::scoped_lock lock(jobs().mutex);
      if (jobs().exiting) {
        return;
      }
      std::thread([task = std::move(task)]() mutable {
        task();
        const std::scoped_lock finished(jobs().mutex);
        --jobs().running;
        jobs().idle.notify_all();
      }).detach();
      ++jobs().running;
    }
    done.wait_for(patience);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without a thread the resource leaks, which is safer than releasing it here.
  }
}

}  // namespace car
