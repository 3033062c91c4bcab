// Times the step on a GPU beside a copy of random data, and checks the timed run's results against the CPU.
#include <fmt/format.h>
#include <fnmatch.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "optimizer/state_layout.h"
#include "tools/bench/gpu/cases.h"
#include "tools/bench/gpu/kernel_times.h"
#include "tools/bench/gpu/state_bits.h"
#include "tools/bench/paired_times.h"

namespace fp8opt::tools {
namespace {

constexpr int kWrong = 1;
constexpr int kCannotRun = 2;

constexpr const char* kColumns =
    R"(A case is the whole step, of AdamW unless its name says otherwise. Its row has:
  B/elem   the fewest bytes that the step has to read and write for each parameter
  ms/step  milliseconds for a step: the median of the rounds
  ms/1e9   the same, for a billion parameters
  share    those bytes per second, as a share of the speed of a plain copy that is timed just before
  bits     "same" if the timed run gave the CPU's gradient norm, and its weights and state for the last
           tensor of each kind
Then come the microseconds of a step that is replayed as a CUDA graph, and those of each kernel. Kernels are
timed between CUDA events, which add a little to the small ones.)";

struct Options {
  int log2_elements = 29;
  int rounds = 5;
  std::vector<std::string> patterns{"*"};
  bool probe = false;
};

Config config_of(const Case& timed) {
  Config config{
      .state = timed.state, .gradients = timed.gradients, .held_dtype = timed.held, .offload = timed.offload};
  if (timed.gradients == GradientMode::released) {
    config.tensor_clipping = 2;
  } else {
    config.gradient_clipping = 1;
  }
  config.optimizer.type = timed.optimizer;
  config.optimizer.lr = 1e-5;
  config.optimizer.weight_decay = 0.1;
  return config;
}

// Gradients that are not borrowed come in the order of a backward pass.
void take_and_step(FP8Optimizer& optimizer, const std::vector<Parameter>& parameters) {
  if (optimizer.config().gradients != GradientMode::borrowed) {
    std::for_each(parameters.rbegin(), parameters.rend(),
                  [&](const Parameter& each) { optimizer.take_grad(each.name, each.grad); });
  }
  optimizer.step();
}

// The fewest that a step can move: it reads the gradients twice, reads and writes the state, writes the
// weights, and reads them only if they hold the masters. A held gradient is read once, and its sum is
// written and then read twice.
double least_bytes(const Case& timed, const FP8Optimizer& optimizer) {
  std::int64_t bytes = 2 * optimizer.state_bytes() + 3 * optimizer.gradient_bytes();
  const int grad_passes = timed.gradients == GradientMode::held ? 1 : 2;
  for (const TensorKind& kind : timed.tensors) {
    const std::int64_t size = detail::element_count(kind.shape, "a tensor");
    const bool holds_master =
        detail::state_layout(timed.state, kind.weight, kind.shape, {}, false).weight_is_master;
    const std::int64_t weight =
        detail::code_bytes(kind.weight, size) +
        detail::block_scale_bytes(kind.scaling, size / kind.shape.back(), kind.shape.back());
    const int weight_passes = 1 + (holds_master ? 1 : 0) + (kind.transposed ? 1 : 0);
    bytes += kind.count * (grad_passes * detail::code_bytes(kind.grad, size) + weight_passes * weight);
  }
  return static_cast<double>(bytes);
}

// The CPU takes the same steps with the last tensor of each kind. That is enough, since no step is clipped.
// Returns what differs.
std::string compare_with_cpu(const Case& timed, const Workload& workload, const FP8Optimizer& optimizer) {
  if (optimizer.counts().skipped != 0 || optimizer.last_step().clip_factor != 1) return "skips or clipping";
  std::vector<TensorKind> last_ones = timed.tensors;
  for (TensorKind& kind : last_ones) kind.count = 1;
  const Workload reference(last_ones, Context{}, kGpuWorkload);
  std::vector<std::string> slots{"m", "v"};
  if (timed.optimizer == OptimizerType::lion) slots.pop_back();

  double squares = 0;
  std::int64_t tensors = 0;
  for (std::size_t kind = 0; kind < last_ones.size(); ++kind) {
    const Parameter& parameter = reference.parameters()[kind];
    FP8Optimizer on_cpu({parameter}, config_of(timed));
    for (std::int64_t left = optimizer.counts().applied; left > 0; --left) take_and_step(on_cpu, {parameter});
    tensors += timed.tensors[kind].count;
    squares += static_cast<double>(timed.tensors[kind].count) * std::pow(on_cpu.last_step().grad_norm, 2);
    if (state_of(optimizer, parameter.name, slots) != state_of(on_cpu, parameter.name, slots)) return "state";
    if (workload.read_weight(tensors - 1) != reference.read_weight(kind)) return "weights";
  }
  // Each held tensor is rounded with noise of its own, which the last of its kind cannot stand for.
  const double tolerance = timed.gradients == GradientMode::held ? 1e-2 : 1e-14;
  return std::abs(optimizer.last_step().grad_norm / std::sqrt(squares) - 1) < tolerance ? "" : "norm";
}

class Benchmark {
 public:
  Benchmark(const Options& options, const Context& context)
      : rounds_(options.rounds),
        context_(context),
        device_(detail::make_device(context)),
        copied_(device_, std::size_t{1} << options.log2_elements, "the copy's source and destination") {
    const std::vector<float> values = random_values(std::min<std::int64_t>(copied_.size() / 2, 1 << 20), 1);
    for (std::size_t filled = 0; filled < copied_.size() / 2; filled += values.size()) {
      device_->upload(copied_.data() + filled, values.data(), values.size() * sizeof(float));
    }
    fmt::print(
        "A copy moves {:.0f} GB/s. The share is a step's speed beside that; --help explains the columns.\n",
        copy_bandwidth() / 1e9);
    fmt::print("{:<25} {:>6} {:>8} {:>7} {:>6}  {:<5}  {}\n", "case", "B/elem", "ms/step", "ms/1e9", "share",
               "bits", "microseconds as a graph, and of each kernel");
  }

