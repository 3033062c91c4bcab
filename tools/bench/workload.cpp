#include "tools/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace fp8opt::tools {
namespace {

constexpr float kWeightDeviation = 0.02F;
constexpr float kSmallDeviation = 0x1p-16F;

// Fills tensors of any size from a small pool of values in the device's memory.
class RandomPool {
 public:
  RandomPool(const std::shared_ptr<detail::Device>& device, float deviation)
      : device_(*device), values_(device, random_values(2 * kPiece, deviation), "random values") {
    const float scale = std::ldexp(1.0F, 6 - std::ilogb(deviation));  // makes the deviation 64 to 128
    fp8_scales_ = {device, std::vector{scale, 1 / scale}, "a gradient's scale"};
  }

  // Each piece starts elsewhere in the pool, so that no two rows are alike.
  void fill(const detail::TensorRef& tensor, std::uint32_t seed) const {
    std::minstd_rand random(seed + 1);
    const float* scale = tensor.scale_inv != nullptr ? fp8_scales_.data() : nullptr;
    for (std::int64_t begin = 0; begin < tensor.size(); begin += kPiece) {
      const detail::Range range{begin, std::min(begin + kPiece, tensor.size())};
      const float* piece = values_.data() + random() % kPiece;
      device_.cast(detail::float_ref(piece, tensor, range), tensor, range, {.scale = scale});
    }
    if (scale != nullptr) device_.copy(tensor.scale_inv, scale + 1, sizeof(float));
  }

 private:
  static constexpr std::int64_t kPiece = 1 << 17;

  detail::Device& device_;
  detail::Buffer<float> values_;
  detail::Buffer<float> fp8_scales_;
};

void keep_every_eighth_row(detail::Device& device, const TensorKind& kind, void* grad) {
  auto* rows = static_cast<std::uint8_t*>(grad);
  const std::int64_t row_bytes = detail::code_bytes(kind.grad, kind.shape[1]);
  for (std::int64_t row = 1; row < kind.shape[0]; row += 8) {
    device.zero(rows + row * row_bytes, std::min<std::int64_t>(7, kind.shape[0] - row) * row_bytes);
  }
}

}  // namespace

std::vector<float> random_values(std::int64_t count, float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

std::vector<TensorKind> kinds_of(const std::vector<Shape>& shapes, DType matrices) {
  const DType vectors = detail::format_of(matrices).bits <= 8 ? DType::bf16 : matrices;
  std::vector<TensorKind> kinds;
  kinds.reserve(shapes.size());
  for (const Shape& shape : shapes) kinds.push_back({shape, 1, shape.size() == 2 ? matrices : vectors});
  return kinds;
}

Workload::Workload(const std::vector<TensorKind>& kinds, const Context& context,
                   const WorkloadOptions& options)
    : options_(options), device_(detail::make_device(context)) {
  lay_out(kinds);  // without memory, which only adds up its size
  memory_ = {device_, static_cast<std::size_t>(used_), "weights and gradients"};
  device_->zero(memory_.data(), memory_.size());  // makes the pages resident before any memory is measured
  lay_out(kinds);
  fill(kinds);
}

std::vector<std::uint8_t> Workload::read_weight(std::size_t parameter) const {
  const detail::Range range = weight_bytes_.at(parameter);
  std::vector<std::uint8_t> bytes(range.size());
  device_->download(bytes.data(), memory_.data() + range.begin, bytes.size());
  return bytes;
}

// All weights come first, and then all gradients.
void Workload::lay_out(const std::vector<TensorKind>& kinds) {
  used_ = bytes_ = elements_ = 0;
  parameters_.clear();
  weight_bytes_.clear();
  for (const TensorKind& kind : kinds) {
    elements_ += kind.count * detail::element_count(kind.shape, "a tensor");
    for (std::int64_t left = kind.count - 1; left >= 0; --left) {
      Parameter& parameter = parameters_.emplace_back();
      parameter.name = "tensor." + std::to_string(&kind - kinds.data());
      if (left > 0) parameter.name += "." + std::to_string(left);
      parameter.shape = kind.shape;
      const std::int64_t start = used_;
      parameter.weight = take_view(kind.shape, kind.weight, kind.scaling, kind.misaligned);
      if (kind.transposed) {
        parameter.transposed = take_view({kind.shape[1], kind.shape[0]}, kind.weight, kind.scaling, false);
      }
      weight_bytes_.push_back({start, used_});
    }
  }
  Parameter* parameter = parameters_.data();
  for (const TensorKind& kind : kinds) {
    for (std::int64_t index = 0; index < kind.count; ++index, ++parameter) {
      parameter->grad = take_view(kind.shape, kind.grad, Scaling::tensor_pow2, kind.misaligned);
    }
  }
}

std::uint8_t* Workload::take(std::int64_t bytes, std::int64_t offset) {
  const std::int64_t start = used_ + offset;
  used_ += detail::round_up(offset + bytes, options_.alignment);
  bytes_ += bytes;
  return memory_.data() == nullptr ? nullptr : memory_.data() + start;
}

TensorView Workload::take_view(const Shape& shape, DType dtype, Scaling scaling, bool misaligned) {
  const std::int64_t size = detail::element_count(shape, "a tensor");
  TensorView view{take(detail::code_bytes(dtype, size), misaligned ? detail::code_bytes(dtype, 1) : 0), dtype,
                  nullptr, scaling};
  if (detail::format_of(dtype).bits < 16 && detail::takes_tensor_scale(dtype, scaling)) {
    view.scale_inv = reinterpret_cast<float*>(take(sizeof(float)));
  }
  if (detail::has_blocks(scaling)) {
    view.block_scales = take(detail::block_scale_bytes(scaling, size / shape.back(), shape.back()));
  }
  return view;
}

void Workload::fill(const std::vector<TensorKind>& kinds) {
  const RandomPool weights(device_, kWeightDeviation);
  const RandomPool gradients(device_, options_.small_gradients ? kSmallDeviation : kWeightDeviation);
  Parameter* parameter = parameters_.data();
  std::uint32_t seed = 0;
  for (const TensorKind& kind : kinds) {
    TensorView initial{nullptr, DType::f32};
    if (options_.small_gradients) {
      const auto size = static_cast<std::size_t>(detail::element_count(kind.shape, "a tensor"));
      initial.data = initial_.emplace_back(device_, size, "initial weights").data();
      weights.fill(detail::make_ref(initial, kind.shape, "initial weights"), ++seed);
    }
    ++seed;
    for (std::int64_t index = 0; index < kind.count; ++index, ++parameter) {
      gradients.fill(detail::make_ref(parameter->grad, kind.shape, "a gradient"), seed);
      if (kind.sparse) keep_every_eighth_row(*device_, kind, parameter->grad.data);
      parameter->initial = parameter->grad;
      if (options_.small_gradients) parameter->initial = initial;
    }
  }
  device_->wait();  // for the casts, which read the pools
}

}  // namespace fp8opt::tools
