#include "tools/bench/gpu/workload.h"

#include <algorithm>
#include <cstring>

namespace fp8opt::tools {
namespace {

constexpr float kLargestWeight = 0.06F;
constexpr float kLargestGradient = 0x1p-15F;  // keeps the norm of 2^30 of them under 1
constexpr float kFp8GradientScale = 0x1p23F;

std::int64_t elements_in(const Shape& shape) { return detail::element_count(shape, "a tensor"); }

}  // namespace

std::vector<float> random_values(std::int64_t count, float limit, std::uint64_t seed) {
  std::vector<float> values(count);
  std::uint64_t counter = detail::mix64(seed);
  for (float& value : values) {
    const std::uint64_t bits = detail::mix64(++counter);
    const auto first = static_cast<float>(static_cast<std::int32_t>(bits));
    const auto second = static_cast<float>(static_cast<std::int32_t>(bits >> 32));
    value = (first + second) * 0x1p-32F * limit;
  }
  return values;
}

std::vector<std::uint32_t> state_of(const FP8Optimizer& optimizer, const std::string& name,
                                    const std::vector<std::string>& slots) {
  std::vector<std::uint32_t> bits;
  const auto append = [&](const std::vector<float>& values) {
    bits.resize(bits.size() + values.size());
    std::memcpy(&bits[bits.size() - values.size()], values.data(), values.size() * sizeof(float));
  };
  append(optimizer.read_master(name));
  for (const std::string& slot : slots) append(optimizer.read_slot(name, slot));
  return bits;
}

Workload::Workload(const std::vector<TensorKind>& kinds, const Context& context)
    : device_(detail::make_device(context)) {
  lay_out(kinds);  // without memory, which only adds up its size
  memory_ = {device_, static_cast<std::size_t>(used_), "weights and gradients"};
  lay_out(kinds);
  Parameter* next = parameters_.data();
  for (const TensorKind& kind : kinds) {
    fill(kind, next);
    next += kind.count;
  }
}

std::vector<std::uint8_t> Workload::read_weight(std::size_t parameter) const {
  const detail::Range range = weight_bytes_.at(parameter);
  std::vector<std::uint8_t> bytes(range.size());
  device_->download(bytes.data(), memory_.data() + range.begin, bytes.size());
  return bytes;
}

void Workload::lay_out(const std::vector<TensorKind>& kinds) {
  used_ = 0;
  parameters_.clear();
  weight_bytes_.clear();
  for (const TensorKind& kind : kinds) {
    for (std::int64_t left = kind.count - 1; left >= 0; --left) {
      Parameter& parameter = parameters_.emplace_back();
      parameter.name = std::to_string(&kind - kinds.data()) + "." + std::to_string(left);
      parameter.shape = kind.shape;
      const std::int64_t start = used_;
      parameter.weight = take_view(kind.shape, kind.weight, kind.scaling, kind.misaligned);
      if (kind.transposed) {
        parameter.transposed = take_view({kind.shape[1], kind.shape[0]}, kind.weight, kind.scaling, false);
      }
      weight_bytes_.push_back({start, used_});
      parameter.grad = take_view(kind.shape, kind.grad, Scaling::tensor, kind.misaligned);
    }
  }
}

std::uint8_t* Workload::take(std::int64_t bytes, std::int64_t offset) {
  constexpr std::int64_t kAlignment = 512;  // that of PyTorch's allocator
  const std::int64_t start = used_ + offset;
  used_ += detail::round_up(offset + bytes, kAlignment);
  return memory_.data() == nullptr ? nullptr : memory_.data() + start;
}

TensorView Workload::take_view(const Shape& shape, DType dtype, Scaling scaling, bool misaligned) {
  const std::int64_t size = elements_in(shape);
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

void Workload::fill(const TensorKind& kind, Parameter* parameters) {
  const std::int64_t size = elements_in(kind.shape);
  initial_.emplace_back(device_, random_values(size, kLargestWeight, 1), "initial weights");
  std::vector<float> values = random_values(size, kLargestGradient, 2);
  for (std::int64_t row = 0; kind.sparse && row < kind.shape[0]; ++row) {
    if (row % 8 != 0) std::fill_n(&values[row * kind.shape[1]], kind.shape[1], 0.0F);
  }
  const detail::Buffer<float> gradient(device_, values, "a gradient");
  const float scale = detail::format_of(kind.grad).bits == 8 ? kFp8GradientScale : 1;
  const detail::Buffer<float> scales(device_, std::vector{scale, 1 / scale}, "a gradient's scale");

  for (Parameter* parameter = parameters; parameter != parameters + kind.count; ++parameter) {
    parameter->initial = {initial_.back().data(), DType::f32};
    const detail::TensorRef grad = detail::make_ref(parameter->grad, kind.shape, "a gradient");
    device_->cast(detail::float_ref(gradient.data(), grad, grad.all()), grad, grad.all(),
                  {.scale = scales.data()});
    if (grad.scale_inv != nullptr) device_->copy(grad.scale_inv, scales.data() + 1, sizeof(float));
  }
}

}  // namespace fp8opt::tools
