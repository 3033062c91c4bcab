// fp8opt config, recipes and plan.
#include <cstring>
#include <deque>

#include "fp8opt/fp8opt.h"
#include "fp8opt/scaling_tensor.h"
#include "optimizer/state_layout.h"
#include "runtime/config/conversions.h"
#include "runtime/config/document/hjson.h"
#include "tests/runtime/config/support.h"
#include "tests/support/data.h"
#include "tests/support/products.h"
#include "tests/tools/run_cli.h"
#include "tools/cli/plan/model_description.h"

namespace fp8opt::test {
namespace {

using detail::Value;
using testing::ContainsRegex;
using testing::HasSubstr;

Value json_of(std::vector<std::string> arguments) {
  arguments.emplace_back("--json");
  const CliResult result = run_cli(arguments);
  EXPECT_EQ(result.status, 0) << result.err;
  return detail::parse_document(result.out);
}

const Value& member(const Value& object, std::string_view key) {
  const Value* value = object.find(key);
  if (value == nullptr) throw std::runtime_error("no member " + std::string(key));
  return *value;
}

std::int64_t integer(const Value& object, std::string_view key) {
  return std::stoll(member(object, key).text);
}

void expect_failure(const std::vector<std::string>& arguments, int status, const std::string& message) {
  const CliResult result = run_cli(arguments);
  EXPECT_EQ(result.status, status) << message;
  EXPECT_THAT(result.err, HasSubstr(message));
}

TEST(ConfigCommand, ShowsValuesOriginsAndNotices) {
  const ScratchFile file("train_batch_size: 8\noptimizer: {type: 'Lion', params: {lr: 'auto'}}");
  const CliResult result =
      run_cli({"config", file.path(), "--set", "optimizer.params.lr=3e-4", "--set",
               "optimizer.params.betas=[0.5, 0.6]", "--ranks", "4", "--recipe", "fp16_mixed"});
  EXPECT_EQ(result.status, 0);
  EXPECT_THAT(result.out, ContainsRegex("optimizer.type +lion +optimizer.type, line 2"));
  EXPECT_THAT(result.out, ContainsRegex("optimizer.lr +0.0003 +optimizer.params.lr, set by the caller"));
  EXPECT_THAT(result.out, ContainsRegex("optimizer.beta2 +0.6 "));
  EXPECT_THAT(result.out, ContainsRegex("batch.micro +2 +derived for 4 data-parallel ranks"));
  EXPECT_THAT(result.out, ContainsRegex("loss_scale.initial +4294967296 +recipe fp16_mixed"));
  EXPECT_THAT(result.out, HasSubstr("notice: gradient_clipping is absent"));

  const Value json = json_of({"config", file.path(), "--set", "optimizer.params.lr=2"});
  EXPECT_EQ(member(json, "notices").items.size(), 1);
  EXPECT_EQ(resolve(detail::json_text(member(json, "config"))).optimizer.lr, 2);
}

TEST(ConfigCommand, GivesALongValueBelowTheTable) {
  const ScratchFile file("optimizer: {type: 'Muon'}");
  const std::string text = run_cli({"config", file.path()}).out;
  EXPECT_THAT(text, ContainsRegex("muon.adamw_lr +0.0003 +DeepSpeed's default"));
  EXPECT_THAT(text, ContainsRegex("muon.adamw_patterns +.below. +default"));
  EXPECT_THAT(text, HasSubstr(R"(muon.adamw_patterns is ["*[eE]mbed*", )"));
}

TEST(ConfigCommand, TellsABadFileFromABadCall) {
  const ScratchFile file("gradient_clipping: auto");
  expect_failure({"config", file.path()}, 1, "needs a value for gradient_clipping");
  expect_failure({"config", file.path(), "--set", "gradient_clipping"}, 2, "KEY=VALUE");
  expect_failure({"config", file.path() + ".absent"}, 2, "No such file");
}

TEST(RecipesCommand, ListsAndExplains) {
  EXPECT_EQ(member(json_of({"recipes"}), "recipes").items.size(), 13);
  const std::string text = run_cli({"recipes", "fp16-with-fp8-delayed-scaling-mixed"}).out;
  EXPECT_THAT(text, ContainsRegex("gradients +e5m2 delayed"));
  EXPECT_THAT(text, ContainsRegex("fp8_amax_compute_algo +max"));
  expect_failure({"recipes", "bf16_mixd"}, 1, "did you mean 'bf16_mixed'?");
}

// tools/dev/record_model_sizes.py makes the file.
TEST(PlanCommand, CountsParametersAsTransformersDoes) {
  const Value recorded = detail::parse_document(read_file(data_path("config/model_sizes.json")));
  ASSERT_EQ(member(recorded, "models").items.size(), 12);
  for (const Value& model : member(recorded, "models").items) {
    const std::string description = detail::json_text(member(model, "config"));
    const ScratchFile file(description);
    EXPECT_EQ(integer(json_of({"plan", file.path()}), "parameters"), integer(model, "parameters"))
        << description;
  }
}

TEST(PlanCommand, Gpt2) {
  const ScratchFile file(R"({"model_type": "gpt2", "n_inner": null})");
  const Value plan = json_of({"plan", file.path(), "--gpu", "l40s", "--ranks", "8", "--batch", "16"});
  constexpr std::int64_t kParameters = 124'439'808;
  EXPECT_EQ(integer(plan, "parameters"), kParameters);
  EXPECT_EQ(integer(plan, "tensor_count"), 148);
  EXPECT_EQ(integer(plan, "low_precision_parameters"), (12 - 2) * 12 * 768 * 768);
  EXPECT_EQ(integer(member(plan, "memory").items.at(0), "total"), 4 * kParameters + 12 * kParameters / 8);
  const double per_token = 6.0 * (12 * (12 * 768 * 768 + 2 * 768 * 1024) + 768 * 50257);
  EXPECT_EQ(std::stod(member(plan, "flops_per_step").text), 16 * 1024 * per_token);
}

// The model's weights in the formats that the recipe asks for, all zero.
class AllocatedModel {
 public:
  AllocatedModel(const cli::ModelDescription& model, const Recipe& recipe) {
    const LayerPolicy policy{recipe, model.layers};
    for (const cli::WeightDescription& weight : model.weights) {
      const TensorFormat format = policy.choose(weight.name, weight.shape).stored;
      for (std::int64_t copy = 0; copy < weight.copies; ++copy) add(weight, format, copy);
    }
  }

