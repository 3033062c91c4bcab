#include "fp8opt/throughput.h"

#include <cmath>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/config/support.h"
#include "tests/support/model.h"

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

class Meter : public testing::Test {
 protected:
  ThroughputMeter make(MeterOptions options) {
    options.clock = [this] { return now_; };
    return ThroughputMeter(options);
  }

  Throughput step(ThroughputMeter& meter, double seconds, const StepWork& work) {
    now_ += seconds;
    return meter.step(work).value_or(Throughput{});
  }

  double now_ = 100;
};

TEST_F(Meter, HalfOfAnH100sDensePeakIsHalf) {
  ThroughputMeter meter =
      make({.every = 1, .peak_flops = Gpu::named("NVIDIA H100 80GB HBM3").value_or(Gpu{}).peak(DType::bf16)});
  EXPECT_NEAR(step(meter, 1, {0, 494.7e12}).mfu.value_or(0), 0.5, 1e-4);
}

TEST_F(Meter, ReportsEveryNStepsAndSkipsPauses) {
  std::vector<std::int64_t> reported;
  ThroughputMeter meter = make(
      {.every = 2, .peak_flops = 100, .callback = [&](const Throughput& t) { reported.push_back(t.step); }});
  const StepWork work{10, 60, 20};
  EXPECT_EQ(step(meter, 1, work).steps, 0);
  meter.pause();
  now_ += 1000;
  EXPECT_THROW(meter.step(work), ArgumentError);
  meter.resume();
  const Throughput first = step(meter, 3, work);
  EXPECT_EQ(first.seconds, 4);
  EXPECT_EQ(first.steps_per_second, 0.5);
  EXPECT_EQ(first.tokens_per_second, 5);
  EXPECT_EQ(first.mfu, 0.3);
  EXPECT_EQ(first.hfu, 0.4);

  step(meter, 2, work);
  EXPECT_EQ(meter.flush().value_or(Throughput{}).flops_per_second, 30);
  EXPECT_FALSE(meter.flush());
  EXPECT_THAT(reported, testing::ElementsAre(2, 3));
}

TEST_F(Meter, AnUnknownPeakOrAStoppedClockIsNoFailure) {
  ThroughputMeter meter = make({.every = 1});
  const Throughput unknown = step(meter, 2, {8, 1e9});
  EXPECT_EQ(unknown.tokens_per_second, 4);
  EXPECT_FALSE(unknown.mfu);
  EXPECT_EQ(step(meter, 0, {8, 1e9}).tokens_per_second, 0);
}

TEST_F(Meter, AppendsJsonLines) {
  const ScratchFile file("{}\n");
  ThroughputMeter meter = make({.every = 1, .jsonl_path = file.path()});
  step(meter, 0.5, {8, 3});
  EXPECT_EQ(read_file(file.path()),
            "{}\n"
            R"({"kind": "throughput", "step": 1, "steps": 1, "seconds": 0.5, "steps_per_second": 2, )"
            R"("tokens_per_second": 16, "flops_per_second": 6, "mfu": null, "hfu": null})"
            "\n");
}

TEST_F(Meter, PassesOnEachOfTheOptimizersStepsOnce) {
  Model model{{.name = "a \"b\"", .initial = {1}}};
  FP8Optimizer optimizer = model.optimizer(sgd(0.5));
  const ScratchFile file("");
  ThroughputMeter meter = make({.every = 3, .jsonl_path = file.path()});
  for (const float gradient : {3.0F, INFINITY}) {
    model[0].grad.write({gradient});
    optimizer.step();
    meter.step({}, &optimizer);
  }
  EXPECT_EQ(meter.step({}, &optimizer).value_or(Throughput{}).reports.size(), 2);
  meter.step({}, &optimizer);
  EXPECT_TRUE(meter.flush(&optimizer).value_or(Throughput{}).reports.empty());

  const std::string lines = read_file(file.path());
  EXPECT_THAT(lines,
              testing::StartsWith(R"({"kind": "step", "step": 1, "skipped": false, "grad_norm": 3, )"));
  EXPECT_THAT(lines, HasSubstr(R"("step": 2, "skipped": true, "grad_norm": null, )"));
  EXPECT_THAT(lines, HasSubstr(R"("skip_reason": "overflow", "overflow_parameter": "a \"b\"", )"));
}

TEST_F(Meter, WritesTheLossAndTheLargestNormsOfTensors) {
  const auto line_for = [&](int tensors) {
    std::vector<TensorSpec> specs;
    for (int index = 1; index <= tensors; ++index) specs.push_back({"w." + std::to_string(index), {0}});
    Model model(specs);
    for (int index = 1; index <= tensors; ++index) model[index - 1].grad.write({static_cast<float>(-index)});
    FP8Optimizer optimizer = model.optimizer({.tensor_norm_history = 1});
    optimizer.report_loss(2.5F);
    optimizer.step();
    const ScratchFile file("");
    make({.every = 1, .jsonl_path = file.path()}).step({}, &optimizer);
    return read_file(file.path());
  };
  EXPECT_THAT(line_for(2), HasSubstr(R"("loss": 2.5, "tensor_norms": {"w.1": 1, "w.2": 2}})"));
  const std::string many = line_for(1030);
  EXPECT_THAT(many, HasSubstr(R"("tensor_norms": {"w.1030": 1030, )"));
  EXPECT_THAT(many, HasSubstr(R"("w.7": 7}, "tensor_norms_left_out": 6})"));
}

TEST_F(Meter, WritesWhereTheTensorBoardSectionSays) {
  const auto step_with = [&](const std::string& section) {
    Model model{{.name = "w", .initial = {1}}};
    FP8Optimizer optimizer = model.optimizer(Config::from_json(R"({"tensorboard": )" + section + "}"));
    optimizer.step();
    make({.every = 1}).step({}, &optimizer);
    return optimizer.config().metrics_folder;
  };
  const Scratch scratch;
  const std::string logs = scratch / "logs";
  EXPECT_EQ(step_with(R"({"enabled": false, "output_path": ")" + logs + R"("})"), "");
  EXPECT_EQ(step_with(R"({"enabled": true, "output_path": ")" + logs + R"("})"), logs + "/DeepSpeedJobName");
  EXPECT_THAT(read_file(logs + "/DeepSpeedJobName/metrics.jsonl"),
              testing::StartsWith(R"({"kind": "step", "step": 1, )"));
  // A folder that cannot be made does not end the run.
  EXPECT_EQ(step_with(R"({"enabled": true, "output_path": "/dev/null/", "job_name": "a"})"), "/dev/null/a");
}

TEST_F(Meter, AFullDiskDoesNotEndTheRun) {
  ThroughputMeter meter = make({.every = 1, .jsonl_path = "/dev/full"});
  step(meter, 1, {});
  EXPECT_EQ(step(meter, 1, {}).step, 2);
}

TEST_F(Meter, RefusesBadInput) {
  EXPECT_THAT(error_of<ArgumentError>([&] { make({.every = 0}); }), HasSubstr("every is 0"));
  EXPECT_THAT(error_of<ArgumentError>([&] { make({.peak_flops = NAN}); }), HasSubstr("peak_flops is nan"));
  EXPECT_THAT(error_of<ArgumentError>([&] { make({}).step({-1}); }), HasSubstr("-1 tokens"));
  EXPECT_THAT(error_of<IoError>([&] { make({.jsonl_path = "/no/such/file"}); }),
              HasSubstr("'/no/such/file'"));
}

}  // namespace
}  // namespace fp8opt::test
