// Times AdamW as a user's rule beside the built-in one, on GPT-2 124M. Build it as a user would, with none of
// the project's flags; docs/performance.md has the command.
#include <fp8opt/fp8opt.h>
#include <fp8opt/rule.h>

#include <iostream>
#include <random>

#include "fp8opt/detail/optimizer/rules.h"
#include "tools/bench/gpt2_shapes.h"
#include "tools/bench/paired_times.h"

namespace {

using fp8opt::DType;

// The same source, under a type that the library does not know.
struct OwnAdamW : fp8opt::detail::AdamRule<true> {};

struct Gpt2 {
  explicit Gpt2(const std::vector<float>& values) {
    for (const fp8opt::tools::Shape& shape : fp8opt::tools::gpt2_shapes()) {
      fp8opt::Parameter& parameter = parameters.emplace_back();
      parameter.name = std::to_string(parameters.size());
      parameter.shape = shape;
      parameter.weight = tensors.emplace_back(shape, shape.size() == 2 ? DType::e4m3 : DType::bf16).view();
      tensors.emplace_back(shape, DType::bf16).cast_from({values.data(), DType::f32});
      parameter.initial = parameter.grad = tensors.back().view();
    }
  }

  std::vector<fp8opt::ScalingTensor> tensors;
  std::vector<fp8opt::Parameter> parameters;
};

}  // namespace

int main() {
  const fp8opt::tools::Shape largest = fp8opt::tools::gpt2_shapes()[0];
  std::vector<float> values(largest[0] * largest[1]);
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  for (float& value : values) value = normal(random);

  fp8opt::Config config;
  config.optimizer.lr = 1e-4;
  config.gradient_clipping = 1;
  const Gpt2 first(values);
  const Gpt2 second(values);
  fp8opt::FP8Optimizer own(first.parameters, config, fp8opt::make_rule(OwnAdamW{}, config.optimizer));
  fp8opt::FP8Optimizer built_in(second.parameters, config);
  const auto times = fp8opt::tools::time_in_pairs([&] { own.step(); }, [&] { built_in.step(); });
  std::cout << "own rule " << times.first_ms << " ms, built in " << times.second_ms << " ms, ratio "
            << times.ratio << '\n';
}