  std::vector<Parameter> parameters;
  std::int64_t weight_bytes = 0;

 private:
  void add(const cli::WeightDescription& weight, const TensorFormat& format, std::int64_t copy) {
    Parameter& parameter =
        parameters.emplace_back(Parameter{weight.name + std::to_string(copy), weight.shape});
    if (detail::format_of(format.dtype).bits == 16) {
      parameter.weight = {wide_.emplace_back(weight.size()).data(), format.dtype};
      weight_bytes += 2 * weight.size();
      return;
    }
    const ScalingTensor& tensor = narrow_.emplace_back(weight.shape, format.dtype, format.scaling);
    parameter.weight = tensor.view();
    const std::size_t tensor_scale_bytes = tensor.view().scale_inv != nullptr ? sizeof(float) : 0;
    weight_bytes +=
        static_cast<std::int64_t>(tensor.code_bytes() + tensor.block_scale_bytes() + tensor_scale_bytes);
  }

  std::deque<std::vector<std::uint16_t>> wide_;
  std::deque<ScalingTensor> narrow_;
};

constexpr const char* kSmallMoe = R"({"model_type": "qwen2_moe", "num_hidden_layers": 3, "hidden_size": 80,
    "intermediate_size": 208, "num_attention_heads": 5, "num_key_value_heads": 1, "vocab_size": 101,
    "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 144,
    "shared_expert_intermediate_size": 48, "mlp_only_layers": [0]})";

TEST(PlanCommand, BytesAreWhatTheOptimizerAllocates) {
  const ScratchFile file(kSmallMoe);
  const cli::ModelDescription description = cli::read_model_description(file.path());
  for (const Recipe& recipe : Recipe::built_in()) {
    const Value plan = json_of({"plan", file.path(), "--recipe", recipe.name});
    const AllocatedModel model(description, recipe);
    Config config;
    config.set_recipe(recipe);
    const std::vector<Value>& rows = member(plan, "memory").items;
    std::size_t next = 1;
    for (const std::string_view state : {"fp32", "fp8", "lean", "minimal", "compact"}) {
      SCOPED_TRACE(fmt::format("{}, state {}", recipe.name, state));
      config.state = detail::kStateNames.find(state).value();
      if (member(rows.at(next), "state").text != state) {
        EXPECT_THROW(FP8Optimizer(model.parameters, config), ArgumentError);
        continue;
      }
      const Value& row = rows[next++];
      const FP8Optimizer optimizer(model.parameters, config);
      EXPECT_EQ(integer(row, "optimizer_state"), optimizer.state_bytes());
      EXPECT_EQ(integer(row, "weights"), model.weight_bytes);
    }
  }
}

