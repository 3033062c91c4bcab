#include "fp8opt/scaling_tensor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "fp8opt/communicator.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"
#include "tests/support/scaled.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

constexpr TensorFormat kFloats{DType::f32};

class EachRecipe : public testing::TestWithParam<TensorFormat> {};

INSTANTIATE_TEST_SUITE_P(ScalingTensor, EachRecipe, testing::ValuesIn(narrow_formats()),
                         [](const auto& test) { return label(test.param); });

TEST_P(EachRecipe, StartsAsZerosAndMayBeEmpty) {
  const auto [dtype, scaling] = GetParam();
  EXPECT_EQ(ScalingTensor({3, 6}, dtype, scaling, test_context()).read(), Floats(18));
  for (const Shape& shape : {Shape{0, 4}, Shape{4, 0}}) {
    ScalingTensor empty(shape, dtype, scaling, test_context());
    empty.cast_from({}, {.transpose = true, .hadamard = true});
    EXPECT_EQ(empty.amax(), 0);
    EXPECT_TRUE(empty.read().empty());
  }
}

void expect_finite_scales(const Stored& bytes, Scaling scaling) {
  EXPECT_TRUE(std::isfinite(bytes.scale_inv));
  if (detail::is_nvfp4(scaling)) return;  // whose block scale is the only place for a NaN
  for (std::size_t i = 0; i < bytes.block_scales.size(); i += detail::block_of(scaling).scale_bytes) {
    EXPECT_TRUE(std::isfinite(detail::scalar::block_scale_value(scaling, &bytes.block_scales[i])));
  }
}

TEST_P(EachRecipe, NeverHidesInfOrNanAndKeepsItsScalesFinite) {
  const Shape shape{18, 150};
  for (const float bad : {INFINITY, -INFINITY, NAN}) {
    for (const std::size_t index : {0, 149, 18 * 150 - 1}) {
      Floats values = gaussian(shape[0] * shape[1], 1);
      values[index] = bad;
      const CastOptions options{.stochastic_seed = index == 149 ? std::optional(1) : std::nullopt};
      const ScalingTensor tensor = quantized(values, shape, GetParam(), options);
      EXPECT_FALSE(std::isfinite(tensor.read()[index]));
      EXPECT_FALSE(std::isfinite(tensor.amax()));
      expect_finite_scales(stored(tensor), GetParam().scaling);
      for (const Context& context : every_context()) {
        EXPECT_TRUE(stored(quantized(values, shape, GetParam(), options, context)) == stored(tensor));
      }
    }
  }
}

TEST_P(EachRecipe, TransposingEqualsCastingTheTranspose) {
  const int side = std::max(detail::block_of(GetParam().scaling).rows, 2);
  for (const Shape& shape :
       {Shape{258, 130}, Shape{2, 2}, Shape{3, side, 2 * side}, Shape{2, 128 + side, side}}) {
    const Floats values = gaussian(detail::element_count(shape, "shape"), 2);
    Shape flipped = shape;
    std::swap(flipped[shape.size() - 2], flipped.back());
    const CastOptions options{.stochastic_seed = 5, .hadamard = shape.size() == 3};
    const Stored expected = stored(quantized(transposed(values, shape), flipped, GetParam(), options));
    for (const Context& context : every_context()) {
      CastOptions transposing = options;
      transposing.transpose = true;
      EXPECT_TRUE(stored(quantized(values, flipped, GetParam(), transposing, context)) == expected)
          << shape[0];
    }
  }
}

TEST_P(EachRecipe, CastsFromAnyFormatAsFromItsValues) {
  const Shape shape{20, 170};
  const Floats values = gaussian(shape[0] * shape[1], 3);
  std::vector<TensorFormat> formats = narrow_formats();
  formats.insert(formats.end(), {{DType::bf16}, {DType::f16, Scaling::flat_128}});
  for (const TensorFormat format : formats) {
    const ScalingTensor source = quantized(values, shape, format);
    const Stored expected = stored(quantized(source.read(), shape, GetParam()));
    ScalingTensor pulled(shape, GetParam().dtype, GetParam().scaling, test_context());
    pulled.cast_from(source.view());
    EXPECT_TRUE(stored(pulled) == expected) << label(format);
    const ScalingTensor pushed(shape, GetParam().dtype, GetParam().scaling, test_context());
    source.cast_to(pushed.view());
    EXPECT_TRUE(stored(pushed) == expected) << label(format);
  }
}

