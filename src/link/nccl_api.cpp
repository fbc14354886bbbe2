#include "link/nccl_api.h"

#include <dlfcn.h>

#include <array>

#include "car/errors.h"
#include "format/text.h"

namespace car::nccl {

Api findApi(bool mayLoad) {
  constexpr const char* kLibrary = "libnccl.so.2";
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
  // The fallback, RTLD_DEFAULT, finds a copy that is linked into the program.
  if (library == nullptr && dlsym(RTLD_DEFAULT, "ncclGetVersion") == nullptr) {
    library = mayLoad ? dlopen(kLibrary, RTLD_NOW) : nullptr;
    if (library == nullptr) {
      throw Error(concat(kLibrary, mayLoad ? " was not found" : " is not loaded in this process"));
    }
  }
  const auto look = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library != nullptr ? library : RTLD_DEFAULT, name));
  };
  const auto find = [&](auto& function, const char* name) {
    look(function, name);
    if (function == nullptr) {
      throw Error(concat("this NCCL lacks ", name, "; use 2.18 or later"));
    }
  };
  Api api{};
  find(api.getVersion, "ncclGetVersion");
  find(api.getUniqueId, "ncclGetUniqueId");
  find(api.commInitRankConfig, "ncclCommInitRankConfig");
  find(api.commGetAsyncError, "ncclCommGetAsyncError");
  find(api.commAbort, "ncclCommAbort");
  find(api.commDestroy, "ncclCommDestroy");
  find(api.getErrorString, "ncclGetErrorString");
  find(api.getLastError, "ncclGetLastError");
  find(api.groupStart, "ncclGroupStart");
  find(api.groupEnd, "ncclGroupEnd");
  find(api.allReduce, "ncclAllReduce");
  find(api.allGather, "ncclAllGather");
  find(api.reduceScatter, "ncclReduceScatter");
  find(api.broadcast, "ncclBroadcast");
  find(api.send, "ncclSend");
  find(api.recv, "ncclRecv");
  look(api.memAlloc, "ncclMemAlloc");
  look(api.memFree, "ncclMemFree");
  look(api.commWindowRegister, "ncclCommWindowRegister");
  return api;
}

int typeOf(DType dtype) {
  // These are ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat64, ncclInt32 and ncclInt64.
  constexpr std::array kTypes{7, 6, 9, 8, 2, 4};
  return kTypes.at(static_cast<size_t>(dtype));
}

int opOf(ReduceOp op) {
  // These are ncclSum, ncclAvg, ncclMax and ncclMin, in the order of ReduceOp.
  constexpr std::array kOps{0, 4, 2, 3};
  return kOps.at(static_cast<size_t>(op));
}

}  // namespace car::nccl
