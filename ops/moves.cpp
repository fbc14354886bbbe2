// torch.ops.mylib.car_reducescatter, car_allgather, car_alltoall, car_broadcast_, car_send,
// car_recv_ and car_sendrecv.

#include <algorithm>
#include <array>
#include <limits>

#include "arguments.h"
#include "definitions.h"
#include "interrupts.h"
#include "kernel.h"
#include "target.h"

namespace mylib {
namespace {

using std::to_string;

// The rank is clamped, so that one beyond the range of an int is not taken for another rank.
int unboxRank(StableIValue boxed) {
  using Limits = std::numeric_limits<int>;
  return static_cast<int>(std::clamp<int64_t>(unboxInteger(boxed), Limits::min(), Limits::max()));
}

void checkWorldSize(StableIValue boxed, const Target& target) {
  if (const int size = target.communicator->worldSize(); unboxInteger(boxed) != size) {
    throw std::invalid_argument("world_size is " + to_string(unboxInteger(boxed)) +
                                ", and the group has " + to_string(size) + " ranks");
  }
}

// Returns `dim` counted from the front, since a view as bytes has one more dimension at the back.
int dimOf(const Tensor& input, int64_t dim, const char* argument) {
  const int64_t dims = std::ssize(input.sizes());
  if (dim < -dims || dim >= dims) {
    throw std::invalid_argument(argument + (" needs dimension " + to_string(dim)) +
                                " of a tensor that has " + to_string(dims));
  }
  return static_cast<int>(dim < 0 ? dim + dims : dim);
}

// The library refuses bad splits later, so for those this may return any size.
int64_t sumOf(const Sizes& splits, const Target& target) {
  int64_t sum = 0;
  for (const int64_t size : splits) {
    if (size < 0 || __builtin_add_overflow(sum, size, &sum)) {
      return 0;
    }
  }
  return std::ssize(splits) == target.communicator->worldSize() ? sum : 0;
}

Tensor resized(const Tensor& input, int dim, int64_t size) {
  Sizes shape(input.sizes().begin(), input.sizes().end());
  shape[dim] = size;
  return input.empty(shape, input.dtype());
}

// `allocate` checks the arguments and returns the output. `call(input's view, output's view)` then
// fills it.
template <class Allocate, class Call>
StableIValue filled(const Target& target, const Tensor& input, const Allocate& allocate,
                    const Call& call) {
  auto [from, output] =
      target.prepare([&] { return std::pair{Moved(input, "input", target.device), allocate()}; });
  const Moved to = Moved::written(output, "output", target.device);
  untilInterrupted([&] { call(from.view(), to.view()); });
  return std::move(output).box();
}

void reduceScatter(StableIValue* stack) {
  const Tensor input(stack[0]);
  const Sizes splits = unboxSizes(stack[3]);
  const Text op(stack[4]);
  const Text codec(stack[5]);
  const auto asked = unboxOptional(stack[6], unboxInteger);
  const Target target(Text(stack[7]), input);
  car::Communicator& group = *target.communicator;
  car::ReduceScatterOptions options;
  const auto allocate = [&] {
    input.view("input", target.device);
    checkWorldSize(stack[1], target);
    options = {dimOf(input, unboxInteger(stack[2]), "dim"), splits, parseOp(op.view()),
               parseCodec(codec.view())};
    const int64_t whole = input.sizes()[options.dim];
    const int64_t own = group.rank() < std::ssize(splits)
                            ? std::clamp<int64_t>(splits[group.rank()], 0, whole)
                            : whole / group.worldSize();
    if (asked && *asked != own) {
      throw std::invalid_argument("output_size is " + to_string(*asked) +
                                  ", and this rank's part has " + to_string(own));
    }
    return resized(input, options.dim, own);
  };
  stack[0] = filled(target, input, allocate, [&](const auto& from, const auto& to) {
    group.reduceScatter(from, to, options, target.stream);
  });
}

void allGather(StableIValue* stack) {
  const Tensor input(stack[0]);
  const Sizes splits = unboxSizes(stack[3]);
  const Text codec(stack[4]);
  const Target target(Text(stack[5]), input);
  car::AllGatherOptions options;
  const auto allocate = [&] {
    checkWorldSize(stack[1], target);
    options = {dimOf(input, unboxInteger(stack[2]), "dim"), splits, parseCodec(codec.view())};
    const int64_t own = input.sizes()[options.dim];
    const Sizes parts = splits.empty() ? Sizes(target.communicator->worldSize(), own) : splits;
    const int64_t whole = sumOf(parts, target);
    return resized(input, options.dim,
                   whole > 0 && parts[target.communicator->rank()] == own ? whole : 0);
  };
  stack[0] = filled(target, input, allocate, [&](const auto& from, const auto& to) {
    target.communicator->allGather(from, to, options, target.stream);
  });
}

void allToAll(StableIValue* stack) {
  const Tensor input(stack[0]);
  const Sizes received = unboxSizes(stack[1]);
  const Sizes sent = unboxSizes(stack[2]);
  const Text codec(stack[3]);
  const Target target(Text(stack[4]), input);
  car::AllToAllOptions options;
  const auto allocate = [&] {
    options = {received, sent, parseCodec(codec.view())};
    const int dim = dimOf(input, 0, "input");
    return resized(input, dim, received.empty() ? input.sizes()[dim] : sumOf(received, target));
  };
  stack[0] = filled(target, input, allocate, [&](const auto& from, const auto& to) {
    target.communicator->allToAll(from, to, options, target.stream);
  });
}

void sendRecv(StableIValue* stack) {
  const Tensor input(stack[0]);
  const Sizes shape = unboxList<int64_t>(stack[3]);
  Target target(Text(stack[4]), input);
  target.dst = unboxRank(stack[1]);
  target.src = unboxRank(stack[2]);
  const auto allocate = [&] {
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
      throw std::invalid_argument("shape has a negative size");
    }
    return input.empty(shape, input.dtype());
  };
  stack[0] = filled(target, input, allocate, [&](const auto& from, const auto& to) {
    target.communicator->sendRecv(from, unboxRank(stack[1]), to, unboxRank(stack[2]),
                                  target.stream);
  });
}

enum class Verb : uint8_t { kBroadcast, kSend, kRecv };

// Broadcast, send and recv take a tensor, a rank and a group's name, and return nothing. A twin
// changes no argument: it returns what would have been written, or for a send an empty tensor.
template <Verb kVerb, bool kIsTwin>
void addressed(StableIValue* stack) {
  constexpr std::array kArguments{"tensor", "input", "output"};
  constexpr std::array kMethods{&car::Communicator::broadcast, &car::Communicator::send,
                                &car::Communicator::recv};
  const char* argument = kArguments[static_cast<size_t>(kVerb)];
  const Tensor given(stack[0]);
  Target target(Text(stack[2]), given);
  if (kVerb != Verb::kBroadcast) {
    (kVerb == Verb::kSend ? target.dst : target.src) = unboxRank(stack[1]);
  }
  std::optional<Tensor> result;
  const Moved moved = target.prepare([&] {
    const Moved read(given, argument, target.device);
    if (kIsTwin) {
      result = kVerb == Verb::kSend ? given.empty(std::array<int64_t, 1>{}, given.dtype())
                                    : given.emptyLike();
      if (kVerb == Verb::kBroadcast) {
        result->fillFrom(given);
      }
    }
    return kVerb == Verb::kSend ? read
                                : Moved::written(result ? *result : given, argument, target.device);
  });
  untilInterrupted([&] {
    std::invoke(kMethods[static_cast<size_t>(kVerb)], *target.communicator, moved.view(),
                unboxRank(stack[1]), target.stream);
  });
  if (result) {
    stack[0] = std::move(*result).box();
  }
}

constexpr std::array<Definition, 4> kDefinitions{{
    {"reducescatter",
     "Tensor input, int world_size, *, int dim=0, SymInt[]? splits=None, str op=\"sum\", "
     "str codec=\"none\", SymInt? output_size=None",
     "Tensor", kernel<reduceScatter>},
    {"allgather",
     R"(Tensor input, int world_size, *, int dim=0, SymInt[]? splits=None, str codec="none")",
     "Tensor", kernel<allGather>},
    {"alltoall",
     R"(Tensor input, SymInt[]? output_splits=None, SymInt[]? input_splits=None, *, str codec="none")",
     "Tensor", kernel<allToAll>},
    {"sendrecv", "Tensor input, int dst, int src, SymInt[] shape, *", "Tensor", kernel<sendRecv>},
}};

constexpr std::array<Definition, 3> kWithoutResults{{
    {"broadcast_", "Tensor(a!) tensor, int root, *", "()",
     kernel<addressed<Verb::kBroadcast, false>>},
    {"send", "Tensor input, int peer, *", "()", kernel<addressed<Verb::kSend, false>>},
    {"recv_", "Tensor(a!) output, int peer, *", "()", kernel<addressed<Verb::kRecv, false>>},
}};

constexpr std::array<Definition, 3> kTheirTwins{{
    {"broadcast", "Tensor tensor, int root, *", "Tensor",
     kernel<addressed<Verb::kBroadcast, true>>},
    {"send", "Tensor input, int peer, *", "Tensor", kernel<addressed<Verb::kSend, true>>},
    {"recv", "Tensor output, int peer, *", "Tensor", kernel<addressed<Verb::kRecv, true>>},
}};

}  // namespace

MYLIB_REGISTER_COLLECTIVES(kDefinitions)
MYLIB_REGISTER_WITH_TWINS(kWithoutResults, kTheirTwins)

}  // namespace mylib
