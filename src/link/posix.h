// Small wrappers over system calls.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

namespace car {

[[noreturn]] void throwErrno(const char* what);

/// Returns `bytes` bytes from the kernel's random generator, as hexadecimal digits.
std::string randomToken(size_t bytes);

/// Returns a number that rises in the child at each fork. It is cheaper than the process id.
int forkGeneration();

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

std::string processorName();

/// A process, as others on its host know it.
struct Process {
  static Process self();

  /// Returns this process's start time, which may be a kernel clock tick early but is never late.
  static std::chrono::system_clock::time_point startOfSelf();

  /// Returns false also where it cannot tell: on another host, or in another PID namespace.
  bool hasExited() const;

  /// This is a hash of the kernel's boot id and the PID namespace, or 0 if they are unknown.
  uint64_t space;
  int64_t pid;
};

}  // namespace car
