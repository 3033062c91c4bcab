// What fp8opt plan makes of a model's safetensors headers.
#include <fmt/format.h>

#include "tests/support/data.h"
#include "tests/tools/run_json.h"
#include "tests/tools/sparse_model.h"

namespace fp8opt::test {
namespace {

using testing::Contains;
using testing::HasSubstr;

class PlanFromHeaders : public testing::Test {
 protected:
  using Entries = std::vector<detail::SafetensorsEntry>;

  // tools/dev/record_saved_models.py makes the file.
  static Json recorded() { return Json::parse(read_file(data_path("config/saved_models.json"))); }

  static Entries entries_of(const Json& model) {
    Entries entries;
    for (const auto& [name, shape] : model["shapes"].items())
      entries.push_back({name, "BF16", shape.get<std::vector<std::int64_t>>()});
    return entries;
  }

  Json plan(const Entries& entries, const Json& config = Json::object(), int status = 0) const {
    write_sparse_safetensors(scratch / "model.safetensors", entries);
    write_file(scratch / "config.json", config.dump(2));
    return run_json({"plan", scratch / "", "--sequence", recorded()["sequence"].dump()}, status);
  }

  static std::vector<std::string> notices_of(const Json& report) { return report["notices"]; }

  Scratch scratch;
};

TEST_F(PlanFromHeaders, CountsAsTransformersAndPyTorchDo) {
  const Json models = recorded()["models"];
  ASSERT_EQ(models.size(), 7U);
  for (const Json& model : models) {
    SCOPED_TRACE(model["config"]["model_type"]);
    const Json report = plan(entries_of(model), model["config"]);
    EXPECT_EQ(report["model"], model["config"]["model_type"]);
    EXPECT_EQ(report["parameters"], model["parameters"]);
    EXPECT_EQ(report["flops_per_step"], 3 * model["forward_flops"].get<double>());
  }
}

TEST_F(PlanFromHeaders, TakesACountWithADecimalPoint) {
  Json model = recorded()["models"][1];
  model["config"]["hidden_size"] = 48.0;
  EXPECT_EQ(plan(entries_of(model), model["config"])["flops_per_step"],
            3 * model["forward_flops"].get<double>());
}

TEST_F(PlanFromHeaders, GivesNoFlopsWhereItCannotBeSure) {
  const Json model = recorded()["models"][1];
  const auto expect_unknown = [&](const Entries& more, const Json& changes, const std::string& cause) {
    Entries entries = entries_of(model);
    entries.insert(entries.end(), more.begin(), more.end());
    Json config = model["config"];
    config.merge_patch(changes);
    const Json report = plan(entries, config);
    EXPECT_TRUE(report.at("flops_per_step").is_null()) << cause;
    EXPECT_THAT(notices_of(report), Contains(HasSubstr(cause)));
  };
  const Json same = Json::object();
  expect_unknown({{"model.layers.0.mamba.in_proj.weight", "BF16", {96, 48}}}, same, "mamba.in_proj");
  expect_unknown({{"pooler.dense.weight", "BF16", {48, 48}}}, same, "pooler");
  expect_unknown({{"model.layers.1.mlp.extra.weight", "BF16", {96, 48}}}, same, "layer 1 has no MLP like");
  expect_unknown({}, {{"layer_types", {"full_attention", "linear_attention"}}}, "linear_attention");
  expect_unknown({}, {{"num_hidden_layers", 3}}, "the config's layers");
  expect_unknown({}, {{"num_experts_per_tok", "some"}}, "num_experts_per_tok");
  expect_unknown({}, {{"is_encoder_decoder", true}}, "an encoder");
}

TEST_F(PlanFromHeaders, CountsTheValuesOfQuantizedWeightsAndNotTheirScales) {
  const auto parameters = [&](const Entries& entries) { return plan(entries)["parameters"]; };
  EXPECT_EQ(parameters({{"up.weight", "F8_E4M3", {256, 128}},
                        {"up.weight_scale_inv", "F32", {2, 1}},
                        {"up.input_scale", "F32", {}},
                        {"norm.scale", "F32", {7}}}),
            256 * 128 + 7);
  EXPECT_EQ(parameters({{"experts.up_blocks", "U8", {4, 48, 3, 16}},
                        {"experts.up_scales", "U8", {4, 48, 3}},
                        {"experts.up_bias", "BF16", {4, 48}}}),
            4 * 48 * 96 + 4 * 48);
  EXPECT_EQ(parameters({{"up.weight", "U8", {16, 32}},
                        {"up.weight_scale", "F8_E4M3", {16, 4}},
                        {"up.weight_scale_2", "F32", {}}}),
            16 * 64);
  EXPECT_EQ(parameters({{"up.weight", "I8", {16, 32}}, {"up.weight_scale", "BF16", {16, 1}}}), 16 * 32);
  EXPECT_THAT(plan({{"up.qweight", "I32", {16, 32}}, {"up.scales", "F16", {1, 32}}}, Json::object(), 1)
                  .value("error", ""),
              HasSubstr("'up.qweight' is I32 [16, 32], which seems to be packed"));
}

TEST_F(PlanFromHeaders, LeavesOutBuffersAndTiedCopies) {
  const Entries entries{{"wte.weight", "F32", {50, 8}},
                        {"lm_head.weight", "F32", {50, 8}},
                        {"h.0.attn.bias", "F32", {1, 1, 64, 64}},
                        {"h.0.attn.masked_bias", "F32", {}},
                        {"h.0.attn.c_proj.bias", "F32", {8}},
                        {"h.1.attn.bias", "U8", {1, 1, 64, 64}},
                        {"position_ids", "I64", {1, 64}},
                        {"rotary.inv_freq", "F32", {4}},
                        {"logit_scale", "F32", {}},
                        {"empty", "F32", {0, 16}}};
  EXPECT_EQ(plan(entries, {{"tie_word_embeddings", false}})["parameters"], 2 * 400 + 8 + 1);
  const Json tied = plan(entries, {{"tie_word_embeddings", true}});
  EXPECT_EQ(tied["parameters"], 400 + 8 + 1);
  EXPECT_THAT(notices_of(tied), Contains("left out as buffers: 'h.0.attn.bias' and 4 more"));
}

// A row of 48 codes has two bytes of scales.
TEST_F(PlanFromHeaders, EachMatrixOfAStackHasItsOwnScales) {
  write_sparse_safetensors(scratch / "stack.safetensors", {{"experts.up", "BF16", {4, 144, 48}}});
  const Json report = run_json({"plan", scratch / "stack.safetensors", "--recipe", "bf16_with_mxfp8_mixed"});
  EXPECT_EQ(report["memory"][1]["weights"], 4 * 144 * (48 + 2));
}

TEST_F(PlanFromHeaders, SaysWhatToFetch) {
  expect_error({"plan", scratch / ""}, 2, "neither a config.json nor");
  write_file(scratch / "config.json", R"({"model_type": "novel"})");
  expect_error({"plan", scratch / "config.json"}, 1, "fetch its safetensors files");
  write_sparse_safetensors(scratch / "model-1-of-2.safetensors", {{"a", "F32", {2}}});
  expect_error({"plan", scratch / "config.json"}, 1, "lacks the shard 'model-2-of-2.safetensors'");
  expect_error({"plan", scratch / "model-1-of-2.safetensors"}, 1, "only one shard");
  write_sparse_safetensors(scratch / "model-2-of-2.safetensors", {{"b", "F32", {3}}});
  EXPECT_EQ(run_json({"plan", scratch / "config.json"})["parameters"], 5);
}

}  // namespace
}  // namespace fp8opt::test
