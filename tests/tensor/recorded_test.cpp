// Every recipe against other implementations, byte for byte, on random, ragged and degenerate tensors.
#include <gtest/gtest.h>

#include <bit>

#include "tests/support/scaled.h"
#include "tests/tensor/recording.h"

namespace fp8opt::test {
namespace {

// The same as sample() in tools/dev/record_casts.py.
std::vector<float> sample(const std::string& kind, std::int64_t rows, std::int64_t cols) {
  std::vector<float> values(rows * cols);
  for (std::uint64_t index = 0; index < values.size(); ++index) {
    const std::uint64_t random = detail::mix64(index + 1);
    const std::uint64_t dip = random >> 32 & 7;
    const std::uint64_t row = index / cols;
    std::uint64_t mantissa = random & 0x7FFFFF;
    std::uint64_t exponent = 120 + detail::mix64(index / 32 + 1) % 6 - dip;
    if (kind == "short") mantissa &= 0x7C0000;
    if (kind == "tiny") exponent = 0;
    if (kind == "extreme") {
      exponent = std::max(std::min<std::uint64_t>(row, 254), dip) - dip;
      if (row % 8 == 0) mantissa = 0x600000;
    }
    if (kind == "zero" || (kind == "extreme" && row % 16 == 5)) exponent = mantissa = 0;
    values[index] =
        std::bit_cast<float>(static_cast<std::uint32_t>(random >> 63 << 31 | exponent << 23 | mantissa));
  }
  return values;
}

void check_recorded_case(DType dtype, std::istream& line) {
  const Scaling scaling = detail::scaling_named(next_field<std::string>(line)).value_or(Scaling::delayed);
  const auto kind = next_field<std::string>(line);
  const Shape source{next_field<std::int64_t>(line), next_field<std::int64_t>(line)};
  const auto arrangement = next_field<std::string>(line);
  std::vector<std::uint32_t> expected(4);
  for (std::uint32_t& digest : expected) line >> digest;

  const CastOptions options{.transpose = arrangement == "transpose" || arrangement == "both",
                            .hadamard = arrangement == "hadamard" || arrangement == "both"};
  const Shape shape = options.transpose ? Shape{source[1], source[0]} : source;
  const std::vector<float> values = sample(kind, source[0], source[1]);
  for (const Context& context : every_context()) {
    const ScalingTensor tensor = quantized(values, shape, {dtype, scaling}, options, context);
    const Stored bytes = stored(tensor, context);
    const std::vector actual{crc32(bytes.codes), crc32(bytes.block_scales),
                             crc32(std::vector{bytes.scale_inv}), crc32(tensor.read())};
    EXPECT_EQ(actual, expected) << "codes, block scales, scale_inv and values; instruction set "
                                << static_cast<int>(context.instruction_set);
  }
}

class Recorded : public testing::TestWithParam<DType> {};

TEST_P(Recorded, CodesScalesAndValuesMatch) {
  auto lines = recorded_lines("recipe " + std::string(detail::name_of(GetParam())));
  ASSERT_GE(lines.size(), 16U);
  for (std::istringstream& line : lines) {
    SCOPED_TRACE(line.str());
    check_recorded_case(GetParam(), line);
  }
}

INSTANTIATE_TEST_SUITE_P(Recipes, Recorded,
                         testing::Values(DType::f16, DType::e4m3, DType::e5m2, DType::e2m1, DType::hif8),
                         [](const auto& test) { return std::string(detail::name_of(test.param)); });

}  // namespace
}  // namespace fp8opt::test
