#include <algorithm>
#include <iostream>

#include "base/float_mode.h"
#include "base/text.h"
#include "fp8opt/error.h"
#include "runtime/config/names.h"
#include "runtime/runtime.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/process_memory.h"
#include "tools/bench/workload.h"
#include "tools/cli/bench/streaming.h"
#include "tools/cli/command.h"
#include "tools/cli/option_range.h"

namespace fp8opt::cli {
namespace {

constexpr int kWarmUpSteps = 3;

using tools::median;
using tools::milliseconds;
using tools::process_bytes;

std::vector<tools::Shape> shapes_of_model(const std::string& name) {
  if (name == "small-tensors") return {10000, tools::Shape{256}};
  if (name == "tiny") return {{256, 768}, {768}};
  return name == "1.2b" ? tools::gpt2_shapes(22, 2048) : tools::gpt2_shapes();
}

Cell rounded(double value, int decimals) { return {value, fmt::format("{:.{}f}", value, decimals)}; }

template <class Enum>
std::vector<std::string> names_of(std::initializer_list<Enum> values) {
  std::vector<std::string> names;
  for (const Enum value : values) names.emplace_back(detail::name_of(value));
  return names;
}

class BenchCommand final : public Command {
 public:
  Usage usage() override {
    using enum DType;
    using enum Scaling;
    const auto& optimizers = detail::kOptimizerNames.names;
    const auto& states = detail::kStateNames.names;
    return {
        "Time the optimizer's step on this CPU",
        {{"--model",
          &model_,
          "The tensors to update: those of GPT-2, those of a GPT with 1.2 billion parameters, 10000 vectors "
          "of 256 elements, or one matrix and one vector.",
          false,
          {"gpt2", "1.2b", "small-tensors", "tiny"}},
         {"--weights", &weights_, "The number format of the weight matrices.", false,
          names_of({f32, f16, bf16, e4m3, e5m2, e2m1, hif8})},
         {"--scaling", &scaling_,
          "How matrices of 8 or 4 bits are scaled: the first three have one scale for each tensor, and the "
          "others one for each block.",
          false,
          names_of(
              {tensor_pow2, tensor, delayed, block_1x128, block_128x128, mxfp8, nvfp4_1x16, nvfp4_16x16})},
         {"--wide-embeddings", &wide_embeddings_,
          "Keep the embeddings in 16 bits, as the precision recipes do."},
         {"--grads", &grads_, "The number format of the gradients.", false,
          names_of({f32, f16, bf16, e4m3, e5m2})},
         {"--state",
          &state_,
          "How the master weights and the moments are stored.",
          false,
          {states.begin(), states.end()}},
         {"--optimizer",
          &optimizer_,
          "The optimizer to time. muon is refused, since this program has no BLAS for its matrix products.",
          false,
          {optimizers.begin(), optimizers.end()}},
         {"--threads", &threads_, "The number of threads. Default: OpenMP's, which OMP_NUM_THREADS sets."},
         {"--isa",
          &isa_,
          "The CPU's vector instructions to use.",
          false,
          {detail::kInstructionSetNames.names.begin(), detail::kInstructionSetNames.names.end()}},
         {"--steps", &steps_, "The number of steps to time, after a few that warm up."},
         {"--paced", &paced_,
          "Wait for a line on stdin before each step, and write its milliseconds to stderr after it. A "
          "script can so alternate the steps with those of another program."}},
        "Each step takes the gradients' norm, clips them and updates the weights. Between the steps, the "
        "command times a pass that reads and writes the same memory without any arithmetic, which shows the "
        "limit that the memory's speed sets. All times are medians.",
        {"fp8opt bench", "fp8opt bench --weights bf16 --state compact --threads 4"}};
  }