TEST_P(EachRecipe, DecodesAnyRange) {
  const Shape shape{5, 290};
  const ScalingTensor tensor = quantized(gaussian(shape[0] * shape[1], 4), shape, GetParam());
  const Floats whole = tensor.read();
  const detail::TensorRef source = detail::make_ref(tensor.view(), shape, "source");
  for (const Context& context : every_context()) {
    for (const detail::Range range : {detail::Range{1, 2}, {287, 1001}, {579, 1450}}) {
      const auto part = make_buffer(Floats(range.size()));
      detail::make_device(context)->cast(source, detail::float_ref(part.data(), source, range), range, {});
      EXPECT_EQ(part.read(), Floats(whole.begin() + range.begin, whole.begin() + range.end));
    }
  }
}

TEST_P(EachRecipe, StochasticCastsAverageToTheSource) {
  constexpr int kCasts = 256;
  Floats values = uniform(64, 5);
  for (std::size_t i = 0; i < values.size(); i += 16) values[i] = 1;  // so that no block's scale clips
  ScalingTensor tensor({64}, GetParam().dtype, GetParam().scaling, test_context());
  std::vector<double> sums(values.size());
  for (std::uint64_t seed = 0; seed < kCasts; ++seed) {
    write(tensor, values, {.stochastic_seed = seed});
    std::ranges::transform(sums, tensor.read(), sums.begin(), std::plus());
  }
  // A step is at most 1/3 in E2M1, and a draw's deviation at most half a step.
  const double step = GetParam().dtype == DType::e2m1 ? 1.0 / 3 : 1.0 / 7;
  for (std::size_t i = 0; i < values.size(); ++i) {
    EXPECT_NEAR(sums[i] / kCasts, values[i], 4 * (step / 2) / std::sqrt(kCasts)) << i;
  }
}

TEST_P(EachRecipe, CopiesExactly) {
  const ScalingTensor source = quantized(gaussian(120, 6), {3, 40}, GetParam());
  ScalingTensor copy({3, 40}, GetParam().dtype, GetParam().scaling, test_context());
  copy.copy_from(source);
  EXPECT_TRUE(stored(copy) == stored(source));
}

TEST(ScalingTensor, HadamardIsTheSignedMatrixOverFour) {
  const std::string signs = "+++-+------+-+--";
  Floats identity(std::size_t{16} * 17);
  for (std::size_t i = 0; i < 16; ++i) identity[i * 17 + i] = 1;
  identity.back() = 7;
  const Floats matrix = quantized(identity, {16, 17}, kFloats, {.hadamard = true}).read();
  for (unsigned i = 0; i < 16; ++i) {
    for (unsigned j = 0; j < 16; ++j) {
      const bool negative = (signs[i] == '-') != (std::popcount(i & j) % 2 == 1);
      EXPECT_EQ(matrix[i * 17 + j], negative ? -0.25F : 0.25F) << i << ", " << j;
    }
  }
  EXPECT_EQ(matrix.back(), 7);
}

TEST(ScalingTensor, AmaxLandsOnItsTarget) {
  const Floats values{1, -3.5};
  EXPECT_EQ(quantized(values, {2}, {DType::e4m3}).scale_inv(), 1.0F / 128);
  EXPECT_EQ(quantized(values, {2}, {DType::e4m3}).amax(), 3.5F);
  EXPECT_EQ(quantized(values, {2}, {DType::bf16}).view().scale_inv, nullptr);
  ScalingTensor gradient({2}, DType::hif8, Scaling::tensor, test_context(), {.amax_target = 224});
  write(gradient, values);
  EXPECT_EQ(stored(gradient).codes, (Bytes{0x48, 0xCF}));  // 64 and -224
}

TEST(ScalingTensor, MxScaleRoundsUp) {
  EXPECT_EQ(stored(quantized({500, 448, 449}, {3, 1}, {DType::e4m3, Scaling::mxfp8})).block_scales,
            (Bytes{128, 127, 128}));
}

TEST(ScalingTensor, FlatBlocksIgnoreRowsAndKeepZerosZero) {
  Floats values(300, 0);
  values[128] = 3;
  values[299] = 0x1p-40F;
  for (const DType dtype : {DType::f16, DType::e4m3, DType::e5m2}) {
    const ScalingTensor tensor = quantized(values, {3, 100}, {dtype, Scaling::flat_128});
    EXPECT_EQ(tensor.block_scale_bytes(), 3U);
    EXPECT_EQ(tensor.read(), values);
  }
}

