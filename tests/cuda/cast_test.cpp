// Device::cast and Device::amax on CUDA beside the CPU's, for random formats, shapes, addresses and ranges.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/text.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "tests/support/model.h"
#include "tests/support/scaled.h"

namespace fp8opt::test {
namespace {

using detail::Arrangement;
using detail::Buffer;
using detail::Device;
using detail::Range;
using detail::Storage;
using detail::TensorRef;

// A tensor in one device's memory, whose codes end where their allocation does.
class Tensor {
 public:
  Tensor(const std::shared_ptr<Device>& device, const TensorRef& shape, int offset)
      : codes_(device, detail::code_bytes(shape.dtype, shape.size() - shape.first) + skipped(shape, offset),
               "codes"),
        extra_(device, extra_bytes(shape), "scales or remainders"),
        ref_(shape) {
    ref_.data = codes_.data() + skipped(shape, offset);
    ref_.block_scales = extra_.data();
    ref_.remainder = extra_.data();
  }

  const TensorRef& ref() const { return ref_; }
  std::pair<Bytes, Bytes> read() const { return {codes_.read(), extra_.read()}; }
  void copy_from(const Tensor& other) {
    codes_.write(other.codes_.read());
    extra_.write(other.extra_.read());
  }

 private:
  static std::int64_t extra_bytes(const TensorRef& shape) {
    return detail::traits_of(shape.storage()).remainder_bytes * shape.size() +
           detail::block_scale_bytes(shape.scaling, shape.rows, shape.cols);
  }

  static std::int64_t skipped(const TensorRef& shape, int offset) {
    return offset * detail::code_bytes(shape.dtype, 1);
  }

  Buffer<std::uint8_t> codes_;
  Buffer<std::uint8_t> extra_;
  TensorRef ref_;
};

struct Cast {
  TensorRef source;
  TensorRef destination;
  Range range;
  detail::CastSettings settings;
  bool with_infinities = false;
};

class CudaCast : public testing::Test {
 protected:
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }

  TensorRef random_tensor(std::int64_t rows, std::int64_t cols, bool may_be_flat) {
    std::vector<TensorFormat> formats = narrow_formats();
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16})
      formats.push_back({dtype, Scaling::tensor});
    for (const DType dtype : {DType::f16, DType::ue5m3}) formats.push_back({dtype, Scaling::flat_128});
    std::erase_if(formats, [&](TensorFormat format) {
      return (format.dtype == DType::e2m1 && cols % 2 != 0) ||
             (format.scaling == Scaling::flat_128 && !may_be_flat);
    });
    const TensorFormat format = pick(formats);
    return {.rows = rows, .cols = cols, .dtype = format.dtype, .scaling = format.scaling};
  }

  std::int64_t random_side() { return pick<std::int64_t>({1, 2, 15, 16, 34, 64, 127, 128, 130, 256, 274}); }

  void compare(const Cast& cast) {
    const int source_offset = pick<int>({0, 0, 1, 3});
    const int destination_offset = pick<int>({0, 0, 1, 3});
    const Tensor source(cpu_, cast.source, source_offset);
    fill(source.ref(), cast.with_infinities);

    std::vector<std::pair<Bytes, Bytes>> results;
    std::vector<std::vector<std::uint32_t>> amaxes;
    for (const auto& device : {cpu_, gpu_}) {
      Tensor from(device, cast.source, source_offset);
      from.copy_from(source);
      const Tensor to(device, cast.destination, destination_offset);
      const Buffer<float> scale(device, std::vector{1.7F}, "the scale");
      const Buffer<std::uint32_t> amax(device, 2, "the amax");
      detail::CastSettings settings = cast.settings;
      settings.scale = scale.data();
      device->cast(from.ref(), to.ref(), cast.range, settings);
      device->amax(from.ref(), cast.range, amax.data());
      if (settings.arrangement.any())
        device->arranged_amax(from.ref(), settings.arrangement, amax.data() + 1);
      results.push_back(to.read());
      amaxes.push_back(amax.read());
      for (std::uint32_t& bits : amaxes.back())
        bits = std::min(bits, detail::scalar::kInfinityBits + 1);  // any NaN
    }
    const auto describe = [](const TensorRef& tensor) {
      return fmt::format("{} x {} {}", tensor.rows, tensor.cols, label({tensor.dtype, tensor.scaling}));
    };
    SCOPED_TRACE(fmt::format("{} to {}, elements {} to {}", describe(cast.source), describe(cast.destination),
                             cast.range.begin, cast.range.end));
    EXPECT_TRUE(results[1] == results[0]);
    EXPECT_EQ(amaxes[1], amaxes[0]);
  }

  // Which NaN an operation makes differs between processors, and shows in f32.
  void compare_with_random_settings(Cast cast) {
    cast.settings.stochastic = pick<bool>({false, true});
    cast.settings.noise = detail::noise_key(random_(), 0, 0);
    cast.with_infinities = random_() % 4 == 0 && cast.destination.dtype != DType::f32;
    compare(cast);
  }

  std::mt19937 random_{1};

 private:
  void fill(const TensorRef& tensor, bool with_infinities) {
    const Range range{tensor.first, tensor.size()};
    std::vector<float> values = gaussian(range.size(), random_());
    for (float& value : values) {
      value = std::ldexp(value, -static_cast<int>(random_() % 12));
      if (with_infinities && random_() % 999 == 0) value *= INFINITY;
    }
    cpu_->cast(detail::float_ref(values.data(), tensor, range), tensor, range, {});
  }

  std::shared_ptr<Device> cpu_ = detail::make_device({.threads = 1});
  std::shared_ptr<Device> gpu_ = detail::make_device(test_context());
};

