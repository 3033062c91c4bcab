// A model's folder in, and a folder out. tests/python/quantize_test.py loads such folders with transformers.
#include "tests/tools/quantize_fixture.h"

namespace fp8opt::test::weights {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

const std::vector<std::string> kBlockwise{"--recipe", "blockwise"};

FileTensor matrix_of(std::int64_t rows, std::int64_t cols) {
  return f32({rows, cols}, gaussian(rows * cols, 6));
}

class QuantizeFolder : public Quantize {
 protected:
  // Quantizes "in" to "out", and returns the quantization_config.
  nlohmann::json quantize_folder(std::vector<std::string> options = kBlockwise) {
    options.insert(options.end(), {"--force", "--json"});
    const CliResult result = run("quantize", "in", "out", options);
    EXPECT_EQ(result.status, 0) << result.out;
    report = nlohmann::json::parse(result.out);
    return json_at("out/config.json")["quantization_config"];
  }

  nlohmann::json json_at(const std::string& name) const {
    return nlohmann::json::parse(read_file(scratch / name));
  }
};

TEST_F(QuantizeFolder, KeepsTheShardsAndSideFilesOfLinkedFiles) {
  for (const char* folder : {"blobs", "in/templates", "in/onnx", "in/.cache"})
    fs::create_directories(scratch / folder);
  save(scratch / "blobs/a", {{"layers.0.up.weight", matrix_of(128, 128)}});
  save(scratch / "blobs/b", {{"norm.weight", f32({1}, {1})}});
  write_file(scratch / "blobs/c", "tokens");
  fs::create_symlink("../blobs/a", scratch / "in/model-1-of-2.safetensors");
  fs::create_symlink("../blobs/b", scratch / "in/model-2-of-2.safetensors");
  fs::create_symlink("../blobs/c", scratch / "in/tokenizer.json");
  write_file(scratch / "in/config.json", R"({"hidden_size": 128})");
  for (const char* name :
       {"templates/tools.jinja", "onnx/model.onnx", "onnx/config.json", ".cache/lock", "tf_model.h5",
        "pytorch_model.bin", "pytorch_model.bin.index.json", "hf_quant_config.json"})
    write_file(scratch / "in/" + name, name);

  EXPECT_EQ(quantize_folder()["weight_block_size"].dump(), "[128,128]");
  const std::string first = "model-00001-of-00002.safetensors";
  const std::string second = "model-00002-of-00002.safetensors";
  EXPECT_EQ(names_in(scratch / "out"), (Names{"config.json", first, second, "model.safetensors.index.json",
                                              "templates", "tokenizer.json"}));
  EXPECT_EQ(names_in(scratch / ""), (Names{"blobs", "in", "out"}));
  EXPECT_FALSE(fs::is_symlink(scratch / "out/tokenizer.json"));
  EXPECT_EQ(read_file(scratch / "out/tokenizer.json"), "tokens");
  EXPECT_EQ(read_file(scratch / "out/templates/tools.jinja"), "templates/tools.jinja");
  EXPECT_THAT(report["notices"].dump(), HasSubstr("onnx/, pytorch_model.bin"));
  const nlohmann::json index{
      {"metadata", {{"total_size", 128 * 128 + 4 + 4}}},
      {"weight_map",
       {{"layers.0.up.weight", first}, {"layers.0.up.weight_scale_inv", first}, {"norm.weight", second}}}};
  EXPECT_EQ(json_at("out/model.safetensors.index.json"), index);

  ASSERT_EQ(run("dequantize", "out", "back").status, 0);
  EXPECT_EQ(names_in(scratch / "back"), names_in(scratch / "out"));
  EXPECT_EQ(json_at("back/config.json"), json_at("in/config.json"));
  EXPECT_EQ(load(scratch / "back/" + first).at("layers.0.up.weight").dtype, "BF16");
}

TEST_F(QuantizeFolder, DropsAStaleIndex) {
  save_folder("in", {{"w", f32({1}, {1})}},
              R"({"limit": Infinity, "transformers_weights": "model.safetensors"})");
  write_file(scratch / "in/model.safetensors.index.json", R"({"weight_map": {"w": "gone.safetensors"}})");
  ASSERT_EQ(run("dequantize", "in", "out/").status, 0);
  EXPECT_EQ(names_in(scratch / "out"), (Names{"config.json", "model.safetensors"}));
  EXPECT_EQ(read_file(scratch / "out/config.json"), "{\n  \"limit\": Infinity\n}\n");
}

TEST_F(QuantizeFolder, ShrinksTheBlocksOnlyForMuchOfTheModel) {
  const Floats values = gaussian(std::int64_t{192} * 320, 7);
  save_folder("in", {{"layers.0.up.weight", f32({192, 320}, values)}});
  EXPECT_EQ(quantize_folder()["weight_block_size"].dump(), "[64,64]");
  EXPECT_EQ(load(scratch / "out/model.safetensors")["layers.0.up.weight_scale_inv"].shape, (Shape{3, 5}));
  const Floats expected = quantized(values, {192, 320}, {DType::e4m3, Scaling::block_128x128}).read();
  EXPECT_TRUE(dequantize("out/model.safetensors")["layers.0.up.weight"] == f32({192, 320}, expected));

  save_folder("in",
              {{"layers.0.up.weight", matrix_of(640, 128)}, {"layers.0.kv.weight", matrix_of(64, 128)}});
  const nlohmann::json config = quantize_folder();
  EXPECT_EQ(config["weight_block_size"].dump(), "[128,128]");
  EXPECT_THAT(config["modules_to_not_convert"], testing::Contains("layers.0.kv"));
  EXPECT_THAT(report["left_alone"][0]["reason"], HasSubstr("only whole blocks"));
}

TEST_F(QuantizeFolder, NamesNoMoreModulesThanItLeavesAlone) {
  const FileTensor matrix = matrix_of(32, 32);
  save_folder("in", {{"layers.0.up_proj.weight", matrix}, {"proj.weight", matrix}, {"a(b.weight", matrix}});
  EXPECT_THAT(quantize_folder()["modules_to_not_convert"], testing::IsSupersetOf({"proj$", R"(a\(b)"}));
}

TEST_F(QuantizeFolder, LeavesWideWhatIsNoPlainLinearLayer) {
  const auto expect_wide = [&](const std::string& name, const std::string& config,
                               bool decodes_on_load = false) {
    const FileTensor matrix = matrix_of(32, 32);
    save_folder("in",
                {{name, matrix}, {"layers.0.up.weight", matrix}, {"layers.0.mha.in_proj_weight", matrix}},
                config);
    EXPECT_EQ(quantize_folder().value("dequantize", false), decodes_on_load) << name;
    EXPECT_EQ(report["quantized_tensors"], 1) << name;
    EXPECT_TRUE(load(scratch / "out/model.safetensors")[name] == matrix) << name;
  };
  expect_wide("pooler.dense.weight", "{}");
  expect_wide("layers.0.relative_attention_bias.weight", "{}");
  expect_wide("layers.0.mha.out_proj.weight", "{}");
  expect_wide("layers.0.experts.expert_0.wi.weight", "{}");
  expect_wide("layers.0.wo.weight", R"({"model_type": "t5"})");
  expect_wide("h.0.c_fc.weight", R"({"decoder": {"model_type": "gpt2"}})");
  expect_wide("layers.0.Wqkv.weight", R"({"model_type": "nomic_bert"})", true);
}

TEST_F(QuantizeFolder, SaysWhenNothingCanBeQuantized) {
  save_folder("in", {{"layers.0.up.weight", matrix_of(48, 48)}});
  expect_refusal("quantize", "in", 1, "only whole blocks", kBlockwise);

  save_folder(
      "in", {{"layers.0.experts.0.up.weight", matrix_of(32, 32)}, {"layers.0.q.weight", matrix_of(32, 32)}});
  expect_refusal("quantize", "in", 1, "no NVFP4 form", {"--recipe", "nvfp4"});

  const Tensors conv1d{{"h.0.mlp.c_fc.weight", matrix_of(128, 128)}};
  save_folder("in", conv1d, R"({"model_type": "gpt2"})");
  EXPECT_THAT(run("quantize", "in", "one.safetensors", kBlockwise).out, HasSubstr("nothing was quantized"));
  EXPECT_TRUE(load(scratch / "one.safetensors") == conv1d);
}

TEST_F(QuantizeFolder, ReplacesOnlyAnEarlierOutputAndOnlyWithAWholeOne) {
  save_folder("in", {{"layers.0.up.weight", matrix_of(32, 32)}});
  fs::create_directory(scratch / "out");
  ASSERT_EQ(run("quantize", "in", "out", kBlockwise).status, 0);
  EXPECT_THAT(run("quantize", "in", "out", kBlockwise).err, HasSubstr("exists already"));
  EXPECT_EQ(quantize_folder({"--recipe", "mxfp8"})["scale_fmt"], "ue8m0");

  const std::string weights = read_file(scratch / "out/model.safetensors");
  save_folder("in", {{"layers.0.up.weight", f32({32, 32}, Floats(1024, INFINITY))}});
  EXPECT_EQ(run("quantize", "in", "out", {"--recipe", "blockwise", "--force"}).status, 1);
  write_file(scratch / "out/notes.txt", "mine");
  EXPECT_THAT(run("dequantize", "in", "out", {"--force"}).err, HasSubstr("'notes.txt' would be lost"));
  EXPECT_THAT(run("dequantize", "out", "out/", {"--force"}).err, HasSubstr("is the input"));
  EXPECT_THAT(run("dequantize", "out", "out/model.safetensors", {"--force"}).err, HasSubstr("own weights"));
  EXPECT_THAT(run("dequantize", "in/model.safetensors", "out").err, HasSubstr("needs an input folder"));
  EXPECT_EQ(read_file(scratch / "out/model.safetensors"), weights);
  EXPECT_EQ(names_in(scratch / ""), (Names{"in", "out"}));
}

TEST_F(QuantizeFolder, RefusesAnIncompleteDownload) {
  save_folder("in", {{"w", f32({1}, {1})}});
  fs::create_symlink("gone", scratch / "in/tokenizer.json");
  expect_refusal("dequantize", "in", 2, "tokenizer.json");
  fs::remove(scratch / "in/model.safetensors");
  expect_refusal("dequantize", "in", 1, "no safetensors weights");
}

}  // namespace
}  // namespace fp8opt::test::weights
