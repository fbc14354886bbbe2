#include "compute/cuda_compute.h"
#include "exchange/control_kernels.h"
#include "exchange/subgroup.h"
#include "format/codec.h"
#include "operators/allreduce/gpu_allreduce.h"
#include "operators/redistribute/gpu_wire_buffers.h"
#include "operators/redistribute/redistribute.h"

namespace car {
namespace {

// The parts are whole blocks of a codec, so the blocks tile the tensor as on any other route.
std::vector<int64_t> splitsOf(int64_t count, int64_t parts) {
  const auto most = roundUp<int64_t>(divideUp(count, parts), kBlockElements);
  std::vector<int64_t> splits(parts);
  for (int64_t part = 0; part < parts; ++part) {
    splits[part] = std::clamp<int64_t>(count - (part * most), 0, most);
  }
  return splits;
}

void withinHost(const GpuCall& on, Rearrangement call) {
  GpuResources& host = *on.resources.withinHost;
  call.queueOnGpu(on.with(host, host.group, call.plan(host.topology).route, on.stream));
  adoptFailure(on.group, host.group, on.resources.hosts.neighbours, on.stream);
}

void betweenHosts(const GpuCall& on, std::byte* part, const AllreduceSpec& spec,
                  NcclExchange& exchange) {
  const GpuResources& resources = on.resources;
  const Topology topology = betweenHosts(resources.topology);
  Subgroup counterparts(exchange, on.group.worldSize, resources.hosts.counterparts,
                        resources.inbox);
  CudaCompute compute(on.stream);
  CudaRows rows(on.memory, on.stream);
  allreduceInSteps(
      {resources.hosts.host, topology, counterparts, compute, rows, on.memory, resources.scratch},
      part, spec);
}

}  // namespace

// All hosts have equally many ranks, so the group's average is the average of the hosts' averages.
void allreduceByHosts(const GpuCall& on, const Allreduce& call, NcclExchange& exchange) {
  const Hosts& hosts = on.resources.hosts;
  const AllreduceSpec& spec = call.spec;
  const Member self{hosts.place, static_cast<int>(hosts.neighbours.size())};
  const std::vector<int64_t> splits = splitsOf(spec.count, self.worldSize);
  const int64_t own = splits[self.rank];
  CudaCompute compute(on.stream);
  const WireBuffers input({&call.input, 1}, Codec::kNone, WireBuffers::Shape::kFlat, on.memory);
  const WireBuffers output({&call.output, 1}, Codec::kNone, WireBuffers::Shape::kFlat, on.memory);
  const Borrowed sum = on.memory.borrow(std::max<int64_t>(own, 1) * elementBytes(spec.dtype));
  const TensorView part{sum.get(), spec.dtype, {&own, 1}};
  const auto whole = [&](const WireBuffers& tensor) {
    return TensorView{tensor.spans()[0].data, spec.dtype, {&spec.count, 1}};
  };

  input.fill(compute, on.resources.scratch);
  withinHost(on, checkedReduceScatter(whole(input), part, {.splits = splits, .op = spec.op}, self));
  betweenHosts(on, sum.get(),
               {.count = own, .dtype = spec.dtype, .op = spec.op, .codec = spec.codec}, exchange);
  withinHost(on, checkedAllGather(part, whole(output), {.splits = splits}, self));
  output.deliver(compute, on.resources.scratch);
  addBias(call, compute, on.resources.scratch);
}

}  // namespace car
