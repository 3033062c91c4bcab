// fp8opt quantize and dequantize. ScalingTensor, which tests/tensor/ checks against other implementations,
// says what the files should hold.
#include <cmath>

#include "tests/tools/quantize_fixture.h"

namespace fp8opt::test::weights {
namespace {

// More than one band of rows, and ragged for blocks of 32 and 128.
TEST_F(Quantize, WritesEachLayoutAndReadsItBack) {
  const Shape shape{1168, 1040};
  const Floats values = uniform(shape[0] * shape[1], 1);
  save(scratch / "in", {{"up.weight", f32(shape, values)}});
  const auto check = [&](const std::string& recipe, TensorFormat format, const auto& layout) {
    SCOPED_TRACE(recipe);
    const ScalingTensor expected = quantized(values, shape, format);
    EXPECT_TRUE(quantize(recipe) == layout(stored(expected)));
    const Floats decoded = expected.read();
    EXPECT_NEAR(report["tensors"][0]["relative_error"],
                displacement_error(Floats(values.size()), decoded, values), 1e-7);
    EXPECT_TRUE(dequantize("out") == (Tensors{{"up.weight", f32(shape, decoded)}}));
  };
  check("tensorwise", {DType::e4m3, Scaling::tensor}, [&](const Stored& bytes) {
    return Tensors{{"up.weight", {"F8_E4M3", shape, bytes.codes}},
                   {"up.weight_scale", f32({}, {bytes.scale_inv})}};
  });
  check("blockwise", {DType::e4m3, Scaling::block_128x128}, [&](const Stored& bytes) {
    return Tensors{{"up.weight", {"F8_E4M3", shape, bytes.codes}},
                   {"up.weight_scale_inv", {"F32", {10, 9}, bytes.block_scales}}};
  });
  check("mxfp8", {DType::e4m3, Scaling::mxfp8}, [&](const Stored& bytes) {
    return Tensors{{"up.weight", {"F8_E4M3", shape, bytes.codes}},
                   {"up.weight_scale", {"F8_E8M0", {1168, 33}, bytes.block_scales}}};
  });
  check("nvfp4", {DType::e2m1, Scaling::nvfp4_1x16}, [&](const Stored& bytes) {
    return Tensors{{"up.weight", {"U8", {1168, 520}, bytes.codes}},
                   {"up.weight_scale", {"F8_E4M3", {1168, 65}, bytes.block_scales}},
                   {"up.weight_scale_2", f32({}, {bytes.scale_inv})}};
  });
}

TEST_F(Quantize, GivesEachMatrixOfAStackItsOwnBlocks) {
  Floats values(std::size_t{2} * 16 * 16, 448);
  std::fill(values.begin() + 256, values.end(), 7);
  save(scratch / "in", {{"experts", f32({2, 16, 16}, values)}});
  EXPECT_TRUE(quantize("blockwise")["experts_scale_inv"] == f32({2, 1, 1}, {1, 1.0F / 64}));
  EXPECT_TRUE(dequantize("out")["experts"] == f32({2, 16, 16}, values));
}

TEST_F(Quantize, RepeatsTheScalesOfATrainingRecipesSquareBlocks) {
  const Floats values = gaussian(std::int64_t{32} * 48, 2);
  save(scratch / "in", {{"w", f32({32, 48}, values)}});
  EXPECT_EQ(quantize("bf16_with_nvfp4_mixed")["w_scale"].shape, (Shape{32, 3}));
  const ScalingTensor expected = quantized(values, {32, 48}, {DType::e2m1, Scaling::nvfp4_16x16});
  EXPECT_TRUE(dequantize("out")["w"] == f32({32, 48}, expected.read()));
}

TEST_F(Quantize, FollowsTheLayerPolicyOverShards) {
  const FileTensor matrix = f32({16, 16}, gaussian(256, 3));
  const Tensors kept{{"embed_tokens.weight", matrix},
                     {"layers.0.up.weight", matrix},
                     {"layers.1.gate.weight", matrix},
                     {"layers.1.up.bias", f32({2}, {-INFINITY, 1})},
                     {"layers.1.odd.weight", f32({1, 3}, {1, 2, 3})},
                     {"layers.2.up.weight", matrix},
                     {"lm_head.weight", matrix},
                     {"ids", {"I64", {1}, Bytes(8, 1)}},
                     {"empty", f32({0}, {})}};
  std::filesystem::create_directory(scratch / "in");
  save(scratch / "in/1.safetensors", kept);
  save(scratch / "in/2.safetensors", {{"layers.1.up.weight", matrix}});
  Tensors output = quantize("mxfp8", {"--exclude", "gate", "--keep-first", "1", "--keep-last", "1"});
  EXPECT_EQ(report["quantized_tensors"], 1);
  EXPECT_EQ(output.erase("layers.1.up.weight") + output.erase("layers.1.up.weight_scale"), 2U);
  EXPECT_TRUE(output == kept);

  save(scratch / "in/3.safetensors", {{"lm_head.weight", matrix}});
  EXPECT_THAT(run("dequantize", "in", "again").err, HasSubstr("repeats the tensor 'lm_head.weight'"));
}

TEST_F(Quantize, TurnsOneRecipeIntoAnother) {
  const Shape shape{2, 144, 48};
  save(scratch / "wide", {{"w", f32(shape, gaussian(detail::element_count(shape, "shape"), 4))}});
  ASSERT_EQ(run("quantize", "wide", "in", {"--recipe", "blockwise"}).status, 0);
  const Tensors direct = quantize("nvfp4");
  dequantize("in");
  std::filesystem::rename(scratch / "back", scratch / "in");
  EXPECT_TRUE(quantize("nvfp4") == direct);
}

TEST_F(Quantize, TakesTheMastersOfACheckpoint) {
  const Shape shape{64, 96};
  const ScalingTensor initial = quantized(gaussian(shape[0] * shape[1], 5), shape, {DType::f32});
  const ScalingTensor weight(shape, DType::e4m3);
  const ScalingTensor bias = quantized({1, 2}, {2}, {DType::bf16});
  FP8Optimizer optimizer(
      {{"up.weight", shape, weight.view(), {}, initial.view()}, {"up.bias", {2}, bias.view()}}, Config{});
  optimizer.save(scratch / "in");
  Tensors output = quantize("mxfp8");
  EXPECT_EQ(
      output["up.weight"].bytes,
      stored(quantized(optimizer.read_master("up.weight"), shape, {DType::e4m3, Scaling::mxfp8})).codes);
  EXPECT_TRUE(output["up.bias"] == (FileTensor{"BF16", {2}, stored(bias).codes}));

  corrupt_data(scratch / "in");
  EXPECT_EQ(run("quantize", "in", "damaged", {"--recipe", "mxfp8"}).status, 1);
}

TEST_F(Quantize, LeavesOutTheStandInsForBuffers) {
  const ScalingTensor bias = quantized({1, 2}, {2}, {DType::f32});
  Parameter stand_in;
  stand_in.name = "buffer norm.running_mean Float[2]";
  stand_in.shape = {0};
  stand_in.frozen = true;
  FP8Optimizer({{"up.bias", {2}, bias.view()}, stand_in}, Config{}).save(scratch / "in");
  EXPECT_TRUE(quantize("mxfp8") == (Tensors{{"up.bias", f32({2}, {1, 2})}}));
  EXPECT_THAT(report["notices"].dump(), HasSubstr("1 buffers"));
  EXPECT_THAT(report["notices"].dump(), HasSubstr("nothing was quantized"));
}

TEST_F(Quantize, LeadsWithASummaryAndTheWorstTensors) {
  // With 448 in the block, 17 rounds to 16. Layer n has n of them, so the later layers are the worse.
  Tensors tensors{{"embed_tokens.weight", f32({640, 16}, Floats(10240))}};
  for (int layer = 0; layer < 40; ++layer) {
    Floats values(256);
    std::fill_n(values.begin(), layer, 17);
    values.back() = 448;
    tensors["layers." + std::to_string(layer) + ".up.weight"] = f32({16, 16}, values);
  }
  save(scratch / "in", tensors);
  quantize("blockwise");
  EXPECT_EQ(report["tensors"].size(), 41U);
  EXPECT_EQ(report["quantized_tensors"], 40);
  EXPECT_EQ(report["quantized_share"], 0.5);
  EXPECT_EQ(report["input_bytes"], 81920);
  EXPECT_EQ(report["output_bytes"], std::filesystem::file_size(scratch / "out"));
  EXPECT_DOUBLE_EQ(report["worst_relative_error"], std::sqrt(39.0 / (39 * 17 * 17 + 448 * 448)));
  EXPECT_EQ(report["left_alone"][0]["bytes"], 40960);

  const std::string text = run("quantize", "in", "again", {"--recipe", "blockwise"}).out;
  EXPECT_THAT(text, testing::ContainsRegex("^quantized tensors +40 of 41"));
  EXPECT_THAT(text, testing::ContainsRegex("layers.39.*layers.38.*layers.35.*an embedding"));
  EXPECT_THAT(text, testing::Not(HasSubstr("layers.34")));
}

TEST_F(Quantize, RefusesBadInputAndLeavesNoFile) {
  Floats values(256, 1);
  values.back() = NAN;
  save(scratch / "nan", {{"w", f32({16, 16}, values)}});
  save(scratch / "misfit", {{"w", {"F8_E4M3", {2, 1}, {1, 2}}}, {"w_scale", f32({3}, {1, 2, 3})}});
  save(scratch / "taken", {{"w", f32({16, 16}, Floats(256))}, {"w_scale", f32({1}, {1})}});
  write_file(scratch / "text", "not a model");
  const auto names = names_in(scratch / "");
  const auto expect_failure = [](const CliResult& result, int status, const std::string& words) {
    EXPECT_EQ(result.status, status) << words;
    EXPECT_THAT(result.err, HasSubstr(words));
  };
  expect_failure(run("quantize", "nan", "out", {"--recipe", "mxfp8"}), 1, "'w' holds a NaN");
  expect_failure(run("quantize", "nan", "out", {"--recipe", "tensorwise"}), 1, "'w' holds a NaN");
  expect_failure(run("dequantize", "misfit", "out"), 1, "'w_scale' is F32 [3]");
  expect_failure(run("dequantize", "text", "out"), 1, "text");
  expect_failure(run("dequantize", "absent", "out"), 2, "absent");
  expect_failure(run("dequantize", "nan", "text"), 2, "exists");
  expect_failure(run("quantize", "taken", "out", {"--recipe", "mxfp8"}), 2, "'w_scale' is taken");
  expect_failure(run("quantize", "taken", "out", {"--recipe", "mxfp9"}), 2, "mxfp9");
  expect_failure(run("quantize", "taken", "out", {"--recipe", "hif8"}), 2, "no library loads it");
  expect_failure(run("quantize", "taken", "out", {"--recipe", "bf16_mixed"}), 2, "no FP8 or FP4");
  expect_failure(run("quantize", "taken", "out", {"--recipe", "nvfp4", "--keep-last", "-1"}), 2, "-1");
  EXPECT_EQ(names_in(scratch / ""), names);
}

TEST_F(Quantize, RefusesWhatWouldGiveAWrongModelInSilence) {
  const FileTensor matrix = f32({16, 16}, Floats(256, 1));
  save(scratch / "in", {{"up.weight", matrix}, {"rotary.cos_cached", matrix}, {"shared.weight", matrix}});
  const Tensors quantized = quantize("tensorwise");
  EXPECT_EQ(quantized.at("up.weight").dtype, "F8_E4M3");
  EXPECT_EQ(quantized.at("rotary.cos_cached"), matrix);
  EXPECT_EQ(quantized.at("shared.weight"), matrix);
  EXPECT_THAT(run("quantize", "in", "new", {"--recipe", "mxfp8", "--exclude", "*.up"}).err,
              HasSubstr("matches no"));
  EXPECT_THAT(run("quantize", "in", "new", {"--recipe", "mxfp8", "--keep-first", "1"}).err,
              HasSubstr("numbered"));

  save(scratch / "foreign", {{"up.weight", quantized.at("up.weight")}, {"up.scales", f32({}, {0.5})}});
  EXPECT_THAT(run("dequantize", "foreign", "new").err, HasSubstr("'up.scales' may hold the scales"));

  std::filesystem::create_directory(scratch / "half");
  save(scratch / "half/1.safetensors", {{"up.weight", matrix}});
  write_file(scratch / "half/model.safetensors.index.json",
             R"({"weight_map": {"up.weight": "1.safetensors", "down.weight": "2.safetensors"}})");
  EXPECT_THAT(run("dequantize", "half", "new").err, HasSubstr("lists '2.safetensors'"));
  EXPECT_FALSE(std::filesystem::exists(scratch / "new"));
}

}  // namespace
}  // namespace fp8opt::test::weights
