// The keys for held and released gradients, and for offload.
#include <array>

#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(GradientKeys, AreReadFromTheOwnSection) {
  const Config plain = resolve("{}");
  EXPECT_EQ(plain.gradients, GradientMode::borrowed);
  EXPECT_EQ(plain.held_dtype, DType::f16);
  EXPECT_EQ(plain.tensor_clipping, 0);
  EXPECT_EQ(plain.offload, 0);

  const Config held = resolve("fp8opt: {gradients: 'held', held_dtype: 'e4m3', offload: 0.25}");
  EXPECT_EQ(held.gradients, GradientMode::held);
  EXPECT_EQ(held.held_dtype, DType::e4m3);
  EXPECT_EQ(held.offload, 0.25);

  const Config released =
      resolve("gradient_clipping: 0, fp8opt: {gradients: 'released', tensor_clipping: 2.5}");
  EXPECT_EQ(released.gradients, GradientMode::released);
  EXPECT_EQ(released.tensor_clipping, 2.5);
}

// Release 1.0 refuses keys that it does not know.
TEST(GradientKeys, AreNotWrittenAtTheirDefaults) {
  const std::string json = Config{}.to_json();
  for (const char* key : {"\"gradients\"", "held_dtype", "tensor_clipping", "offload"}) {
    EXPECT_THAT(json, testing::Not(HasSubstr(key)));
  }
}

TEST(GradientKeys, RefusalsNameTheKeyAndTheCause) {
  const std::vector<std::array<std::string, 3>> cases{
      {"fp8opt: {gradients: 'hold'}", "fp8opt.gradients", "held"},
      {"fp8opt: {held_dtype: 'e5m2'}", "held_dtype", "f32, f16, bf16 or e4m3"},
      {"fp8opt: {tensor_clipping: 2}", "tensor_clipping", "unless gradients are released"},
      {"fp8opt: {gradients: 'released'}", "gradient_clipping", "DeepSpeed's default"},
      {"gradient_clipping: 0, fp8opt: {gradients: 'released', tensor_clipping: 1}", "tensor_clipping",
       "above 1"},
      {"gradient_clipping: 0, gradient_accumulation_steps: 2, fp8opt: {gradients: 'released'}",
       "accumulation_steps", "released"},
      {"fp8opt: {offload: -0.5}", "offload", "from 0 to 1"},
      {"zero_optimization: {offload_optimizer: {device: 'cpu', ratio: 1.5}}", "offload_optimizer.ratio",
       "from 0 to 1"},
      {"zero_optimization: {offload_optimizer: {device: 'disk'}}", "offload_optimizer.device", "nvme"}};
  for (const auto& [text, key, cause] : cases) {
    EXPECT_THAT(refusal(text), AllOf(HasSubstr(key), HasSubstr(cause))) << text;
  }
}

TEST(OffloadKeys, OnlyTheCpuTurnsItOn) {
  struct Case {
    std::string keys;
    double share;
    std::size_t notices;
  };
  const std::vector<Case> cases{{"offload_optimizer: {device: 'cpu', pin_memory: true}", 1, 0},
                                {"offload_optimizer: {device: 'cpu', ratio: 0.3}", 0.3, 0},
                                {"offload_optimizer: {device: 'cpu', ratio: 'auto'}", 1, 0},
                                {"cpu_offload: true", 1, 0},
                                {"cpu_offload: false", 0, 0},
                                {"offload_optimizer: {device: 'none', ratio: 0.3}", 0, 0},
                                {"offload_optimizer: {device: 'auto'}", 0, 0},
                                {"offload_optimizer: {device: 'nvme', ratio: 0.3}", 0, 1},
                                {"offload_param: {device: 'cpu'}", 0, 1}};
  for (const auto& [keys, share, notices] : cases) {
    const ResolvedConfig resolved = ResolvedConfig::from_json(
        "optimizer: {type: 'AdamW'}, gradient_clipping: 1, zero_optimization: {stage: 2, " + keys + "}");
    EXPECT_EQ(resolved.config.offload, share) << keys;
    EXPECT_THAT(resolved.notices, testing::SizeIs(notices)) << keys;
  }
}

TEST(OffloadKeys, TheOwnSectionWinsAndDeepSpeedsKeysAreWritten) {
  const std::string deepspeed = "zero_optimization: {offload_optimizer: {device: 'cpu'}}";
  EXPECT_EQ(resolve(deepspeed + ", fp8opt: {offload: 0}").offload, 0);
  const std::string json = resolve(deepspeed + ", fp8opt: {offload: 0.5}").to_json();
  EXPECT_THAT(json, AllOf(HasSubstr(R"("device": "cpu")"), HasSubstr(R"("ratio": 0.5)"),
                          testing::Not(HasSubstr(R"("offload":)"))));
  EXPECT_EQ(resolve(json).offload, 0.5);
}

}  // namespace
}  // namespace fp8opt::test
