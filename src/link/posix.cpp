#include "link/posix.h"

#include <pthread.h>
#include <sys/random.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>
#include <vector>

#include "car/errors.h"
#include "format/text.h"

namespace car {

void throwErrno(const char* what) {
  const int error = errno;
  throw Error(concat(what, " failed: ", std::generic_category().message(error)));
}

std::string randomToken(size_t bytes) {
  std::vector<unsigned char> random(bytes);
  if (getrandom(random.data(), bytes, 0) != static_cast<ssize_t>(bytes)) {
    throwErrno("getrandom");
  }
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string token;
  for (const unsigned char byte : random) {
    token += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return token;
}

std::string processorName() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (const size_t colon = line.find(": ");
        line.starts_with("model name") && colon != std::string::npos) {
      return line.substr(colon + 2);
    }
  }
  return "CPU";
}

Process Process::self() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", ignored);
  // /proc may be that of another namespace.
  const bool known = !boot.empty() && !space.empty() &&
                     std::filesystem::read_symlink("/proc/self", ignored) == concat(getpid());
  return {known ? std::hash<std::string>()(boot + space) : 0, getpid()};
}

std::chrono::system_clock::time_point Process::startOfSelf() {
  constexpr int kFieldsAfterName = 20;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 1; field < kFieldsAfterName; ++field) {
    fields >> skipped;
  }
  int64_t ticksAfterBoot = 0;
  fields >> ticksAfterBoot;
  const auto now = std::chrono::system_clock::now();
  timespec uptime{};
  clock_gettime(CLOCK_BOOTTIME, &uptime);
  return now - std::chrono::seconds(uptime.tv_sec) - std::chrono::nanoseconds(uptime.tv_nsec) +
         std::chrono::milliseconds(ticksAfterBoot * 1000 / sysconf(_SC_CLK_TCK));
}

bool Process::hasExited() const {
  if (space == 0 || space != self().space) {
    return false;
  }
  std::string status;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), status);
  const size_t afterName = status.rfind(')');
  const bool zombie = afterName != std::string::npos && status.compare(afterName, 3, ") Z") == 0;
  return zombie || (kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH);
}

int forkGeneration() {
  static std::atomic<int> generation{0};
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

}  // namespace car
