// The masters of the compact state, over all their codes.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/reference_codec.h"
#include "tests/support/scaled.h"

namespace fp8opt::test {
namespace {

using detail::Storage;

detail::TensorRef row_of(void* data, std::int64_t size) { return {.data = data, .rows = 1, .cols = size}; }

// Each finite weight, with the values around it that a byte can tell apart. Half a step goes away from zero.
TEST(ByteRemainder, KeepsEightMoreBitsBesideTheNearestWeight) {
  for (const Storage storage : {Storage::split_bf16_8, Storage::split_f16_8}) {
    const DType dtype = detail::traits_of(storage).code;
    std::vector<float> masters;
    std::vector<std::uint16_t> weights;
    for (std::uint32_t code = 0; code_value(dtype, code) < largest_value(dtype); ++code) {
      const float below = code_value(dtype, code);
      for (const std::uint32_t part : {0U, 1U, 127U, 128U, 255U, code % 256}) {
        const std::uint32_t sign = (code + part) % 2;
        masters.push_back(
            static_cast<float>((sign == 0 ? 1 : -1) * (below + step_at(dtype, below) * part / 256)));
        weights.push_back(static_cast<std::uint16_t>(sign << 15 | (code + part / 128)));
      }
    }
    const std::int64_t size = std::ssize(masters);
    for (const Context& context : every_context()) {
      const auto device = detail::make_device(context);
      const auto source = make_buffer(masters, context);
      const auto codes = make_buffer(std::vector<std::uint16_t>(size), context);
      const auto remainders = make_buffer(std::vector<std::uint8_t>(size), context);
      detail::TensorRef split = row_of(codes.data(), size);
      split.keep_as(storage);
      split.remainder = remainders.data();
      device->cast(row_of(source.data(), size), split, split.all(), {});
      EXPECT_TRUE(codes.read() == weights) << detail::name_of(dtype);
      EXPECT_TRUE(detail::download_floats(device, split, split.all()) == masters) << detail::name_of(dtype);
    }
  }
}

TEST(ByteRemainder, HidesNoOverflowOrNan) {
  const std::vector<float> masters{65519.875F, 65520, -1e30F, INFINITY, NAN};
  for (const Context& context : every_context()) {
    const auto device = detail::make_device(context);
    const auto source = make_buffer(masters, context);
    const auto codes = make_buffer(std::vector<std::uint16_t>(5), context);
    const auto remainders = make_buffer(std::vector<std::uint8_t>(5), context);
    detail::TensorRef split = row_of(codes.data(), 5);
    split.keep_as(Storage::split_f16_8);
    split.remainder = remainders.data();
    device->cast(row_of(source.data(), 5), split, split.all(), {});
    EXPECT_EQ(codes.read(), (std::vector<std::uint16_t>{0x7BFF, 0x7C00, 0xFC00, 0x7C00, 0x7FFF}));
    std::vector<float> kept = detail::download_floats(device, split, split.all());
    EXPECT_TRUE(std::isnan(kept.back()));
    kept.pop_back();
    EXPECT_EQ(kept, (std::vector<float>{65519.875F, INFINITY, -INFINITY, INFINITY}));
  }
}

// The CPU has a kernel of its own for this. The master holds every code, in order and then shuffled, under
// scales that differ from block to block.
TEST(IntegerMaster, CastsAsItsValues) {
  const Shape shape{260, 512};
  std::vector<std::int16_t> integers(shape[0] * shape[1]);
  std::vector<std::uint8_t> scale_codes(integers.size() / 128);
  for (std::size_t i = 0; i < scale_codes.size(); ++i) scale_codes[i] = 90 + detail::mix64(i) % 24;
  scale_codes[2] = 0;
  scale_codes[10] = 255;
  std::vector<float> values(integers.size());
  for (std::size_t i = 0; i < integers.size(); ++i) {
    integers[i] = static_cast<std::int16_t>(i / 32 == 3000 ? 0 : i < 65536 ? i : i * 40503);
    const int code = scale_codes[i / 128];
    values[i] = code == 255 ? NAN : std::ldexp(static_cast<float>(integers[i]), code - 127);
  }
  for (const Context& context : every_context()) {
    const auto codes = make_buffer(integers, context);
    const auto scales = make_buffer(scale_codes, context);
    detail::TensorRef master{
        .data = codes.data(), .block_scales = scales.data(), .rows = shape[0], .cols = shape[1]};
    master.keep_as(Storage::scaled_i16);
    for (const Scaling scaling : {Scaling::mxfp8, Scaling::block_128x128, Scaling::block_1x128}) {
      const ScalingTensor weight(shape, DType::e4m3, scaling, context);
      detail::make_device(context)->cast(master, detail::make_ref(weight.view(), shape, "weight"),
                                         master.all(), {});
      EXPECT_TRUE(stored(weight) == stored(quantized(values, shape, {DType::e4m3, scaling})))
          << detail::name_of(scaling);
    }
  }
}

TEST(IntegerMaster, IsNoFormatForAView) {
  EXPECT_THROW(ScalingTensor({128}, DType::i16, Scaling::flat_128, test_context()), ArgumentError);
}

}  // namespace
}  // namespace fp8opt::test
