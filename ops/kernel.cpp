#include "kernel.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <string>

namespace mylib {
namespace {

// As c10 has it.
struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

// Several times the size of a c10::Error.
constexpr size_t kErrorBytes = 2048;

void* findInTorch(const char* symbol) {
  void* library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  return library == nullptr ? nullptr : dlsym(library, symbol);
}

}  // namespace

// Torch 2.11 turns std::invalid_argument into ValueError, but 2.16 does that only for
// c10::ValueError, which the stable ABI cannot throw. So that is made by hand, from symbols that
// are looked up at run time. It adds nothing to its base, c10::Error.
void throwValueError(const std::invalid_argument& error) {
  static auto* const kType = static_cast<std::type_info*>(findInTorch("_ZTIN3c1010ValueErrorE"));
  static const auto kConstruct = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      findInTorch("_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_"
                  "traitsIcESaIcEEE"));
  if (kType == nullptr || kConstruct == nullptr) {
    throw error;
  }
  void* thrown = abi::__cxa_allocate_exception(kErrorBytes);
  kConstruct(thrown, {"mylib", "kernel.cpp", 0}, error.what());
  abi::__cxa_throw(thrown, kType,
                   [](void* caught) { static_cast<std::exception*>(caught)->~exception(); });
}

}  // namespace mylib