// The CPU has a kernel of its own for this. The master holds every finite FP16 code, in order and then
// shuffled, under scales that differ from block to block.
TEST(ScalingTensor, AScaledHalfMasterCastsAsItsValues) {
  const Shape shape{260, 512};
  std::vector<std::uint16_t> halves(shape[0] * shape[1]);
  for (std::size_t i = 0; i < halves.size(); ++i) {
    const auto code = static_cast<std::uint16_t>(i < 65536 ? i : i * 40503);
    halves[i] = (code & 0x7C00) == 0x7C00 ? code & 0x8000 : code;
  }
  Bytes scale_codes(halves.size() / 128);
  for (std::size_t i = 0; i < scale_codes.size(); ++i) scale_codes[i] = 100 + detail::mix64(i) % 5;
  halves[130] = 0xFC00;
  halves.back() = 0x7FFF;
  scale_codes[2] = 0;
  scale_codes[6] = 254;
  scale_codes[10] = 255;
  const auto codes = make_buffer(halves);
  const auto scales = make_buffer(scale_codes);
  const TensorView master(codes.data(), DType::f16, nullptr, Scaling::flat_128, scales.data());
  ScalingTensor values(shape, DType::f32, Scaling::tensor, test_context());
  values.cast_from(master);
  for (const Scaling scaling : {Scaling::mxfp8, Scaling::block_128x128}) {
    const Stored expected = stored(quantized(values.read(), shape, {DType::e4m3, scaling}));
    for (const Context& context : every_context()) {
      ScalingTensor weight(shape, DType::e4m3, scaling, context);
      weight.cast_from(master);
      EXPECT_TRUE(stored(weight) == expected) << detail::name_of(scaling);
    }
  }
}

// Delayed scaling

ScalingTensor delayed(DelayedScaling settings) {
  return {{1}, DType::e4m3, Scaling::delayed, test_context(), {.delayed = settings}};
}

// The scale that each cast used.
Floats scales_used(ScalingTensor& tensor, const Floats& amaxes) {
  Floats scales;
  for (const float amax : amaxes) {
    write(tensor, {-amax});
    scales.push_back(1 / tensor.scale_inv());
  }
  return scales;
}

TEST(DelayedScaling, FollowsTheLargestAmaxInItsHistory) {
  ScalingTensor tensor = delayed({.history_length = 2});
  EXPECT_EQ(scales_used(tensor, {7, 28, 14, 3.5, 3.5, 3.5}), (Floats{1, 64, 16, 16, 32, 128}));
}

TEST(DelayedScaling, TakesTheMostRecentAmaxWithAMargin) {
  ScalingTensor tensor = delayed({.margin = 2, .most_recent = true});
  EXPECT_EQ(scales_used(tensor, {7, 28, 0, INFINITY, NAN, 14, 1}), (Floats{1, 16, 4, 4, 4, 4, 8}));
}

TEST(DelayedScaling, SkipsNanAndFreezesWhileInfIsInTheHistory) {
  ScalingTensor tensor = delayed({.history_length = 2});
  EXPECT_EQ(scales_used(tensor, {7, NAN, 14, INFINITY, 28, 28, 1}), (Floats{1, 64, 64, 32, 32, 32, 16}));
}

TEST(DelayedScaling, SaturatesAndHoldsItsScaleBetweenMicroBatches) {
  ScalingTensor tensor = delayed({.most_recent = true});
  write(tensor, {896}, {.hold_scale = true});
  EXPECT_EQ(tensor.read(), Floats{448});
  EXPECT_EQ(scales_used(tensor, {7, 7, 7}), (Floats{1, 0.5, 64}));
}

TEST(DelayedScaling, ResumesFromSavedOrCopiedHistory) {
  ScalingTensor tensor = delayed({.history_length = 3});
  scales_used(tensor, {7, 56, 14, 7});
  ScalingTensor loaded = delayed({.history_length = 3});
  loaded.load_history(tensor.save_history());
  ScalingTensor copied = delayed({.history_length = 3});
  copied.copy_from(tensor);
  for (ScalingTensor* each : {&tensor, &loaded, &copied}) {
    EXPECT_EQ(scales_used(*each, {7, 7, 7}), (Floats{8, 32, 64}));
  }
  EXPECT_TRUE(throws_naming([&] { delayed({.history_length = 4}).load_history(tensor.save_history()); },
                            {"length 4"}));
  EXPECT_TRUE(throws_naming([&] { tensor.load_history(std::string(tensor.save_history().size(), '\0')); },
                            {"damaged"}));
}

