// Lets Ctrl-C end a wait, without linking to Python or touching its signal handlers.
#pragma once

#include "car/errors.h"

namespace mylib {

/// On Python's main thread, runs the handlers of pending signals. If one raises, returns true, and
/// has the interpreter raise that exception as soon as it has control again.
bool pythonWasInterrupted();

/// An operator cannot pass a Python exception on. So it returns normally when it is interrupted,
/// and the exception follows before any Python code sees the result.
template <class Body>
void untilInterrupted(const Body& body) {
  try {
    body();
  } catch (const car::Interrupted&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace mylib