TEST_F(CudaCast, BetweenAnyTwoFormats) {
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    const std::int64_t rows = random_side();
    const std::int64_t cols = random_side();
    Cast cast{random_tensor(rows, cols, true), random_tensor(rows, cols, true)};
    const std::int64_t granule = detail::granule_of(cast.destination);
    cast.range = {round % 2 == 0 && granule < rows * cols ? granule : 0, rows * cols};
    compare_with_random_settings(cast);
  }
}

TEST_F(CudaCast, StateThatIsNotFiniteHasTheSameBytes) {
  // An E4M3 source holds NaNs, and zeros, which make more of them.
  for (const DType dtype : {DType::f32, DType::e4m3}) {
    const TensorRef source{.rows = 1, .cols = 9000, .dtype = dtype};
    for (int storage = detail::kDTypeCount; storage < static_cast<int>(Storage::none); ++storage) {
      TensorRef state{.rows = source.rows, .cols = source.cols};
      state.keep_as(static_cast<Storage>(storage));
      if (!detail::is_among(state.kept, detail::kWritableStorages)) continue;
      for (const bool stochastic : {false, true}) {
        compare({source, state, source.all(), {.stochastic = stochastic, .noise = {0x9E3779B9, 7}}, true});
      }
    }
  }
}

TEST_F(CudaCast, FromEveryMasterToAnyFormat) {
  for (int storage = detail::kDTypeCount; storage < static_cast<int>(Storage::none); ++storage) {
    if (!detail::is_among(static_cast<Storage>(storage), detail::kMasterStorages)) continue;
    for (int round = 0; round < 20 && !HasFailure(); ++round) {
      TensorRef master{.rows = random_side(), .cols = random_side()};
      master.keep_as(static_cast<Storage>(storage));
      const Arrangement arrangement{.transpose = round % 2 == 0};
      const TensorRef destination = arrangement.transpose ? random_tensor(master.cols, master.rows, false)
                                                          : random_tensor(master.rows, master.cols, true);
      compare_with_random_settings({master, destination, master.all(), {.arrangement = arrangement}});
    }
  }
}

TEST_F(CudaCast, FromAnyRangeToFloats) {
  for (int round = 0; round < 150 && !HasFailure(); ++round) {
    const TensorRef source = random_tensor(random_side(), random_side(), true);
    const std::int64_t begin = random_() % source.size();
    const std::int64_t end = begin + 1 + random_() % (source.size() - begin);
    compare({source, {.rows = source.rows, .cols = source.cols}, {begin, end}});
  }
}

TEST_F(CudaCast, TransposedAndTransformed) {
  for (int round = 0; round < 150 && !HasFailure(); ++round) {
    const Arrangement arrangement{.transpose = round % 3 != 0, .hadamard = round % 3 != 1};
    const std::int64_t rows = random_side();
    const std::int64_t cols = random_side();
    const TensorRef source = random_tensor(rows, cols, true);
    const TensorRef destination =
        arrangement.transpose ? random_tensor(cols, rows, false) : random_tensor(rows, cols, false);
    compare_with_random_settings({source, destination, source.all(), {.arrangement = arrangement}});
  }
}

// As a rank casts its shard: from a row that is a multiple of the block's width, across the matrices' edges.
TEST_F(CudaCast, SomeRowsOfAStack) {
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    const auto matrix_rows = pick<std::int64_t>({48, 128, 160, 256});
    const auto cols = pick<std::int64_t>({16, 128, 144});
    const TensorRef destination = random_tensor(3 * cols, matrix_rows, false);
    const std::int64_t width = std::max(detail::block_of(destination.scaling).cols, 16);
    if (matrix_rows % width != 0 || cols % width != 0) continue;
    const std::int64_t steps = 3 * matrix_rows / width;
    const std::int64_t first = random_() % steps;
    const std::int64_t last = first + 1 + random_() % (steps - first);
    compare_with_random_settings({random_tensor(3 * matrix_rows, cols, true),
                                  destination,
                                  {first * width * cols, last * width * cols},
                                  {.arrangement = detail::transposing_into(destination)}});
  }
}

TEST_F(CudaCast, AShardAcrossElement2To32) {
  constexpr std::int64_t kEdge = std::int64_t{1} << 32;
  TensorRef source{.first = kEdge - 1024, .rows = 1, .cols = kEdge + 777, .dtype = DType::bf16};
  for (const DType dtype : {DType::e4m3, DType::hif8}) {
    TensorRef destination = source;
    destination.dtype = dtype;
    compare({source, destination, {source.first, source.size()}, {.stochastic = true, .noise = {12345, 6}}});
  }
}

}  // namespace
}  // namespace fp8opt::test
