#include "operators/redistribute/schedule.h"

#include "format/codec.h"

namespace car {
namespace {

MoveMethod overHeaps(const Topology& topology, const MoveSpec& spec) {
  if (spec.reduces() && spec.codec != Codec::kNone) {
    return MoveMethod::kStaged;
  }
  const size_t limit = std::min(partPushLimit(topology.worldSize), rowsPushedUpTo(topology));
  const bool push = spec.kind != Operator::kUnevenAllToAll && topology.hasBlockForHeaders() &&
                    (!spec.reduces() || isFloating(spec.dtype)) &&
                    wireBytesOf(spec.longest, spec.dtype, spec.codec) <= limit;
  return push ? MoveMethod::kPushed : MoveMethod::kStreamed;
}

}  // namespace

size_t wireBytesOf(int64_t count, DType dtype, Codec codec) {
  return codec == Codec::kNone ? count * elementBytes(dtype)
                               : roundUp<size_t>(codeBytes(codec, count), kVectorBytes);
}

MoveSchedule schedule(const Topology& topology, const MoveSpec& spec) {
  if (topology.device == DeviceType::kCpu || topology.worldSize == 1) {
    return {Route::kCustom, MoveMethod::kStaged};
  }
  const MoveSchedule custom{Route::kCustom, overHeaps(topology, spec)};
  if (!spec.reduces()) {
    const Route route = spec.kind == Operator::kUnevenAllToAll
                            ? fusedRoute(topology, 1)
                            : moveRoute(topology, spec.whole * elementBytes(spec.dtype));
    return route == Route::kCustom ? custom : MoveSchedule{route, MoveMethod::kWhole};
  }
  const Schedule ofAllreduce = schedule(
      topology,
      AllreduceSpec{.count = spec.whole, .dtype = spec.dtype, .op = spec.op, .codec = spec.codec});
  if (ofAllreduce.route == Route::kCustom) {
    return custom;
  }
  const bool ncclReduces =
      spec.isEven(topology.worldSize) && ofAllreduce.method == Method::kNcclAllreduce;
  return {Route::kNccl, ncclReduces ? MoveMethod::kWhole : MoveMethod::kStaged};
}

}  // namespace car
