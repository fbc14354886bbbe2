#include "link/posix.h"

#include <pthread.h>
#include <sys/random.h>

#include <atomic>
#include <cerrno>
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

int forkGeneration() {
  static std::atomic<int> generation{0};
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

}  // namespace car
