// torch.ops.mylib.car_allreduce and car_allreduce_.

#include <array>

#include "arguments.h"
#include "definitions.h"
#include "interrupts.h"
#include "kernel.h"
#include "target.h"

namespace mylib {
namespace {

// Returns the output, unless the call is in place.
std::optional<Tensor> run(const StableIValue* stack, bool inPlace) {
  AllreduceArguments arguments(stack);
  const Tensor& input = arguments.input;
  const Target target(Text(stack[AllreduceArguments::kCount]), input);
  const car::Device device = target.device;

  std::optional<Tensor> output;
  car::TensorView from;
  car::TensorView to;
  car::AllreduceOptions options;
  target.prepare([&] {
    from = inPlace ? input.mutableView("input", device) : input.view("input", device);
    options = arguments.options(device);
    to = inPlace ? from : output.emplace(input.emptyLike()).mutableView("output", device);
    if (inPlace && arguments.bias && arguments.bias->sharesStorageWith(input)) {
      arguments.bias = arguments.bias->copy(arguments.bias->dtype());
      options = arguments.options(device);
    }
  });
  untilInterrupted([&] { target.communicator->allreduce(from, to, options, target.stream); });
  return output;
}

void allreduce(StableIValue* stack) {
  if (auto output = run(stack, false)) {
    stack[0] = std::move(*output).box();
  }
}

void allreduceInPlace(StableIValue* stack) {
  run(stack, true);
}

constexpr std::array<Definition, 1> kDefinitions{{
    {"allreduce",
     R"(Tensor input, Tensor? bias=None, *, str op="sum", str codec="none", str algorithm="auto")",
     "Tensor", kernel<allreduce>},
}};

}  // namespace

MYLIB_REGISTER_COLLECTIVES(kDefinitions)

// The in-place operator has no twin. It is traced as the twin of car_allreduce and a copy.
STABLE_TORCH_LIBRARY_FRAGMENT(mylib, library) {
  library.def(
      "car_allreduce_(Tensor(a!) input, Tensor? bias=None, *, str op=\"sum\", str codec=\"none\", "
      "str algorithm=\"auto\", str group_name=\"\") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(mylib, CompositeExplicitAutograd, library) {
  library.impl("car_allreduce_", kernel<allreduceInPlace>);
}

}  // namespace mylib
