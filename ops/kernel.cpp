#include "kernel.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <string>

namespace mylib {
namespace {

// This has the layout of c10::SourceLocation.
struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

// This is several times the size of a c10::Error.
constexpr size_t kErrorBytes = 2048;

// Torch 2.11 exports the type of its out-of-memory error only from the second library.
void* findInTorch(const char* symbol) {
  for (const char* name : {"libtorch_cpu.so", "libtorch_python.so"}) {
    void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    if (void* found = library == nullptr ? nullptr : dlsym(library, symbol)) {
      return found;
    }
  }
  return nullptr;
}

// Torch 2.11 turns std::invalid_argument into ValueError, but 2.16 does that only for
// c10::ValueError, which the stable ABI cannot throw. So this function builds that exception
// itself, from symbols that are looked up at run time. The type adds nothing to its base,
// c10::Error.
void throwTorchError(const char* typeSymbol, const char* message) {
  auto* const type = static_cast<std::type_info*>(findInTorch(typeSymbol));
  static const auto kConstruct = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      findInTorch("_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_"
                  "traitsIcESaIcEEE"));
  if (type == nullptr || kConstruct == nullptr) {
    return;
  }
  void* thrown = abi::__cxa_allocate_exception(kErrorBytes);
  kConstruct(thrown, {"mylib", "kernel.cpp", 0}, message);
  abi::__cxa_throw(thrown, type,
                   [](void* caught) { static_cast<std::exception*>(caught)->~exception(); });
}

}  // namespace

void throwValueError(const char* message) {
  throwTorchError("_ZTIN3c1010ValueErrorE", message);
}

void throwIndexError(const char* message) {
  throwTorchError("_ZTIN3c1010IndexErrorE", message);
}

void throwNotImplementedError(const char* message) {
  throwTorchError("_ZTIN3c1019NotImplementedErrorE", message);
}

void throwOutOfMemoryError(const char* message) {
  throwTorchError("_ZTIN3c1016OutOfMemoryErrorE", message);
}

}  // namespace mylib