  // Prints the case's row, and returns whether all went well. An error costs only the rest of that row.
  bool run(const Case& timed) const {
    fmt::print("{:<25} ", timed.name);
    bool right = false;
    try {
      right = time_and_check(timed);
    } catch (const Error& error) {
      fmt::print(" ERROR: {}", error.what());
    }
    fmt::print("\n");
    std::fflush(stdout);
    return right;
  }

 private:
  bool time_and_check(const Case& timed) const {
    const Workload workload(timed.tensors, context_, kGpuWorkload);
    FP8Optimizer optimizer(workload.parameters(), config_of(timed), context_);
    const auto step = [&] { take_and_step(optimizer, workload.parameters()); };
    const double bandwidth = copy_bandwidth();
    const double seconds = seconds_per_call(step);
    const std::string wrong = compare_with_cpu(timed, workload, optimizer);

    const auto elements = static_cast<double>(workload.elements());
    const double bytes = least_bytes(timed, optimizer);
    fmt::print("{:>6.2f} {:>8.3f} {:>7.2f} {:>5.1f}%  {:<5} ", bytes / elements, seconds * 1e3,
               seconds * 1e12 / elements, 100 * bytes / seconds / bandwidth,
               wrong.empty() ? "same" : "WRONG " + wrong);
    fmt::print(" graph {:.0f}", seconds_per_replay(step) * 1e6);
    for (const KernelTime& kernel : kernel_times(static_cast<cudaStream_t>(context_.stream), rounds_, step)) {
      fmt::print(" {} {:.0f}", kernel.name, kernel.seconds * 1e6);
    }
    return wrong.empty();
  }

