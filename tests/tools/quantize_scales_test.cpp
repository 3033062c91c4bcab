// Reading the scales of other programs' models. E4M3's code 0x38 is 1 and 0x40 is 2.
#include <cmath>

#include "tests/tools/quantize_fixture.h"

namespace fp8opt::test::weights {
namespace {

FileTensor ones(const Shape& shape) {
  return {"F8_E4M3", shape, Bytes(detail::element_count(shape, "shape"), 0x38)};
}

// 1, 2, 3 and so on.
FileTensor counting(const Shape& shape) {
  Floats values(detail::element_count(shape, "shape"));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1);
  return f32(shape, values);
}

TEST_F(Quantize, ReadsAScaleUnderEachNameAndOfEachType) {
  const FileTensor codes{"F8_E4M3", {1, 2}, {0x38, 0x40}};
  const Tensors expected{{"up.weight", f32({1, 2}, {0.25, 0.5})}};
  for (const char* name : {"weight_scale_inv", "weight_scale", "scale_weight", "qscale_weight", "scale"}) {
    save(scratch / "in", {{"up.weight", codes}, {std::string("up.") + name, f32({}, {0.25})}});
    EXPECT_TRUE(dequantize("in") == expected) << name;
  }
  const std::map<std::string, Bytes> quarters{
      {"BF16", {0x80, 0x3E}}, {"F16", {0x00, 0x34}}, {"F64", {0, 0, 0, 0, 0, 0, 0xD0, 0x3F}},
      {"F8_E8M0", {125}},     {"U8", {125}},         {"F8_E4M3", {0x28}}};
  for (const auto& [dtype, bytes] : quarters) {
    save(scratch / "in", {{"up.weight", codes}, {"up.weight_scale_inv", {dtype, {1, 1}, bytes}}});
    EXPECT_TRUE(dequantize("in") == expected) << dtype;
  }
}

TEST_F(Quantize, ReadsScalesOfRowsColumnsAndBlocks) {
  struct Case {
    Shape weight;
    Shape scales;
    std::function<std::int64_t(std::int64_t row, std::int64_t col)> index;  // rows run on through a stack
    std::string config = "{}";
  };
  const std::vector<Case> cases{
      {{3, 5}, {3}, [](auto row, auto) { return row; }},
      {{3, 3}, {3, 1}, [](auto row, auto) { return row; }},
      {{3, 3}, {1, 3}, [](auto, auto col) { return col; }},
      {{2, 3, 5}, {2}, [](auto row, auto) { return row / 3; }},
      {{2, 3, 5}, {2, 3}, [](auto row, auto) { return row; }},
      {{2, 3, 5}, {2, 1, 5}, [](auto row, auto col) { return row / 3 * 5 + col; }},
      {{192, 129}, {2, 2}, [](auto row, auto col) { return row / 128 * 2 + col / 128; }},
      {{192, 128}, {3, 2}, [](auto row, auto col) { return row / 64 * 2 + col / 64; }},
      {{256, 256}, {2, 1, 2, 1}, [](auto row, auto col) { return row / 128 * 2 + col / 128; }},
      {{2, 256}, {2, 2}, [](auto row, auto col) { return row * 2 + col / 128; }},
      {{2, 129, 2}, {2, 2, 1}, [](auto row, auto) { return row / 129 * 2 + row % 129 / 128; }},
      {{192, 10},
       {2, 2},
       [](auto row, auto col) { return row / 96 * 2 + col / 5; },
       R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [96, 5]}})"},
      {{192, 10},
       {2, 2},
       [](auto row, auto col) { return row / 100 * 2 + col / 6; },
       R"({"text_config": {"quantization_config": {"config_groups": {"a": {"weights": {"block_structure": [100, 6]}}}}}})"}};
  for (const Case& each : cases) {
    save_folder("in", {{"w", ones(each.weight)}, {"w_scale", counting(each.scales)}}, each.config);
    Floats expected(detail::element_count(each.weight, "shape"));
    const std::int64_t cols = each.weight.back();
    for (std::int64_t i = 0; i < std::ssize(expected); ++i)
      expected[i] = static_cast<float>(each.index(i / cols, i % cols) + 1);
    ASSERT_EQ(run("dequantize", "in", "back.safetensors", {"--dtype", "fp32", "--force"}).status, 0);
    EXPECT_TRUE(load(scratch / "back.safetensors") == (Tensors{{"w", f32(each.weight, expected)}}))
        << testing::PrintToString(each.weight) << testing::PrintToString(each.scales);
  }
}

// E2M1's code 7 is 6, and 9 is -0.5.
TEST_F(Quantize, DividesByTheGlobalScaleOfCompressedTensors) {
  save(scratch / "in", {{"up.weight_packed", {"U8", {1, 8}, Bytes(8, 0x97)}},
                        {"up.weight_scale", {"F8_E4M3", {1, 1}, {0x40}}},
                        {"up.weight_global_scale", f32({1}, {8})}});
  Floats expected;
  for (int pair = 0; pair < 8; ++pair) expected.insert(expected.end(), {1.5, -0.125});
  EXPECT_TRUE(dequantize("in") == (Tensors{{"up.weight", f32({1, 16}, expected)}}));
}

