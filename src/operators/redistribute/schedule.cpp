#include "operators/redistribute/schedule.h"

#include "format/codec.h"

namespace car {
namespace {

MoveMethod overNccl(const Topology& topology, const MoveSpec& spec, Method ofAllreduce) {
  const bool even = spec.isEven(topology.worldSize);
  return !spec.reduces() || (even && ofAllreduce == Method::kNcclAllreduce) ? MoveMethod::kWhole
                                                                            : MoveMethod::kStaged;
}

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
  const Schedule ofAllreduce = schedule(
      topology,
      AllreduceSpec{.count = spec.whole, .dtype = spec.dtype, .op = spec.op, .codec = spec.codec});
  const Route route =
      spec.kind == Operator::kUnevenAllToAll ? fusedRoute(topology, 1) : ofAllreduce.route;
  return route == Route::kCustom
             ? MoveSchedule{Route::kCustom, overHeaps(topology, spec)}
             : MoveSchedule{Route::kNccl, overNccl(topology, spec, ofAllreduce.method)};
}

}  // namespace car