  // The median over rounds, each of which queues as many calls as there are rounds, and then waits.
  double seconds_per_call(const std::function<void()>& call) const {
    call();
    device_->wait();
    const auto round = [&] {
      for (int i = 0; i < rounds_; ++i) call();
      device_->wait();
    };
    std::vector<double> times(rounds_);
    for (double& time : times) time = milliseconds(round);
    return 1e-3 * median(times) / rounds_;
  }

  double seconds_per_replay(const std::function<void()>& call) const {
    const auto check = [](cudaError_t status) { detail::check_cuda(status, "timing a graph"); };
    auto* const stream = static_cast<cudaStream_t>(context_.stream);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    call();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&executable, graph));
    const double seconds = seconds_per_call([&] { check(cudaGraphLaunch(executable, stream)); });
    check(cudaGraphExecDestroy(executable));
    check(cudaGraphDestroy(graph));
    return seconds;
  }

  // Bytes read plus bytes written, per second.
  double copy_bandwidth() const {
    const std::size_t half = copied_.size() / 2;
    const auto copy = [&] { device_->copy(copied_.data() + half, copied_.data(), half * sizeof(float)); };
    return static_cast<double>(copied_.size() * sizeof(float)) / seconds_per_call(copy);
  }

  int rounds_;
  Context context_;
  std::shared_ptr<detail::Device> device_;
  detail::Buffer<float> copied_;
};

int run(const Options& options) {
  Context context{.backend = Backend::cuda};
  const int capability = detail::CudaStream(context).compute_capability();
  detail::make_device(context);  // loads kernels, which fails without code for this GPU
  if (options.probe) {
    int count = 0;
    detail::check_cuda(cudaGetDeviceCount(&count), "counting the GPUs");
    fmt::print("{} x sm_{}\n", count, capability);
    return 0;
  }

  std::vector<Case> cases;
  for (const std::string& pattern : options.patterns) {
    const std::size_t before = cases.size();
    std::ranges::copy_if(
        all_cases(std::int64_t{1} << options.log2_elements), std::back_inserter(cases),
        [&](const Case& each) { return fnmatch(pattern.c_str(), each.name.c_str(), 0) == 0; });
    if (cases.size() == before)
      throw ArgumentError("no case matches '" + pattern +
                          "' at this --size; try a pattern such as 'state/*'");
  }
  cudaStream_t stream = nullptr;
  detail::check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  context.stream = stream;
  const Benchmark benchmark(options, context);
  const auto right = std::ranges::count_if(cases, [&](const Case& each) { return benchmark.run(each); });
  fmt::print("{} of {} cases ran with the CPU's bits\n", right, cases.size());
  return right == std::ssize(cases) ? 0 : kWrong;
}

}  // namespace
}  // namespace fp8opt::tools

int main(int argc, char** argv) {
  fp8opt::tools::Options options;
  CLI::App app("Times the step on a GPU, with clipping on, and checks its results against the CPU");
  app.add_option("cases", options.patterns,
                 "The cases to run, as patterns such as 'state/*'; all by default");
  app.add_option("--size", options.log2_elements, "Give each case 2 to this power of parameters")
      ->check(CLI::Range(15, 31))
      ->capture_default_str();
  app.add_option("--rounds", options.rounds, "Time this many rounds, each of this many queued steps")
      ->check(CLI::Range(1, 100))
      ->capture_default_str();
  app.add_flag("--probe", options.probe, "Only say which GPUs there are");
  app.footer(fp8opt::tools::kColumns);
  spdlog::set_level(spdlog::level::warn);
  try {
    app.parse(argc, argv);
    return fp8opt::tools::run(options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : fp8opt::tools::kCannotRun;
  } catch (const std::exception& error) {
    fmt::print(stderr, "gpu_bench: {}\n", error.what());
    return fp8opt::tools::kCannotRun;
  }
}
