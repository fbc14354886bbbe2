// The library's exceptions. It also throws std::invalid_argument for an argument that it refuses,
// and std::out_of_range for a bad index.
#pragma once

#include <stdexcept>

namespace car {

/// Set-up or a call failed. The message names the rank and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The group cannot have a communicator on that device, as CPU ranks that share no memory cannot.
/// Set-up throws it on all ranks together.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// `Options::interrupted` ended a wait.
class Interrupted : public Error {
 public:
  Interrupted() : Error("a wait for a peer was interrupted") {}
};

}  // namespace car
