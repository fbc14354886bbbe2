#include "interrupts.h"

#include <dlfcn.h>
#include <unistd.h>

namespace mylib {
namespace {

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Functions of Python's stable ABI. All are null in a process without Python.
struct Python {
  int (*isInitialized)() = find<int()>("Py_IsInitialized");
  int (*takeGil)() = find<int()>("PyGILState_Ensure");
  void (*releaseGil)(int) = find<void(int)>("PyGILState_Release");
  int (*checkSignals)() = find<int()>("PyErr_CheckSignals");
  void (*fetch)(void**, void**, void**) = find<void(void**, void**, void**)>("PyErr_Fetch");
  void (*restore)(void*, void*, void*) = find<void(void*, void*, void*)>("PyErr_Restore");
  int (*callSoon)(int (*)(void*), void*) = find<int(int (*)(void*), void*)>("Py_AddPendingCall");
};

const Python& python() {
  static const Python api;
  return api;
}

struct Exception {
  void* type = nullptr;
  void* value = nullptr;
  void* traceback = nullptr;
};

int raise(void* pending) {
  const auto* exception = static_cast<Exception*>(pending);
  python().restore(exception->type, exception->value, exception->traceback);
  delete exception;
  return -1;
}

}  // namespace

bool pythonWasInterrupted() {
  if (gettid() != getpid() || python().isInitialized == nullptr || python().isInitialized() == 0) {
    return false;
  }
  const int gil = python().takeGil();
  const bool raised = python().checkSignals() != 0;
  if (raised) {
    auto* exception = new Exception;
    python().fetch(&exception->type, &exception->value, &exception->traceback);
    python().callSoon(raise, exception);
  }
  python().releaseGil(gil);
  return raised;
}

}  // namespace mylib
