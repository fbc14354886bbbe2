#include "operators/redistribute/schedule.h"

#include "format/codec.h"

namespace car {
namespace {

MoveMethod overHeaps(const Topology& topology, const MoveSpec& spec) {
  if (spec.reduces() && spec.codec != Codec::kNone) {
    return MoveMethod::kStaged;
  }
  const bool push = spec.kind != Operator::kUnevenAllToAll &&
                    (!spec.reduces() || isFloating(spec.dtype)) &&
                    wireBytesOf(spec.longest, spec.dtype, spec.codec) <= mostPushedBytes(topology);
  return push ? MoveMethod::kPushed : MoveMethod::kStreamed;
}

}  // namespace

std::optional<size_t> mostPushedBytes(const Topology& topology) {
  if (!topology.hasBlockForHeaders()) {
    return std::nullopt;
  }
  return std::min(partPushLimit(topology.worldSize), rowsPushedUpTo(topology));
}

size_t wireBytesOf(int64_t count, DType dtype, Codec codec) {
  return codec == Codec::kNone ? count * elementBytes(dtype)
                               : roundUp<size_t>(codeBytes(codec, count), kVectorBytes);
}

MoveSchedule schedule(const Topology& topology, const MoveSpec& spec, Route route) {
  if (topology.isLocal()) {
    return {Route::kCustom, MoveMethod::kStaged};
  }
  return {route, route == Route::kCustom ? overHeaps(topology, spec) : MoveMethod::kWhole};
}

MoveSchedule schedule(const Topology& topology, const MoveSpec& spec) {
  if (topology.isLocal() || !spec.reduces()) {
    return schedule(topology, spec,
                    spec.kind == Operator::kUnevenAllToAll
                        ? fusedRoute(topology, 1)
                        : moveRoute(topology, spec.whole * elementBytes(spec.dtype)));
  }
  const Schedule ofAllreduce = schedule(
      topology,
      AllreduceSpec{.count = spec.whole, .dtype = spec.dtype, .op = spec.op, .codec = spec.codec});
  if (ofAllreduce.route == Route::kCustom) {
    return {Route::kCustom, overHeaps(topology, spec)};
  }
  const bool ncclReduces =
      spec.isEven(topology.worldSize) && ofAllreduce.method == Method::kNcclAllreduce;
  return {Route::kNccl, ncclReduces ? MoveMethod::kWhole : MoveMethod::kStaged};
}

}  // namespace car
