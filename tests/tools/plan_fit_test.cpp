// Whether fp8opt plan finds that a run fits, and what it advises.
#include <fmt/format.h>

#include <map>

#include "base/spelling.h"
#include "base/text.h"
#include "fp8opt/fp8opt.h"
#include "tests/support/products.h"
#include "tests/tools/run_json.h"
#include "tests/tools/sparse_model.h"
#include "tools/cli/plan/gpu_memory.h"

namespace fp8opt::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

// 2^30 bf16 weights, so that a byte for each is a GiB. With AdamW the states take 12 (fp32), 7 + 3/128 (fp8),
// 4 + 2/128 (lean), 3 + 2/128 (compact) and 2 + 2/128 (minimal).
class PlanOfAGibiweight : public testing::Test {
 protected:
  using Flags = std::map<std::string, std::string>;
  static constexpr std::int64_t kGibibyte = std::int64_t{1} << 30;

  PlanOfAGibiweight() {
    std::vector<detail::SafetensorsEntry> entries;
    entries.reserve(64);
    for (int i = 0; i < 64; ++i) entries.push_back({fmt::format("h.{}.w", i), "BF16", {4096, 4096}});
    write_sparse_safetensors(scratch / "model.safetensors", entries);
  }

  std::vector<std::string> command(Flags flags) const {
    flags.insert({{"--recipe", "bf16_mixed"}, {"--state", "fp32"}});
    std::vector<std::string> words{"plan", scratch / ""};
    for (const auto& [flag, value] : flags) words.insert(words.end(), {flag, value});
    return words;
  }

  // Each is also given back to the command, which has to find that it fits.
  std::vector<std::string> remedies(const Flags& flags) const {
    const Json report = run_json(command(flags));
    std::vector<std::string> all;
    for (const Json& remedy : report.at("remedies")) {
      const detail::Words words = detail::split(all.emplace_back(remedy["options"]), " ");
      Flags changed = flags;
      for (std::size_t i = 0; i < words.size(); i += 2) changed[std::string(words[i])] = words.at(i + 1);
      const Json again = run_json(command(changed));
      EXPECT_EQ(again["fits"], true) << all.back();
      EXPECT_EQ(again["needed"], remedy["needed"]) << all.back();
    }
    return all;
  }

  Scratch scratch;
};

TEST_F(PlanOfAGibiweight, SaysFirstWhetherItFits) {
  const auto text = [&](const Flags& flags) { return run_cli(command(flags)).out; };
  EXPECT_THAT(text({{"--gpu", "A100-SXM4-40GB"}}),
              StartsWith("The run fits the A100 SXM. With the fp32 state a rank needs 16.00 GiB of its 40.00 "
                         "GiB, which leaves 24.00 GiB for activations."));
  EXPECT_THAT(text({{"--gpu-memory", "15"}}), StartsWith("The run does not fit"));
  EXPECT_THAT(text({{"--gpu-memory", "17"}}),
              HasSubstr("only 1.00 GiB for activations, where --activations asks for 1.70 GiB"));
  EXPECT_THAT(text({}), HasSubstr("Give --gpu or --gpu-memory"));

  const Json exact = run_json(command({{"--gpu", "Own"}, {"--gpu-memory", "17"}, {"--activations", "1"}}));
  EXPECT_EQ(exact["fits"], true);
  EXPECT_EQ(exact["left"], kGibibyte);
  EXPECT_EQ(exact["remedies"], Json::array());
  EXPECT_TRUE(run_json(command({})).at("fits").is_null());
  expect_error(command({{"--gpu-memory", "24GB"}}), 2, "--gpu-memory is '24GB'");
  expect_error(command({{"--activations", "nan"}}), 2, "--activations is 'nan'");
}

// 7.5 GiB are free, of which weights and borrowed gradients take 4. The largest gradient is 1/32 GiB.
TEST_F(PlanOfAGibiweight, AdvisesTheLeastDrasticChangeFirst) {
  EXPECT_THAT(remedies({{"--gpu-memory", "8.5"}, {"--activations", "1"}}),
              ElementsAre("--state compact", "--state lean --gradients held --held-dtype e4m3",
                          "--offload 0.8", "--state lean --gradients released", "--state minimal",
                          "--ranks 4", "--ranks 2 --zero-stage 2 --state fp8 --gradients held"));
  EXPECT_EQ(
      remedies({{"--gpu-memory", "8.5"}, {"--activations", "1"}, {"--ranks", "4"}, {"--zero-stage", "0"}})
          .at(0),
      "--zero-stage 1");
  EXPECT_EQ(remedies({{"--gpu-memory", "6"}, {"--activations", "0"}, {"--ranks", "4"}}).at(0),
            "--zero-stage 2 --gradients held");
}

