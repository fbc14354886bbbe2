// Small wrappers over system calls.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

namespace car {

/// Throws Error with `what` and the text of errno.
[[noreturn]] void throwErrno(const char* what);

/// Hexadecimal digits of `bytes` bytes from the kernel's generator.
std::string randomToken(size_t bytes);

/// Rises in the child at each fork. Cheaper to read than the process id.
int forkGeneration();

/// Owns a file descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) {
      ::close(fd_);
    }
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// The model of this host's processors.
std::string processorName();

/// A process, as others on its host know it.
struct Process {
  static Process self();

  /// When this process began, to within a tick of the kernel's clock, and never later than that.
  static std::chrono::system_clock::time_point startOfSelf();

  /// False too where that cannot be told: on another host, or in another PID namespace.
  bool hasExited() const;

  /// Of the kernel's boot and the PID namespace, or 0.
  uint64_t space;
  int64_t pid;
};

}  // namespace car
