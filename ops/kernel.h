// Makes a function on the dispatcher's stack a kernel, whose errors reach Python as the right type.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>

namespace mylib {

/// Throws what torch turns into a ValueError.
[[noreturn]] void throwValueError(const std::invalid_argument& error);

template <void (*kBody)(StableIValue*)>
void kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    kBody(stack);
  } catch (const std::invalid_argument& error) {
    throwValueError(error);
  }
}

}  // namespace mylib
