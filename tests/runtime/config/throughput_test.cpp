#include "fp8opt/throughput.h"

#include <cmath>

#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::HasSubstr;

constexpr ModelShape kTiny{.layers = 2, .hidden = 8, .heads = 2, .vocabulary = 16, .ffn = 32};

template <class Change>
Flops tiny_flops(const Change& change) {
  ModelShape model = kTiny;
  change(model);
  return step_flops(model, 1, 4);
}

TEST(FlopFormula, GivesThePublishedTable) {
  EXPECT_EQ(step_flops(kTiny, 1, 4).total(), 43008);
  EXPECT_EQ(tiny_flops([](ModelShape& m) { m.query_groups = 1; }).total(), 39936);
  EXPECT_EQ(step_flops(kTiny, 1, 4, Pass::training_with_recomputation).total(), 56320);
  EXPECT_EQ(tiny_flops([](ModelShape& m) { m.moe_layers = m.experts_per_token = 2; }).total(), 67584);
  EXPECT_EQ(step_flops(kTiny, 1, 4, Pass::forward).total(), 43008 / 3);
}

// A weight costs 6 FLOPs for each of the 4 tokens.
TEST(FlopFormula, FurtherTermsCountTheirWeights) {
  EXPECT_EQ(tiny_flops([](ModelShape& m) { m.gated = true; }).mlp, 24 * 2 * (3 * 8 * 32));
  const Flops moe = tiny_flops([](ModelShape& m) {
    m.moe_layers = 1;
    m.experts = 5;
    m.shared_expert_ffn = 7;
  });
  EXPECT_EQ(moe.routers, 24 * (8 * 5));
  EXPECT_EQ(moe.shared_experts, 24 * (2 * 8 * 7));
  const Flops latent = tiny_flops([](ModelShape& m) {
    m.head_size = 6;
    m.value_head_size = 3;
    m.attention_weights = 100;
  });
  EXPECT_EQ(latent.attention, 24 * 2 * (100 + 2 * 4 * (6 + 3)));
}

// Narayanan et al. give 96 B s l h^2 (1 + s / 6h + V / 16lh), with recomputation.
TEST(FlopFormula, GoesPast64Bits) {
  const ModelShape model{.layers = 128, .hidden = 25600, .heads = 160, .vocabulary = 51200};
  const double h = 25600;
  const double expected = 96.0 * 3072 * 2048 * 128 * h * h * (1 + 2048 / (6 * h) + 51200 / (16 * 128 * h));
  EXPECT_GT(expected, 0x1p64);
  EXPECT_DOUBLE_EQ(step_flops(model, 3072, 2048, Pass::training_with_recomputation).total(), expected);
}

TEST(FlopFormula, RefusesImpossibleShapes) {
  EXPECT_THAT(error_of<ArgumentError>([] { step_flops({}, 1, 1); }), HasSubstr("layers is 0"));
  EXPECT_THAT(error_of<ArgumentError>([] { step_flops(kTiny, -1, 1); }), HasSubstr("batch is -1"));
  EXPECT_THAT(error_of<ArgumentError>([] { tiny_flops([](ModelShape& m) { m.moe_layers = 3; }); }),
              HasSubstr("moe_layers is 3"));
}

TEST(FlopCounter, SeparatesRecomputationAndUnknownOperations) {
  FlopCounter counter;
  counter.add_product(2, 3, 5);
  counter.add(7);
  counter.add_untracked();
  counter.set_recomputing(true);
  counter.add_product(1 << 30, 1 << 30, 1 << 30);
  EXPECT_EQ(counter.work(9).flops, 67);
  EXPECT_EQ(counter.work(9).recomputed_flops, 0x1p91);
  EXPECT_EQ(counter.tracked(), 3);
  EXPECT_EQ(counter.untracked(), 1);
  EXPECT_THROW(counter.add(NAN), ArgumentError);
  counter.reset();
  EXPECT_EQ(counter.work(0).flops, 0);
}

double peak_tflops(const std::string& name, DType dtype = DType::bf16, const std::vector<Gpu>& own = {}) {
  const std::optional<Gpu> gpu = Gpu::named(name, own);
  return gpu ? gpu->peak(dtype).value_or(0) / 1e12 : -1;
}

TEST(GpuPeaks, MatchTheWholeName) {
  const std::vector<std::pair<std::string, double>> cases{
      {"NVIDIA H100 80GB HBM3", 989.5},
      {"h100", 989.5},
      {"NVIDIA H100 PCIe", 756},
      {"NVIDIA H100 NVL", 835.5},
      {"NVIDIA A100-SXM4-40GB", 312},
      {"A100 PCIe 80 GB", 312},
      {"NVIDIA A10", 125},
      {"NVIDIA A10G", 70},
      {"NVIDIA B200", 2250},
      {"NVIDIA GB200", 2500},
      {"NVIDIA GeForce RTX 4090", 165.2},
      {"NVIDIA H200", 989.5},
      {"NVIDIA RTX A1000", -1},
      {"NVIDIA H200 NVL", -1},
      {"NVIDIA A100-SXM4-40GB MIG 1g.5gb", -1},
      {"NVIDIA GeForce RTX 4090 Laptop GPU", -1},
      {"NVIDIA L40", -1},
      {"", -1},
  };
  for (const auto& [name, tflops] : cases) EXPECT_DOUBLE_EQ(peak_tflops(name), tflops) << name;
}

TEST(GpuPeaks, DependOnTheTypeAndCanBeOnesOwn) {
  EXPECT_EQ(peak_tflops("h100", DType::e4m3), 1979);
  EXPECT_EQ(peak_tflops("h100", DType::f32), 67);
  EXPECT_EQ(peak_tflops("b200", DType::e2m1), 9000);
  EXPECT_EQ(peak_tflops("a100", DType::e5m2), 0);
  EXPECT_EQ(peak_tflops("Tesla V100-SXM2-16GB"), 0);
  const std::vector<Gpu> own{{.name = "RTX A1000", .bf16 = 27}, {.name = "H100", .bf16 = 800}};
  EXPECT_EQ(peak_tflops("NVIDIA RTX A1000", DType::bf16, own), 27);
  EXPECT_EQ(peak_tflops("NVIDIA H100 80GB HBM3", DType::bf16, own), 800);
}

}  // namespace
}  // namespace fp8opt::test