TEST(PlanCommand, CountsEachTensorWithItsGroupAndTheAverage) {
  const ScratchFile file(kSmallMoe);
  const ScratchFile settings(R"(optimizer: {type: "Muon"}, fp8opt: {recipe: "bf16_mixed", weight_average: 0.9,
      groups: [{name: "experts", patterns: ["*.experts.*"], state: "lean", optimizer: {type: "lion"}}]})");
  const Value plan = json_of({"plan", file.path(), "--config", settings.path()});
  Config config = ResolvedConfig::from_file(settings.path()).config;
  const AllocatedModel model(cli::read_model_description(file.path()), config.recipe);
  for (std::size_t row = 1; row <= detail::kStateNames.names.size(); ++row) {
    const Value& memory = member(plan, "memory").items.at(row);
    config.state = detail::kStateNames.find(member(memory, "state").text).value();
    const FP8Optimizer optimizer(model.parameters, config, with_products());
    EXPECT_EQ(integer(memory, "optimizer_state"), optimizer.state_bytes()) << row;
  }
  // Two layers have three experts of three matrices each.
  const Value& experts = member(plan, "groups").items.at(1);
  EXPECT_EQ(member(experts, "optimizer").text, "lion");
  EXPECT_EQ(integer(experts, "parameters"), 18 * 80 * 144);
}

// GPT-2's twelve layers have four matrices each, of 12 x 768 x 768 weights in all.
TEST(PlanCommand, MuonLeavesEmbeddingsAndVectorsToAdamW) {
  const ScratchFile file(R"({"model_type": "gpt2"})");
  const Value groups = member(json_of({"plan", file.path(), "--optimizer", "muon"}), "groups");
  ASSERT_EQ(groups.items.size(), 2);
  EXPECT_EQ(integer(groups.items[0], "parameters"), 12 * 12 * 768 * 768);
  EXPECT_EQ(member(groups.items[1], "optimizer").text, "adamw");
}

TEST(PlanCommand, GradientBytesAreWhatTheOptimizerHolds) {
  const ScratchFile file(kSmallMoe);
  Config config{.state = StatePrecision::compact};
  config.set_recipe(Recipe::named("bf16_mixed"));
  const AllocatedModel model(cli::read_model_description(file.path()), config.recipe);
  for (const GradientMode mode : {GradientMode::held, GradientMode::released}) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
      config.gradients = mode;
      config.held_dtype = dtype;
      const FP8Optimizer optimizer(model.parameters, config);
      const ScratchFile settings(config.to_json());
      const Value from_file = json_of({"plan", file.path(), "--config", settings.path()});
      const Value from_flags = json_of({"plan", file.path(), "--recipe", "bf16_mixed", "--gradients",
                                        std::string(detail::kGradientModeNames.name(mode)), "--held-dtype",
                                        std::string(detail::name_of(dtype))});
      for (const Value* plan : {&from_file, &from_flags}) {
        const Value& compact = member(*plan, "memory").items.back();
        EXPECT_EQ(integer(compact, "gradients"), optimizer.gradient_bytes());
        EXPECT_EQ(integer(compact, "optimizer_state"), optimizer.state_bytes());
        EXPECT_EQ(integer(compact, "total"),
                  model.weight_bytes + optimizer.gradient_bytes() + optimizer.state_bytes());
      }
    }
  }
}

// Each tensor of GPT-2 is whole blocks of 128.
class PlanOfGpt2 : public testing::Test {
 protected:
  static constexpr std::int64_t kParameters = 124'439'808;

  std::vector<std::string> command(std::vector<std::string> options) const {
    options.insert(options.begin(), {"plan", file_.path()});
    return options;
  }
  Value fp32_row(const std::vector<std::string>& options) const {
    return member(json_of(command(options)), "memory").items.at(1);
  }

  ScratchFile file_{R"({"model_type": "gpt2"})"};
};

TEST_F(PlanOfGpt2, HeldGradientsAreShardedUnlessARankAddsUpWholeOnes) {
  const auto held = [&](const char* stage, const std::string& micro_batches,
                        const char* model_parallel = "1") {
    return integer(fp32_row({"--gradients", "held", "--held-dtype", "e4m3", "--ranks", "6",
                             "--model-parallel", model_parallel, "--zero-stage", stage, "--set",
                             "gradient_accumulation_steps=" + micro_batches}),
                   "gradients");
  };
  constexpr std::int64_t kWhole = kParameters + kParameters / 128;
  EXPECT_EQ(held("0", "1"), kWhole);
  EXPECT_EQ(held("1", "1"), kWhole / 6);
  EXPECT_EQ(held("1", "4"), kWhole);
  EXPECT_EQ(held("1", "4", "2"), kWhole / 2);
  EXPECT_EQ(held("2", "4"), kWhole / 6);
  EXPECT_EQ(integer(fp32_row({"--ranks", "6", "--zero-stage", "2"}), "gradients"), 2 * kParameters);
}

