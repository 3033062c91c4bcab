// On GPT-2 124M with bf16 weights and `compact` state: Muon's step over BLAS, and what the average of the
// weights and the tensors' norms add to AdamW's. Usage: muon_bench [MUON_STEPS], 5 by default.
#include <fmt/format.h>
#include <fp8opt/fp8opt.h>
#include <fp8opt/layers.h>
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <utility>

#include "tools/bench/paired_times.h"
#include "tools/bench/workload.h"

namespace fp8opt::tools {
namespace {

class TimedProducts final : public MatrixProducts {
 public:
  bool prefers_bf16() const override { return products_->prefers_bf16(); }

  void multiply(const Product& product, void* stream) override {
    ms += milliseconds([&] { products_->multiply(product, stream); });
    operations += 2 * static_cast<double>(product.count * product.rows * product.cols * product.depth);
  }

  double ms = 0;
  double operations = 0;

 private:
  std::shared_ptr<MatrixProducts> products_ = matrix_products();
};

Config adamw_config() {
  Config config{.gradient_clipping = 1, .state = StatePrecision::compact};
  config.optimizer.lr = 1e-5;
  config.optimizer.weight_decay = 0.1;
  return config;
}

void time_muon(const Workload& workload, int steps) {
  Config config = adamw_config();
  config.optimizer.type = OptimizerType::muon;
  config.muon.adamw_patterns = {"tensor.0", "tensor.1"};  // the embeddings
  const auto products = std::make_shared<TimedProducts>();
  FP8Optimizer optimizer(workload.parameters(), config, Context{.products = products});
  optimizer.step();

  std::vector<double> step_ms;
  std::vector<double> product_ms;
  std::vector<double> shares;
  for (int step = 0; step < steps; ++step) {
    products->ms = products->operations = 0;
    step_ms.push_back(milliseconds([&] { optimizer.step(); }));
    product_ms.push_back(products->ms);
    shares.push_back(1 - products->ms / step_ms.back());
  }
  fmt::print(
      "Muon: {:.0f} ms a step, {:.1f}% of it outside the products, with {:.2f} bytes of state a weight\n",
      median(step_ms), 100 * median(shares),
      static_cast<double>(optimizer.state_bytes()) / static_cast<double>(workload.elements()));
  fmt::print("Its products: {:.0f} GFLOP, at {:.0f} GFLOP/s\n", products->operations / 1e9,
             products->operations / 1e6 / median(product_ms));
}

void time_additions(const Workload& plain_workload, const Workload& other_workload) {
  FP8Optimizer plain(plain_workload.parameters(), adamw_config());
  const auto time_with = [&](const char* name, const Config& config) {
    FP8Optimizer other(other_workload.parameters(), config);
    const PairedTimes times = time_in_pairs([&] { other.step(); }, [&] { plain.step(); });
    fmt::print("AdamW: {:.1f} ms with {}, {:.1f} ms without, ratio {:.2f}\n", times.first_ms, name,
               times.second_ms, times.ratio);
  };
  Config averaging = adamw_config();
  averaging.weight_average = 0.999;
  time_with("weight_average", averaging);
  Config keeping_norms = adamw_config();
  keeping_norms.tensor_norm_history = 16;
  time_with("tensor_norm_history", keeping_norms);
}

}  // namespace
}  // namespace fp8opt::tools

int main(int argc, char** argv) {
  using namespace fp8opt::tools;
  char* end = nullptr;
  const long steps = argc > 1 ? std::strtol(argv[1], &end, 10) : 5;
  if (argc > 2 || (end != nullptr && *end != 0) || steps < 1 || steps > 1000) {
    fmt::print(stderr, "usage: muon_bench [MUON_STEPS], from 1 to 1000\n");
    return 2;
  }
  spdlog::set_level(spdlog::level::warn);
  const std::vector<TensorKind> gpt2 = kinds_of(gpt2_shapes(), fp8opt::DType::bf16);
  const Workload first(gpt2);
  time_muon(first, static_cast<int>(steps));
  time_additions(first, Workload(gpt2));
}
