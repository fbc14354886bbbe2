#include "operators/redistribute/redistribute.h"

#include <algorithm>

#include "format/codec.h"
#include "format/hash.h"

namespace car {
namespace {

using Sizes = std::vector<int64_t>;

Layout moved(const TensorView& view, const char* argument) {
  return {view, argument, Layout::Moved{}};
}

size_t checkedDim(int dim, const TensorView& input) {
  const auto dims = static_cast<int>(input.sizes.size());
  if (dim < -dims || dim >= dims) {
    refuse("dim is ", dim, ", and input has ", dims, " dimensions");
  }
  return dim < 0 ? dim + dims : dim;
}

// Returns each rank's part of `size`.
Sizes checkedSplits(Splits given, const char* argument, int64_t size, int worldSize) {
  if (given.empty()) {
    if (size % worldSize != 0) {
      refuse("a size of ", size, " cannot be split evenly over ", worldSize, " ranks; pass ",
             argument);
    }
    return Sizes(worldSize, size / worldSize);  // NOLINT(modernize-return-braced-init-list)
  }
  if (std::ssize(given) != worldSize || std::ranges::min(given) < 0) {
    refuse(argument, " is ", shapeOf(given), "; it needs a size of 0 or more for each of ",
           worldSize, " ranks");
  }
  int64_t left = size;
  for (const int64_t part : given) {
    left = left < 0 ? left : left - part;
  }
  if (left != 0) {
    refuse(argument, " is ", shapeOf(given), ", and must add up to ", size);
  }
  return {given.begin(), given.end()};
}

// The output must be like `input`, except for its size along `dim`.
void checkOutput(const TensorView& output, const TensorView& input, size_t dim) {
  const Layout read = moved(input, "input");
  const Layout written = moved(output, "output");
  Sizes sizes(output.sizes.begin(), output.sizes.end());
  if (dim < sizes.size()) {
    sizes[dim] = input.sizes[dim];
  }
  if (output.dtype != input.dtype || !std::ranges::equal(sizes, input.sizes)) {
    refuse("output is ", name(output.dtype), " ", shapeOf(output.sizes), "; but for dimension ",
           dim, " it must be like input, ", name(input.dtype), " ", shapeOf(input.sizes));
  }
  checkWritable(written, "output");
  if (written.overlaps(read)) {
    refuse("output overlaps input; pass separate tensors");
  }
}

void checkOwnPart(const TensorView& part, const char* argument, size_t dim, int64_t size) {
  if (part.sizes[dim] != size) {
    refuse(argument, " has a size of ", part.sizes[dim], " along dim, and this rank's is ", size,
           " by the splits");
  }
}

std::vector<Layout> partsOf(const TensorView& whole, size_t dim, const Sizes& splits) {
  Sizes sizes(whole.sizes.begin(), whole.sizes.end());
  Sizes strides(whole.strides.begin(), whole.strides.end());
  const bool empty = std::ranges::count(sizes, 0) > 0;
  if (strides.empty()) {
    strides.assign(sizes.size(), 1);
    for (size_t i = sizes.size() - 1; i > 0 && !empty; --i) {
      strides[i - 1] = strides[i] * sizes[i];
    }
  }
  std::vector<Layout> parts;
  parts.reserve(splits.size());
  auto* data = static_cast<std::byte*>(whole.data);
  for (const int64_t size : splits) {
    sizes[dim] = size;
    parts.push_back(moved({data, whole.dtype, sizes, strides}, "a part"));
    data += empty ? 0 : size * strides[dim] * elementBytes(whole.dtype);
  }
  return parts;
}

// Returns the product of the sizes after `dim`.
int64_t innerCount(const TensorView& view, size_t dim) {
  uint64_t count = 1;
  for (const int64_t size : view.sizes.subspan(dim + 1)) {
    count *= size;
  }
  return static_cast<int64_t>(count % (uint64_t{1} << kCountBits));
}

MoveSpec specFor(Operator kind, const std::vector<Layout>& parts, ReduceOp op, Codec codec) {
  MoveSpec spec{kind, parts[0].dtype, op, codec};
  for (const Layout& part : parts) {
    spec.whole += part.count;
    spec.longest = std::max(spec.longest, part.count);
  }
  return spec;
}

Signature signatureFor(const MoveSpec& spec, const TensorView& whole, size_t dim,
                       const Sizes& splits) {
  Digest digest;
  digest.add(tagOf(whole), innerCount(whole, dim));
  for (const int64_t size : splits) {
    digest.add(size);
  }
  return signatureOf(
      DigestedSpec{spec.kind, spec.whole, spec.dtype, spec.op, spec.codec, digest.value()});
}

}  // namespace

Rearrangement checkedReduceScatter(const TensorView& input, const TensorView& output,
                                   const ReduceScatterOptions& options, Member self) {
  checkReduction(input.dtype, options.op, options.codec);
  const size_t dim = checkedDim(options.dim, input);
  checkOutput(output, input, dim);
  const Sizes splits = checkedSplits(options.splits, "splits", input.sizes[dim], self.worldSize);
  checkOwnPart(output, "output", dim, splits[self.rank]);
  std::vector<Layout> parts = partsOf(input, dim, splits);
  const MoveSpec spec = specFor(Operator::kReduceScatter, parts, options.op, options.codec);
  const Layout result = moved(output, "output");
  return {std::move(parts), {result}, result, spec, signatureFor(spec, input, dim, splits)};
}

Rearrangement checkedAllGather(const TensorView& input, const TensorView& output,
                               const AllGatherOptions& options, Member self) {
  checkCodec(input.dtype, options.codec);
  const size_t dim = checkedDim(options.dim, input);
  checkOutput(output, input, dim);
  if (std::ssize(options.splits) == self.worldSize) {
    checkOwnPart(input, "input", dim, options.splits[self.rank]);
  }
  const Sizes splits = checkedSplits(options.splits, "splits", output.sizes[dim], self.worldSize);
  checkOwnPart(input, "input", dim, splits[self.rank]);
  TensorView whole = output;
  whole.tag = input.tag;
  std::vector<Layout> parts = partsOf(whole, dim, splits);
  const MoveSpec spec = specFor(Operator::kAllGather, parts, ReduceOp::kSum, options.codec);
  return {{moved(input, "input")},
          std::move(parts),
          moved(output, "output"),
          spec,
          signatureFor(spec, whole, dim, splits)};
}

Rearrangement checkedAllToAll(const TensorView& input, const TensorView& output,
                              const AllToAllOptions& options, Member self) {
  checkCodec(input.dtype, options.codec);
  if (input.sizes.empty()) {
    refuse("input needs a dimension to split");
  }
  checkOutput(output, input, 0);
  const Sizes sent =
      checkedSplits(options.inputSplits, "input_splits", input.sizes[0], self.worldSize);
  const Sizes received =
      checkedSplits(options.outputSplits, "output_splits", output.sizes[0], self.worldSize);
  if (sent[self.rank] != received[self.rank]) {
    refuse("input_splits has ", sent[self.rank], " for this rank itself, and output_splits has ",
           received[self.rank]);
  }
  Rearrangement call{partsOf(input, 0, sent),
                     partsOf(output, 0, received),
                     moved(output, "output"),
                     {Operator::kUnevenAllToAll, input.dtype, ReduceOp::kSum, options.codec},
                     {}};
  if (options.inputSplits.empty() && options.outputSplits.empty()) {
    call.spec = specFor(Operator::kAllToAll, call.sent, ReduceOp::kSum, options.codec);
    call.signature = signatureFor(call.spec, input, 0, sent);
  } else {
    call.signature =
        signatureOf(DigestedSpec{Operator::kUnevenAllToAll, innerCount(input, 0), input.dtype,
                                 ReduceOp::kSum, options.codec, tagOf(input)});
  }
  return call;
}

Rearrangement checkedBroadcast(const TensorView& tensor, int root, Member self) {
  checkRank(root, "root", self);
  const Layout whole = moved(tensor, "tensor");
  checkWritable(whole, "tensor");
  Layout nothing = whole;
  nothing.count = 0;
  Rearrangement call{{self.rank == root ? whole : nothing},
                     std::vector(self.worldSize, nothing),
                     self.rank == root ? nothing : whole,
                     specFor(Operator::kBroadcast, {whole}, ReduceOp::kSum, Codec::kNone),
                     signatureOf(AddressedSpec{Operator::kBroadcast, whole.count, tensor.dtype,
                                               tagOf(tensor), root})};
  call.received[root] = whole;
  return call;
}

CallPlan Rearrangement::plan(const Topology& topology) {
  spec.codec = unlessLossless(spec.codec);
  const MoveSchedule chosen = schedule(topology, spec);
  method = chosen.method;
  size_t bytes = spec.whole * elementBytes(spec.dtype);
  for (const Layout& part : sent) {
    bytes += spec.kind == Operator::kUnevenAllToAll ? part.bytes() : 0;
  }
  return {signature, chosen.route, bytes};
}

void Rearrangement::runOnCpu(const CpuCall& on) const {
  runInSteps(on);
}

}  // namespace car
