#include "link/memory.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <bitset>

#include "car/errors.h"
#include "format/numeric.h"
#include "format/text.h"

namespace car {

ShareableMemory::Allocation HostMemory::allocate(size_t bytes) {
  // The kernel grants a file of any size, and kills the process that then fills it.
  struct sysinfo host{};
  if (sysinfo(&host) == 0 && bytes / host.mem_unit > host.totalram + host.totalswap) {
    throw Error(concat(bytes, " bytes are more memory than this host has"));
  }
  bytes = roundUp<size_t>(std::max<size_t>(bytes, 1), sysconf(_SC_PAGESIZE));
  FileDescriptor file(memfd_create("mylib-car", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throwErrno("creating shared memory");
  }
  Mapping mapping = map(file, bytes);
  return {std::move(mapping), std::move(file), bytes};
}

Mapping HostMemory::map(const FileDescriptor& descriptor, size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor.get(), 0);
  if (address == MAP_FAILED) {
    throwErrno("mapping shared memory");
  }
  return {static_cast<std::byte*>(address), [bytes](std::byte* data) { munmap(data, bytes); }};
}

void preferNumaNode(const ShareableMemory::Allocation& memory, int node) {
  std::bitset<1024> nodes;
  if (node >= 0 && static_cast<size_t>(node) < nodes.size()) {
    nodes.set(node);
    // glibc has no wrapper, and the wheel must not need libnuma. Linux takes one more than the
    // size.
    syscall(SYS_mbind, memory.mapping.get(), memory.bytes, MPOL_PREFERRED, &nodes, nodes.size() + 1,
            0);
  }
}

}  // namespace car