// The weights alone take 2 GiB, and a half of everything takes over 3.5.
TEST_F(PlanOfAGibiweight, SplitsAModelWhoseWeightsDoNotFit) {
  EXPECT_THAT(remedies({{"--gpu-memory", "1.9"}, {"--activations", "0"}}),
              ElementsAre("--ranks 4 --model-parallel 4 --state compact"));
  EXPECT_THAT(remedies({{"--gpu-memory", "1"}, {"--activations", "1"}}), ElementsAre());
}

TEST_F(PlanOfAGibiweight, AdvisesNothingThatTheLibraryWouldRefuse) {
  const auto with_file = [&](const std::string& text, Flags flags = {}) {
    write_file(scratch / "ds.json", text);
    flags.insert({{"--config", scratch / "ds.json"}, {"--gpu-memory", "7.5"}, {"--activations", "0"}});
    return remedies(flags);
  };
  EXPECT_THAT(with_file("{}"),
              testing::Contains("--state lean --gradients released --set gradient_clipping=0"));
  EXPECT_THAT(with_file("gradient_accumulation_steps: 32"),
              testing::AllOf(Each(Not(HasSubstr("released"))), Each(Not(HasSubstr("e4m3")))));
  EXPECT_THAT(with_file("{}", {{"--ranks", "2"}}), Each(Not(HasSubstr("released"))));
  EXPECT_THAT(with_file("train_batch_size: 3"), Each(Not(HasSubstr("--ranks 2 --zero"))));
  EXPECT_THAT(with_file("{}", {{"--recipe", "bf16_with_mxfp8_mixed"}}), Each(Not(HasSubstr("minimal"))));
  const Json refused =
      run_json(command({{"--recipe", "bf16_with_mxfp8_mixed"}, {"--state", "minimal"}, {"--gpu", "b200"}}));
  EXPECT_EQ(refused["fits"], false);
  EXPECT_EQ(refused["remedies"].at(0)["options"], "--state fp8");
}

TEST_F(PlanOfAGibiweight, ListsOnlyGroupsThatHaveTensors) {
  const Json groups = run_json(command({{"--optimizer", "muon"}}))["groups"];
  ASSERT_EQ(groups.size(), 1U);
  EXPECT_EQ(groups[0]["optimizer"], "muon");
}

// A square matrix is staged in fp32, and iterated in six bf16 matrices. A GPU's batch has 2^23 elements.
TEST_F(PlanOfAGibiweight, CountsMuonsScratch) {
  const Json report = run_json(command({{"--optimizer", "muon"}}));
  EXPECT_EQ(report["muon_scratch"], 16 << 24);
  EXPECT_EQ(report["needed"], 12 * kGibibyte + (16 << 24));

  write_sparse_safetensors(scratch / "model.safetensors", {{"stack", "BF16", {64, 1024, 1024}}});
  EXPECT_EQ(run_json(command({{"--optimizer", "muon"}}))["muon_scratch"], 16 << 23);

  write_sparse_safetensors(scratch / "model.safetensors", {{"w", "F32", {96, 32}}});
  std::vector<float> weight(std::size_t{96} * 32);
  Config config;
  config.optimizer.type = OptimizerType::muon;
  const FP8Optimizer optimizer({{"w", {96, 32}, {weight.data(), DType::f32}}}, config,
                               with_products({}, true));
  const double planned = run_json(command({{"--optimizer", "muon"}}))["muon_scratch"];
  EXPECT_THAT(optimizer.summary(), testing::ContainsRegex("scratch:? +" + detail::bytes_text(planned)));
}

TEST(GpuMemory, IsKnownForEveryBuiltInGpuAndFollowsTheName) {
  for (const Gpu& gpu : Gpu::built_in()) EXPECT_TRUE(cli::memory_of_gpu(gpu.name)) << gpu.name;
  EXPECT_EQ(cli::memory_of_gpu("Tesla V100-SXM2-16GB"), std::int64_t{16} << 30);
  EXPECT_EQ(cli::memory_of_gpu("a100 40 GB"), std::int64_t{40} << 30);
  EXPECT_EQ(cli::memory_of_gpu("NVIDIA H100 80GB HBM3"), std::int64_t{81559} << 20);
  EXPECT_EQ(cli::memory_of_gpu("H200 NVL"), std::nullopt);
}

}  // namespace
}  // namespace fp8opt::test
