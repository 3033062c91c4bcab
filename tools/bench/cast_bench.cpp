// Times the cast of a square bf16 matrix to each format, on the CPU. OMP_NUM_THREADS sets the threads.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <functional>

#include "fp8opt/fp8opt.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/workload.h"

namespace {

using fp8opt::DType;
using fp8opt::Scaling;
using fp8opt::ScalingTensor;

struct Case {
  const char* name;
  DType dtype;
  Scaling scaling;
  fp8opt::CastOptions options{};
};

// Runs the jobs in turn, so that a noisy neighbour slows them alike.
std::vector<double> median_seconds(const std::vector<std::function<void()>>& jobs, int rounds) {
  std::vector<std::vector<double>> times(jobs.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t job = 0; job < jobs.size(); ++job)
      times[job].push_back(fp8opt::tools::milliseconds(jobs[job]) / 1e3);
  }
  std::vector<double> medians(times.size());
  std::ranges::transform(times, medians.begin(), fp8opt::tools::median);
  return medians;
}

void time_casts(std::int64_t side) {
  const std::vector<Case> cases{{"tensorwise", DType::e4m3, Scaling::tensor},
                                {"delayed", DType::e4m3, Scaling::delayed},
                                {"block_1x128", DType::e4m3, Scaling::block_1x128},
                                {"block_128x128", DType::e4m3, Scaling::block_128x128},
                                {"mxfp8", DType::e4m3, Scaling::mxfp8},
                                {"mxfp8_transposed", DType::e4m3, Scaling::mxfp8, {.transpose = true}},
                                {"nvfp4_1x16", DType::e2m1, Scaling::nvfp4_1x16},
                                {"nvfp4_16x16", DType::e2m1, Scaling::nvfp4_16x16},
                                {"nvfp4_gradient",
                                 DType::e2m1,
                                 Scaling::nvfp4_1x16,
                                 {.stochastic_seed = 1, .transpose = true, .hadamard = true}},
                                {"hif8", DType::hif8, Scaling::tensor}};
  ScalingTensor source({side, side}, DType::bf16);
  source.cast_from({fp8opt::tools::random_values(side * side, 1).data(), DType::f32});
  std::vector<ScalingTensor> results;
  std::vector<std::function<void()>> jobs;
  for (const Case& each : cases) {
    results.emplace_back(source.shape(), each.dtype, each.scaling);
    jobs.emplace_back([&, index = jobs.size()] { results[index].cast_from(source.view(), each.options); });
  }
  const std::vector<double> seconds = median_seconds(jobs, 9);
  fmt::print("{:18} {:>9} {:>13}\n", "cast", "ms", "GB/s of bf16");
  for (std::size_t i = 0; i < cases.size(); ++i) {
    fmt::print("{:18} {:9.3f} {:13.2f}\n", cases[i].name, seconds[i] * 1e3,
               static_cast<double>(source.code_bytes()) / seconds[i] / 1e9);
  }
}

// 0 unless the text is a whole number.
std::int64_t number_in(std::string_view text) {
  std::int64_t number = 0;
  const char* end = text.end();
  return std::from_chars(text.begin(), end, number).ptr == end ? number : 0;
}

int run(const std::vector<std::string_view>& arguments) {
  const std::int64_t side = arguments.empty() ? 8192 : number_in(arguments[0]);
  if (side <= 0 || arguments.size() > 1) {
    std::fputs("usage: cast_bench [SIDE]\n", stderr);
    return 2;
  }
  time_casts(side);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    spdlog::set_level(spdlog::level::warn);
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cast_bench: %s\n", error.what());
    return 2;
  }
}
