#include "link/cuda_memory.h"

#include <algorithm>

#include "format/numeric.h"
#include "link/background.h"

namespace car {
namespace {

template <class Release>
Mapping releasedInBackground(const Gpu& gpu, void* data, const Release& release) {
  return {static_cast<std::byte*>(data),
          [gpu, release, generation = forkGeneration()](std::byte* /*data*/) {
            if (generation == forkGeneration()) {
              runInBackground([gpu, release] { runOnGpu(gpu, release); });
            }
          }};
}

// Unmapping does not wait for kernels that still use the memory, and synchronizing the device would
// break a capture in another thread. Freeing this byte waits, and breaks no capture.
void* allocateDrain() {
  void* drain = nullptr;
  checkCuda(cudaMalloc(&drain, 1), "allocating GPU memory");
  return drain;
}

// The mapping holds a reference of its own, so the handle can go at once.
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (value != 0) {
      driver().memRelease(value);
    }
  }

  CUmemGenericAllocationHandle value = 0;
};

}  // namespace

ShareableMemory::Allocation PeerMemory::allocate(size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu_.index};
  size_t granularity = 0;
  checkCuda(driver().memGetAllocationGranularity(&granularity, &properties,
                                                 CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
            "asking for shareable GPU memory");
  bytes = roundUp(std::max<size_t>(bytes, 1), granularity);

  Handle handle;
  checkCuda(driver().memCreate(&handle.value, bytes, &properties, 0),
            "allocating shareable GPU memory");
  int exported = -1;
  checkCuda(
      driver().memExport(&exported, handle.value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "exporting GPU memory");
  FileDescriptor descriptor(exported);
  return {mapHandle(handle.value, bytes), std::move(descriptor), bytes};
}

Mapping PeerMemory::map(const FileDescriptor& descriptor, size_t bytes) {
  Handle handle;
  checkCuda(driver().memImport(&handle.value,
                               reinterpret_cast<void*>(static_cast<intptr_t>(descriptor.get())),
                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            "importing a peer's GPU memory");
  return mapHandle(handle.value, bytes);
}

Mapping PeerMemory::mapHandle(CUmemGenericAllocationHandle handle, size_t bytes) {
  void* drain = allocateDrain();
  CUdeviceptr address = 0;
  const CUresult reserved = driver().memAddressReserve(&address, bytes, 0, 0, 0);
  Mapping mapping =
      releasedInBackground(gpu_, reinterpret_cast<void*>(address), [drain, address, bytes] {
        cudaFree(drain);
        driver().memUnmap(address, bytes);
        driver().memAddressFree(address, bytes);
      });
  checkCuda(reserved, "reserving GPU addresses");
  checkCuda(driver().memMap(address, bytes, 0, handle, 0), "mapping GPU memory");
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, gpu_.index},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  checkCuda(driver().memSetAccess(address, bytes, &access, 1), "enabling peer access");
  return mapping;
}

ShareableMemory::Allocation PinnedMemory::allocate(size_t bytes) {
  Allocation allocation = host_.allocate(bytes);
  preferNumaNode(allocation, optionalAttributeOf(gpu_.index, cudaDevAttrHostNumaId).value_or(-1));
  allocation.mapping = pinForGpu(gpu_, allocation.mapping, allocation.bytes);
  return allocation;
}

Mapping PinnedMemory::map(const FileDescriptor& descriptor, size_t bytes) {
  return pinForGpu(gpu_, host_.map(descriptor, bytes), bytes);
}

Mapping allocateOnGpu(const Gpu& gpu, size_t bytes) {
  void* data = nullptr;
  checkCuda(cudaMalloc(&data, std::max<size_t>(bytes, 1)), "allocating GPU memory");
  return releasedInBackground(gpu, data, [data] { cudaFree(data); });
}

Mapping adoptOnGpu(const Gpu& gpu, void* data, const std::function<void()>& release) {
  return releasedInBackground(gpu, data, [drain = allocateDrain(), release] {
    cudaFree(drain);
    release();
  });
}

Mapping pinForGpu(const Gpu& gpu, const Mapping& host, size_t bytes) {
  std::unique_ptr<void, decltype(&cudaFree)> drain(allocateDrain(), cudaFree);
  checkCuda(cudaHostRegister(host.get(), bytes, cudaHostRegisterMapped), "pinning host memory");
  void* onGpu = nullptr;
  const cudaError_t found = cudaHostGetDevicePointer(&onGpu, host.get(), 0);
  Mapping pinned = releasedInBackground(gpu, onGpu, [host, byte = drain.release()] {
    cudaFree(byte);
    cudaHostUnregister(host.get());
  });
  checkCuda(found, "mapping host memory on the GPU");
  return pinned;
}

std::shared_ptr<void> borrowOnStream(size_t bytes, cudaStream_t stream) {
  void* data = nullptr;
  checkCuda(cudaMallocAsync(&data, std::max<size_t>(bytes, 1), stream),
            "allocating a call's temporary memory");
  return {data, [stream](void* own) { cudaFreeAsync(own, stream); }};
}

}  // namespace car
