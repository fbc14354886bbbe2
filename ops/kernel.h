// Makes a function on the dispatcher's stack a kernel, whose errors reach Python as the right type.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>

#include "car/errors.h"

namespace mylib {

/// Torch could not allocate a tensor.
class OutOfMemory : public car::Error {
 public:
  using car::Error::Error;
};

/// Each throws what torch turns into that Python error, unless this torch lacks it.
void throwValueError(const char* message);
void throwIndexError(const char* message);
void throwNotImplementedError(const char* message);
void throwOutOfMemoryError(const char* message);

template <void (*kBody)(StableIValue*)>
void kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    kBody(stack);
  } catch (const std::invalid_argument& error) {
    throwValueError(error.what());
    throw;
  } catch (const std::out_of_range& error) {
    throwIndexError(error.what());
    throw;
  } catch (const car::Unsupported& error) {
    throwNotImplementedError(error.what());
    throw;
  } catch (const OutOfMemory& error) {
    throwOutOfMemoryError(error.what());
    throw;
  } catch (const std::bad_alloc&) {
    throwOutOfMemoryError("a call ran out of host memory");
    throw;
  }
}

}  // namespace mylib