TEST_F(Quantize, DropsTheScalesOfActivationsWithTheirWeights) {
  const Tensors plain{{"norm.scale", f32({1}, {5})}, {"attention.k_scale", f32({}, {7})}};
  save(scratch / "in", plain);
  EXPECT_TRUE(dequantize("in") == plain);

  Tensors tensors = plain;
  tensors.insert(
      {{"up.weight", ones({1, 1})}, {"up.weight_scale", f32({}, {3})}, {"up.input_scale", f32({}, {9})}});
  save(scratch / "in", tensors);
  EXPECT_TRUE(dequantize("in") == (Tensors{{"norm.scale", f32({1}, {5})}, {"up.weight", f32({1, 1}, {3})}}));
  EXPECT_THAT(run("dequantize", "in", "again").out, HasSubstr("2 scales of activations"));
}

TEST_F(Quantize, NeedsTheShardThatHasTheScale) {
  const std::string first = "in/model-00001-of-00002.safetensors";
  const std::string second = "in/model-00002-of-00002.safetensors";
  std::filesystem::create_directory(scratch / "in");
  save(scratch / first, {{"up.weight", ones({1, 1})}});
  expect_refusal("dequantize", "in", 1, "lacks the shard");
  save(scratch / second, {{"up.weight_scale_inv", f32({1, 1}, {3})}});
  expect_refusal("dequantize", first, 1, "'up.weight_scale_inv', is missing");
  expect_refusal("quantize", first, 1, "'up.weight_scale_inv', is missing", {"--recipe", "mxfp8"});
  expect_refusal("dequantize", second, 1, "codes that it belongs to are missing");
  EXPECT_TRUE(dequantize("in") == (Tensors{{"up.weight", f32({1, 1}, {3})}}));
}

TEST_F(Quantize, TakesCodesForValuesOnlyWhenTold) {
  save(scratch / "in", {{"w", {"F8_E5M2", {1}, {0xC0}}}});
  expect_refusal("dequantize", "in", 1, "--unscaled");
  ASSERT_EQ(run("dequantize", "in", "out", {"--unscaled"}).status, 0);
  EXPECT_TRUE(load(scratch / "out")["w"] == (FileTensor{"BF16", {1}, {0x00, 0xC0}}));
}

TEST_F(Quantize, RefusesCodesThatItCannotDecode) {
  const FileTensor scale = f32({}, {1});
  const FileTensor bytes{"U8", {1, 8}, Bytes(8)};
  const std::vector<std::pair<Tensors, std::string>> cases{
      {{{"up.qweight", {"I32", {1, 1}, Bytes(4)}}}, "GPTQ or AWQ"},
      {{{"up.weight", bytes}, {"up.weight.absmax", scale}}, "bitsandbytes"},
      {{{"experts.down_proj_blocks", bytes}}, "MXFP4"},
      {{{"up.weight", {"I8", {1, 1}, {1}}}, {"up.weight_scale", scale}}, "holds I8 codes"},
      {{{"up.weight", {"F8_E4M3FNUZ", {1, 1}, {1}}}}, "holds F8_E4M3FNUZ codes"},
      {{{"up.weight", bytes}}, "holds U8 codes"},
      {{{"up.weight", bytes}, {"up.weight_scale", ones({1, 1})}}, "lacks its scale 'up.weight_scale_2'"},
      {{{"up.weight", f32({1, 1}, {448})}, {"up.weight_scale_inv", scale}}, "is a scale"},
      {{{"up.weight", ones({1, 1})}, {"up.weight_scale", scale}, {"up.weight_scale_inv", scale}},
       "is a scale"},
      {{{"up.weight", ones({1, 1})}, {"up.weight_scale", scale}, {"up.weight_zero_point", scale}},
       "zero points"},
      {{{"up.weight", ones({1, 1})}, {"up.weight_scale", {"I32", {}, Bytes(4)}}},
       "must have a floating-point type"},
      {{{"up.weight", ones({1, 1})}, {"up.weight_scale", f32({}, {NAN})}}, "holds the scale nan"},
      {{{"up.weight", ones({256, 128})}, {"up.weight_scale_inv", counting({1, 2})}}, "no known layout"}};
  for (const auto& [tensors, words] : cases) {
    save(scratch / "in", tensors);
    expect_refusal("dequantize", "in", 1, words);
  }
}

TEST_F(Quantize, RefusesAConfigThatItCannotFollow) {
  const std::map<std::string, std::string> cases{
      {R"({"quant_method": "gptq"})", "the quantization 'gptq'"},
      {R"({"config_groups": {"a": {"weights": {"type": "int"}}}})", "integer weights"},
      {R"({"transform_config": {"config_groups": {}}})", "rotated weights"},
      {R"({"weight_block_size": [128, 0]})", "two positive integers"},
      {R"({"weight_block_size": [128, 128]})", "in blocks of 128x128"},
      {"[", "config.json"}};
  for (const auto& [quantization, words] : cases) {
    save_folder("in", {{"w", ones({128, 128})}, {"w_scale_inv", counting({2, 2})}},
                R"({"quantization_config": )" + quantization + "}");
    expect_refusal("dequantize", "in", 1, words);
  }
}

}  // namespace
}  // namespace fp8opt::test::weights
