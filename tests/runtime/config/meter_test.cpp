// ThroughputMeter, and the file of metrics that it writes.
#include <cmath>

#include "fp8opt/throughput.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/config/support.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using testing::HasSubstr;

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

TEST_F(Meter, StartsANewLineAfterOneThatWasCutShort) {
  const Scratch scratch;
  write_file(scratch / "metrics.jsonl", R"({"kind": "st)");
  ThroughputMeter meter = make({.every = 1, .jsonl_path = scratch / "metrics.jsonl"});
  step(meter, 1, {});
  EXPECT_THAT(read_file(scratch / "metrics.jsonl"), testing::StartsWith("{\"kind\": \"st\n{\"kind\""));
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
