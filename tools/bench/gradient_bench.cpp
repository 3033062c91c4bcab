// What held and released gradients cost on GPT-2 124M with bf16 weights: the peak memory of a process that
// trains with each, and the time of take_grad and step beside a step with borrowed ones.
#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "optimizer/state_layout.h"
#include "tools/bench/backward_pass.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/process_memory.h"

namespace fp8opt::tools {
namespace {

struct Way {
  const char* name;
  GradientMode mode;
  DType held = DType::f16;
};

constexpr Way kWays[] = {{"held, e4m3", GradientMode::held, DType::e4m3},
                         {"held, f16", GradientMode::held, DType::f16},
                         {"held, bf16", GradientMode::held, DType::bf16},
                         {"held, f32", GradientMode::held, DType::f32},
                         {"released", GradientMode::released}};

Config config_of(StatePrecision state, const Way& way) {
  Config config{.state = state, .gradients = way.mode, .held_dtype = way.held};
  config.optimizer.lr = 1e-5;
  config.optimizer.weight_decay = 0.1;
  if (way.mode == GradientMode::released) {
    config.tensor_clipping = 2;
  } else {
    config.gradient_clipping = 1;
  }
  return config;
}

// The weights count. The one buffer of gradients is there before, as are the program and its threads.
double peak_bytes_per_weight(const Config& config) {
  const std::shared_ptr<detail::Device> device = detail::make_device({});
  const Workload largest({gpt2_in_bf16().front()});
  const TensorView gradient = largest.parameters().front().grad;
  std::ofstream("/proc/self/clear_refs") << "5";  // forgets the peak so far
  const std::int64_t before = process_bytes("VmRSS:");

  std::int64_t elements = 0;
  for (const Shape& shape : gpt2_shapes()) elements += detail::element_count(shape, "a tensor");
  const detail::Buffer<std::uint16_t> weights(device, elements, "the weights");
  std::vector<Parameter> parameters;
  std::uint16_t* next = weights.data();
  for (const Shape& shape : gpt2_shapes()) {
    parameters.push_back({std::to_string(parameters.size()), shape, {next, DType::bf16}, gradient, gradient});
    next += detail::element_count(shape, "a tensor");
  }
  FP8Optimizer optimizer(parameters, config);
  for (int step = 0; step < 3; ++step) {
    run_backward(optimizer, parameters);
    optimizer.step();
  }
  return static_cast<double>(process_bytes("VmHWM:") - before) / static_cast<double>(elements);
}

// Each in a process of its own.
void print_memory(StatePrecision state) {
  for (const Way& way : kWays) {
    std::fflush(stdout);
    if (fork() == 0) {
      fmt::print("{:<8} {:<11} {:>6.2f}\n", detail::name_of(state), way.name,
                 peak_bytes_per_weight(config_of(state, way)));
      std::fflush(stdout);
      _exit(0);
    }
    wait(nullptr);
  }
}

void print_times(StatePrecision state) {
  const Workload lent(gpt2_in_bf16());
  const Workload given(gpt2_in_bf16());
  FP8Optimizer borrowed(lent.parameters(), config_of(state, {"", GradientMode::borrowed}));
  for (const Way& way : kWays) {
    FP8Optimizer taker(given.parameters(), config_of(state, way));
    const auto take_and_step = [&] {
      run_backward(taker, given.parameters());
      taker.step();
    };
    const PairedTimes whole = time_in_pairs(take_and_step, [&] { borrowed.step(); });
    fmt::print("{:<8} {:<11} {:>8.1f} {:>9.1f} {:>6.2f}", detail::name_of(state), way.name, whole.first_ms,
               whole.second_ms, whole.ratio);
    if (way.mode == GradientMode::held) {
      const auto add = [&] { run_backward(taker, given.parameters()); };
      fmt::print(" {:>8.2f}", time_in_pairs(add, [&] { borrowed.step(); }).ratio);
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace fp8opt::tools

int main() {
  using fp8opt::StatePrecision;
  spdlog::set_level(spdlog::level::warn);
  fmt::print("Peak bytes for each weight, beyond one buffer of gradients\n");
  for (const StatePrecision state : {StatePrecision::compact, StatePrecision::minimal})
    fp8opt::tools::print_memory(state);
  fmt::print(
      "\nMilliseconds of take_grad and step, and of a step with borrowed gradients. Their ratio, and that of "
      "a further micro-batch\n");
  for (const StatePrecision state : {StatePrecision::compact, StatePrecision::fp8})
    fp8opt::tools::print_times(state);
}
