// Times AdamW as a user's rule beside the built-in one, on GPT-2 124M.
#include <fp8opt/fp8opt.h>
#include <fp8opt/rule.h>

#include <iostream>

#include "fp8opt/detail/optimizer/rules.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/workload.h"

namespace {

// The same source, under a type that the library does not know.
struct OwnAdamW : fp8opt::detail::AdamRule<true> {};

}  // namespace

int main() {
  fp8opt::Config config;
  config.optimizer.lr = 1e-4;
  config.gradient_clipping = 1;
  const auto gpt2 = fp8opt::tools::kinds_of(fp8opt::tools::gpt2_shapes(), fp8opt::DType::e4m3);
  const fp8opt::tools::Workload first(gpt2);
  const fp8opt::tools::Workload second(gpt2);
  fp8opt::FP8Optimizer own(first.parameters(), config, fp8opt::make_rule(OwnAdamW{}, config.optimizer));
  fp8opt::FP8Optimizer built_in(second.parameters(), config);
  const auto times = fp8opt::tools::time_in_pairs([&] { own.step(); }, [&] { built_in.step(); });
  std::cout << "own rule " << times.first_ms << " ms, built in " << times.second_ms << " ms, ratio "
            << times.ratio << '\n';
}
