// fp8opt import, on files that other programs wrote.
#include "tests/tools/run_json.h"
#include "tests/tools/sparse_model.h"

namespace fp8opt::test {
namespace {

class ImportOfForeignFiles : public testing::Test {
 protected:
  std::vector<std::string> command(const std::vector<detail::SafetensorsEntry>& entries,
                                   std::vector<std::string> options = {}) const {
    write_sparse_safetensors(scratch / "in", entries);
    options.insert(options.begin(), {"import", scratch / "in", scratch / "out"});
    return options;
  }

  Scratch scratch;
};

TEST_F(ImportOfForeignFiles, LeavesOutIntegerBuffers) {
  const Json report = run_json(
      command({{"bn.weight", "F32", {4}}, {"bn.num_batches_tracked", "I64", {}}, {"mask", "U8", {4, 4}}}));
  EXPECT_EQ(report["tensor_count"], 1);
  EXPECT_EQ(report["optimizer_state"], false);
  EXPECT_EQ(report["left_out"], Json::parse(R"(["bn.num_batches_tracked", "mask"])"));
  EXPECT_EQ(report["notices"][0], "left out as buffers of integers: 'bn.num_batches_tracked' and 1 more");
}

TEST_F(ImportOfForeignFiles, NeitherTakesCodesForValuesNorDropsThem) {
  expect_error(command({{"up.weight", "F8_E4M3", {4, 4}}, {"up.weight_scale", "F32", {}}}), 1,
               "fp8opt dequantize");
  expect_error(command({{"up.qweight", "I32", {4, 4}}, {"up.bias", "F32", {4}}}), 1, "'up.qweight' is I32");
  expect_error(command({{"mlp.up", "U8", {4, 4}}, {"mlp.up_scale", "F32", {}}}), 1, "'mlp.up' is U8");
  expect_error(command({{"w", "F32", {4}}, {"w/m", "I8", {4}}}), 1, "'w/m' is I8");
  expect_error(command({{"n", "I64", {4}}, {"n/m", "F32", {4}}}, {"--set", "gradient_clipping=0"}), 1,
               "belongs to 'n'");
  expect_error(command({{"n", "I64", {4}}}), 1, "no weights");
  EXPECT_FALSE(std::filesystem::exists(scratch / "out"));
}

TEST_F(ImportOfForeignFiles, SetFillsAnAuto) {
  write_file(scratch / "ds.json", R"({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}})");
  std::vector<std::string> words = command({{"w", "F32", {4}}, {"w/m", "F32", {4}}, {"w/v", "F32", {4}}},
                                           {"--config", scratch / "ds.json", "--step", "3"});
  expect_error(words, 1, "--set KEY=VALUE");
  words.insert(words.end(), {"--set", "optimizer.params.lr=0.25"});
  run_json(words);
  EXPECT_EQ(run_json({"inspect", scratch / "out"})["groups"][0]["lr"], 0.25);
}

}  // namespace
}  // namespace fp8opt::test