// Stands for a second rank whose amax is always 56.
class PeerWithAmax final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 2; }
  void sum(std::uint64_t* /*values*/, std::size_t /*count*/, void* /*stream*/) override { FAIL(); }
  void max(std::uint32_t* values, std::size_t /*count*/, void* /*stream*/) override {
    *values = std::max(*values, std::bit_cast<std::uint32_t>(56.0F));
  }
  void exchange(const std::vector<Transfer>& /*sends*/, const std::vector<Transfer>& /*receives*/,
                void* /*stream*/) override {
    FAIL();
  }
};

TEST(ScalingTensor, ReducesItsAmaxOverRanksOnlyIfAsked) {
  CPU_ONLY();
  const Context context{.world = std::make_shared<PeerWithAmax>()};
  ScalingTensor current({1}, DType::e4m3, Scaling::tensor, context, {.reduce_amax = true});
  EXPECT_EQ(scales_used(current, {7, 112}), (Floats{8, 4}));
  ScalingTensor history({1}, DType::e4m3, Scaling::delayed, context, {.reduce_amax = true});
  EXPECT_EQ(scales_used(history, {7, 7}), (Floats{1, 8}));
  ScalingTensor alone({1}, DType::e4m3, Scaling::tensor, context);
  EXPECT_EQ(scales_used(alone, {7}), Floats{64});
}

// Bad input

TEST(ScalingTensor, RefusesWhatDoesNotFit) {
  const auto making = [](const Shape& shape, DType dtype, Scaling scaling,
                         const ScalingOptions& options = {}) {
    return [=] { ScalingTensor(shape, dtype, scaling, test_context(), options); };
  };
  EXPECT_TRUE(throws_naming(making({2, -1}, DType::e4m3, Scaling::tensor), {"[2, -1]", "negative"}));
  EXPECT_TRUE(throws_naming(making({1 << 30, 1 << 30}, DType::e4m3, Scaling::tensor), {"2^48"}));
  EXPECT_TRUE(throws_naming(making({2}, DType::hif8, Scaling::mxfp8), {"hif8", "mxfp8"}));
  EXPECT_TRUE(throws_naming(making({2}, DType::e2m1, Scaling::tensor), {"e2m1", "tensor"}));
  EXPECT_TRUE(throws_naming(making({2}, DType::f16, Scaling::delayed), {"f16", "delayed"}));
  EXPECT_TRUE(throws_naming(making({2, 3}, DType::e2m1, Scaling::nvfp4_1x16), {"[2, 3]", "even"}));
  EXPECT_TRUE(throws_naming(making({2}, DType::e4m3, Scaling::tensor, {.amax_target = 449}), {"449", "448"}));
  EXPECT_TRUE(throws_naming(making({2}, DType::e4m3, Scaling::delayed, {{.margin = -1}}), {"margin", "-1"}));
  EXPECT_TRUE(
      throws_naming(making({2}, DType::e4m3, Scaling::delayed, {{.history_length = 0}}), {"history_length"}));
}

TEST(ScalingTensor, ARefusedCastChangesNothing) {
  ScalingTensor tensor = quantized({1, 2}, {2}, {DType::e4m3});
  const ScalingTensor other = quantized({3, 4}, {2}, {DType::e5m2});
  EXPECT_TRUE(throws_naming([&] { tensor.cast_from({}); }, {"source", "null"}));
  EXPECT_TRUE(throws_naming([&] { tensor.cast_from(tensor.view()); }, {"overlaps"}));
  EXPECT_TRUE(
      throws_naming([&] { tensor.cast_from(other.view(), {.transpose = true}); }, {"[2]", "transpose"}));
  EXPECT_TRUE(throws_naming([&] { tensor.copy_from(other); }, {"e5m2", "e4m3"}));
  EXPECT_EQ(tensor.read(), (Floats{1, 2}));

  EXPECT_TRUE(throws_naming(
      [] {
        quantized({1}, {1, 1}, {DType::f16, Scaling::flat_128}, {.transpose = true});
      },
      {"flat_128"}));
  EXPECT_TRUE(throws_naming(
      [] {
        quantized(Floats(8), {2, 2, 2}, {DType::e4m3, Scaling::block_128x128}, {.transpose = true});
      },
      {"[2, 2, 2]", "multiples of 128"}));
}

TEST(ScalingTensor, AMoveKeepsTheMemory) {
  auto tensor = std::make_unique<ScalingTensor>(quantized({1, 2}, {2}, {DType::e4m3}));
  const void* codes = tensor->view().data;
  const ScalingTensor moved = std::move(*tensor);
  EXPECT_EQ(moved.view().data, codes);
  EXPECT_TRUE(throws_naming([&] { tensor->read(); }, {"moved from"}));
}

}  // namespace
}  // namespace fp8opt::test