TEST_F(PlanOfGpt2, ReleasedGradientsLeaveOnlyTheLargestOne) {
  const Value plan = json_of(command({"--gradients", "released"}));
  EXPECT_EQ(integer(member(plan, "memory").items.at(0), "gradients"), 2 * kParameters);
  EXPECT_EQ(integer(member(plan, "memory").items.at(1), "gradients"), 0);
  EXPECT_EQ(integer(plan, "largest_gradient"), 2 * 50257 * 768);
  EXPECT_THAT(run_cli(command({"--gradients", "released"})).out,
              HasSubstr("its largest gradient, 73.62 MiB"));
  expect_failure(command({"--gradients", "released", "--ranks", "2"}), 1, "--zero-stage 0");
  expect_failure(command({"--gradients", "kept"}), 2, "--gradients");
}

TEST_F(PlanOfGpt2, OffloadMovesItsShareOfTheStateToTheHost) {
  const ScratchFile settings(R"({"bf16": {"enabled": true},
      "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "ratio": 0.25}}})");
  const Value row = fp32_row({"--config", settings.path(), "--ranks", "2"});
  constexpr std::int64_t kState = 12 * kParameters / 2;
  EXPECT_EQ(integer(row, "host_state"), kState / 4);
  EXPECT_EQ(integer(row, "optimizer_state"), kState * 3 / 4);
  EXPECT_EQ(integer(row, "total"), 4 * kParameters + kState * 3 / 4);
  EXPECT_EQ(integer(fp32_row({"--config", settings.path(), "--offload", "0"}), "host_state"), 0);
  EXPECT_EQ(integer(fp32_row({"--offload", "1"}), "optimizer_state"), 0);
  EXPECT_THAT(run_cli(command({"--offload", "1"})).out, HasSubstr("host state"));
  EXPECT_THAT(run_cli(command({})).out, testing::Not(HasSubstr("host state")));
  expect_failure(command({"--offload", "2"}), 1, "from 0 to 1");
}

// What follows the header of the checkpoint's one safetensors file.
std::int64_t data_bytes(const std::string& checkpoint) {
  const std::string file = read_file(checkpoint + "/fp8opt-000001-rank00000.safetensors");
  std::int64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  return std::ssize(file) - 8 - header_bytes;
}

TEST(PlanCommand, TheCheckpointsSizeIsWhatASaveWrites) {
  const ScratchFile file(kSmallMoe);
  Config config;
  config.set_recipe(Recipe::named("bf16_with_fp8_current_scaling_mixed"));
  const Value plan = json_of({"plan", file.path(), "--recipe", config.recipe.name});
  const AllocatedModel model(cli::read_model_description(file.path()), config.recipe);
  for (std::size_t state = 0; state < 5; ++state) {
    config.state = static_cast<StatePrecision>(state);
    const Scratch folder;
    FP8Optimizer(model.parameters, config).save(folder / "last");
    EXPECT_EQ(integer(member(plan, "memory").items.at(1 + state), "checkpoint"), data_bytes(folder / "last"));
  }
}

TEST(PlanCommand, RefusesWhatItCannotPlan) {
  const ScratchFile file(kSmallMoe);
  expect_failure({"plan", file.path(), "--gpu", "RTX A1000"}, 1, "unknown GPU 'RTX A1000'");
  expect_failure({"plan", file.path(), "--gpu", "h100", "--recipe", "bf16_with_nvfp4_mixed"}, 1,
                 "cannot multiply matrices in e2m1");
  expect_failure({"plan", file.path(), "--gpu", "h100", "--recipe", "bf16_with_mxfp8_mixed"}, 1,
                 "e4m3 mxfp8");
  expect_failure({"plan", file.path(), "--ranks", "0"}, 2, "--ranks is 0");
  expect_failure({"plan", file.path(), "--ranks", "6", "--model-parallel", "4"}, 2, "a multiple of");
  const std::vector<std::pair<std::string, std::string>> descriptions{
      {"model_type: 'bert'", "must be one of gpt2, llama"},
      {"model_type: 'llama'", "hidden_size is missing"},
      {"model_type: 'gpt2', n_layer: 1e9", "n_layer is 1e9"},
      {"model_type: 'gpt2', n_head: 7", "not a multiple of the 7 heads"},
      {"model_type: 'gpt2', n_head: 1, n_embd: 16777216", "over 1e+15 parameters"},
  };
  for (const auto& [text, message] : descriptions)
    expect_failure({"plan", ScratchFile(text).path()}, 1, message);
}

}  // namespace
}  // namespace fp8opt::test
