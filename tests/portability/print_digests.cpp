// Prints a digest of a short run for each optimizer, state and kind of weight, to compare between machines.
#include <spdlog/spdlog.h>

#include <bit>
#include <cmath>

#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/fp8opt.h"

namespace {

using namespace fp8opt;

constexpr std::int64_t kRows = 130;
constexpr std::int64_t kColumns = 256;

// Over 16 binades, from integers alone.
std::vector<float> values_from(std::uint64_t seed) {
  std::vector<float> values(kRows * kColumns);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = detail::mix64(seed << 32 | i);
    values[i] = std::ldexp(static_cast<std::int16_t>(bits), -16 - static_cast<int>(bits >> 60));
  }
  return values;
}

std::uint64_t digest_of_run(const Config& config, TensorFormat format) {
  const std::vector<float> initial = values_from(0);
  ScalingTensor weight({kRows, kColumns}, format.dtype, format.scaling);
  ScalingTensor grad({kRows, kColumns}, DType::bf16);
  FP8Optimizer optimizer({{"w", weight.shape(), weight.view(), grad.view(), {initial.data(), DType::f32}}},
                         config);
  std::uint64_t digest = 0;
  for (int step = 1; step <= 4; ++step) {
    grad.cast_from({values_from(step).data(), DType::f32});
    optimizer.step();
    digest = detail::mix64(digest ^ std::bit_cast<std::uint64_t>(optimizer.last_step().grad_norm));
  }
  for (const std::vector<float>& values : {weight.read(), optimizer.read_master("w")}) {
    for (const float value : values) digest = detail::mix64(digest ^ std::bit_cast<std::uint32_t>(value));
  }
  return digest;
}

}  // namespace

int main() {
  spdlog::set_level(spdlog::level::err);
  const TensorFormat formats[] = {{DType::f32},
                                  {DType::f16},
                                  {DType::bf16},
                                  {DType::e4m3},
                                  {DType::e5m2, Scaling::delayed},
                                  {DType::e4m3, Scaling::block_128x128},
                                  {DType::e4m3, Scaling::mxfp8},
                                  {DType::e2m1, Scaling::nvfp4_16x16},
                                  {DType::hif8, Scaling::tensor}};
  constexpr std::size_t kFormatsOfMinimal = 5;
  for (const std::string type : {"AdamW", "SGD", "Lion", "Adagrad"}) {
    for (const std::string state : {"fp32", "fp8", "lean", "minimal", "compact"}) {
      ConfigOptions options;
      options.overrides = {{"optimizer.type", type}, {"fp8opt.state", state}};
      const Config config = Config::from_json(R"({optimizer: {params: {lr: 1e-3, weight_decay: 0.1}},
        scheduler: {type: "WarmupCosineLR", params: {warmup_num_steps: 2, total_num_steps: 7}}})",
                                              options);
      for (std::size_t i = 0; i < (state == "minimal" ? kFormatsOfMinimal : std::size(formats)); ++i) {
        fmt::print("{} {} {} {:016x}\n", type, state, i, digest_of_run(config, formats[i]));
      }
    }
  }
}
