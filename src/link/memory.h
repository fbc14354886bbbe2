// Memory that can be handed to another process as a file descriptor.
#pragma once

#include <cstddef>
#include <memory>

#include "link/posix.h"

namespace car {

/// Mapped memory. It is unmapped when the last copy of the pointer goes.
using Mapping = std::shared_ptr<std::byte>;

class ShareableMemory {
 public:
  struct Allocation {
    Mapping mapping;
    FileDescriptor descriptor;
    /// This is the size after rounding up, which `map` needs.
    size_t bytes = 0;
  };

  virtual ~ShareableMemory() = default;

  virtual Allocation allocate(size_t bytes) = 0;
  virtual Mapping map(const FileDescriptor& descriptor, size_t bytes) = 0;
};

/// Zeroed memory in anonymous files, which take no room in /dev/shm and go with their last user.
class HostMemory final : public ShareableMemory {
 public:
  Allocation allocate(size_t bytes) override;
  Mapping map(const FileDescriptor& descriptor, size_t bytes) override;
};

/// Has the pages of new host memory come from a NUMA node while it has room, whichever process
/// first touches them. Nothing changes for a negative node, or where a container forbids such
/// policies.
void preferNumaNode(const ShareableMemory::Allocation& memory, int node);

}  // namespace car