  ExitCode run(Report& report) override {
    require_option_in_range("--steps", steps_, 1, 100000);
    if (optimizer_ == "muon") {
      detail::fail(
          "--optimizer is muon, which cannot be timed here: most of its time goes into matrix products, and "
          "this program links no BLAS to compute them");
    }
    const detail::IeeeMode ieee;
    const Context context{.threads = static_cast<int>(std::clamp<std::int64_t>(threads_, -1, INT32_MAX)),
                          .instruction_set = detail::kInstructionSetNames.find(isa_).value()};
    const tools::Workload workload(tensor_kinds(), context);

    const std::int64_t resident_before = process_bytes("VmRSS:");
    detail::Runtime runtime(workload.parameters(), config(), context, {}, detail::Start::from_weights);
    const auto step = [&] { runtime.stepper.step(); };
    for (int i = 0; i < kWarmUpSteps; ++i) step();
    const std::int64_t peak = process_bytes("VmHWM:");

    const StreamingLimit limit(runtime.store.plans(), runtime.algorithms.of(0).slots().size(), context);
    std::vector<double> step_ms;
    std::vector<double> measure_ms;
    std::vector<double> limit_ms;
    std::vector<double> shares;
    for (std::string line; std::ssize(step_ms) < steps_ && (!paced_ || std::getline(std::cin, line));) {
      const double measured_before = runtime.stepper.times().measure;
      step_ms.push_back(milliseconds(step));
      measure_ms.push_back(1e3 * (runtime.stepper.times().measure - measured_before));
      limit_ms.push_back(milliseconds([&] { limit.run(); }));
      shares.push_back(limit_ms.back() / step_ms.back());
      if (paced_) std::cerr << step_ms.back() << '\n';
    }
    if (step_ms.empty())
      detail::fail("--paced found no line of input; it reads one from stdin before each step");
    if (runtime.stepper.read_scalars().counts.skipped != 0)
      throw Error("a step was skipped, so the times mean nothing");

    const auto elements = static_cast<double>(workload.elements());
    const auto gigabytes_per_second = [&](double ms) {
      return static_cast<double>(limit.bytes()) / ms / 1e6;
    };
    const detail::Processor processor(context);
    report.field("tensor_count", workload.parameters().size());
    report.field("parameters", workload.elements());
    report.field("instruction_set", detail::name_of(processor.instruction_set()));
    report.field("threads", processor.threads());
    report.field("state_bytes", bytes_cell(runtime.store.bytes()));
    report.field("peak_memory_growth", bytes_cell(peak - resident_before));
    report.field("peak_memory", bytes_cell(peak));
    report.field("state_bytes_per_parameter",
                 rounded(static_cast<double>(runtime.store.bytes()) / elements, 2));
    report.field("all_bytes_per_parameter",
                 rounded(static_cast<double>(runtime.store.bytes() + workload.bytes()) / elements, 2));
    report.field("moved_bytes_per_parameter", rounded(static_cast<double>(limit.bytes()) / elements, 2));
    report.field("step_ms", rounded(median(step_ms), 2));
    report.field("measure_ms", rounded(median(measure_ms), 2));
    report.field("step_gb_per_s", rounded(gigabytes_per_second(median(step_ms)), 1));
    report.field("limit_ms", rounded(median(limit_ms), 2));
    report.field("limit_gb_per_s", rounded(gigabytes_per_second(median(limit_ms)), 1));
    report.field("share_of_limit", share_cell(median(shares)));
    return ExitCode::fine;
  }

 private:
  std::vector<tools::TensorKind> tensor_kinds() const {
    auto kinds = tools::kinds_of(shapes_of_model(model_), detail::dtype_named(weights_).value());
    for (tools::TensorKind& kind : kinds) {
      kind.grad = detail::dtype_named(grads_).value();
      const bool stays_wide = wide_embeddings_ && &kind - kinds.data() < 2;
      if (stays_wide && detail::format_of(kind.weight).bits <= 8) kind.weight = DType::bf16;
      if (!stays_wide && kind.shape.size() == 2) kind.scaling = detail::scaling_named(scaling_).value();
    }
    return kinds;
  }

  Config config() const {
    Config config;
    config.optimizer.type = detail::kOptimizerNames.find(optimizer_).value();
    config.optimizer.lr = 1e-4;
    config.optimizer.weight_decay = 0.1;
    config.optimizer.momentum = config.optimizer.type == OptimizerType::sgd ? 0.9 : 0;
    config.gradient_clipping = 1;
    config.state = detail::kStateNames.find(state_).value();
    return config;
  }

  std::string model_ = "gpt2";
  std::string weights_ = "e4m3";
  std::string scaling_ = "tensor_pow2";
  std::string grads_ = "bf16";
  std::string state_ = "fp8";
  std::string optimizer_ = "adamw";
  std::string isa_ = "best";
  std::int64_t threads_ = 0;
  std::int64_t steps_ = 21;
  bool wide_embeddings_ = false;
  bool paced_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace fp8opt::cli
