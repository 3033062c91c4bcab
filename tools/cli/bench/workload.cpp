#include "tools/cli/bench/workload.h"

#include <algorithm>
#include <random>

#include "base/text.h"
#include "tools/bench/gpt2_shapes.h"

namespace fp8opt::cli {
namespace {

using tools::gpt2_shapes;
using tools::Shape;

constexpr std::int64_t kAlignment = 64;

std::vector<Shape> shapes_of(const std::string& name) {
  if (name == "small-tensors") return {10000, Shape{256}};
  if (name == "1.2b") return gpt2_shapes(22, 2048);
  return name == "tiny" ? std::vector<Shape>{{256, 768}, {768}} : gpt2_shapes();
}

std::int64_t size_of(const Shape& shape) { return detail::element_count(shape, "the benchmark"); }

// Each piece starts elsewhere in a small pool of values, so that no two rows are alike.
void fill_gaussian(detail::Device& device, const detail::TensorRef& tensor, const detail::Buffer<float>& pool,
                   std::mt19937& random) {
  const auto piece = static_cast<std::int64_t>(pool.size() / 2);
  for (std::int64_t begin = 0; begin < tensor.size(); begin += piece) {
    const detail::Range range{begin, std::min(begin + piece, tensor.size())};
    device.cast(detail::float_ref(pool.data() + random() % piece, tensor, range), tensor, range, {});
  }
}

}  // namespace

std::vector<std::string> workload_names() { return {"gpt2", "1.2b", "small-tensors", "tiny"}; }

Workload::Workload(const std::string& name, const WorkloadFormats& formats, const Context& context)
    : device_(detail::make_device(context)) {
  const std::vector<Shape> shapes = shapes_of(name);
  const DType vectors = detail::format_of(formats.matrices).bits <= 8 ? DType::bf16 : formats.matrices;
  const auto lay_out = [&] {
    parameters_.clear();
    used_ = bytes_ = 0;
    for (const Shape& shape : shapes) {
      Parameter parameter{.name = fmt::format("tensor.{}", parameters_.size()), .shape = shape};
      const bool is_embedding = parameters_.size() < 2;
      parameter.weight = shape.size() == 2 && !(is_embedding && formats.wide_embeddings)
                             ? take(shape, formats.matrices, formats.scaling)
                             : take(shape, vectors, Scaling::tensor_pow2);
      parameters_.push_back(std::move(parameter));
    }
    for (Parameter& parameter : parameters_) {
      // The first masters are the gradients' values, which saves an array.
      parameter.initial = parameter.grad = take(parameter.shape, formats.gradients, Scaling::tensor_pow2);
    }
  };
  lay_out();  // only to learn the size
  memory_ = {device_, static_cast<std::size_t>(used_), "weights and gradients"};
  device_->zero(memory_.data(), memory_.size());
  lay_out();

  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> values(std::size_t{1} << 18);
  std::ranges::generate(values, [&] { return normal(random); });
  const detail::Buffer<float> pool(device_, values, "random values");
  for (const Parameter& parameter : parameters_) {
    const detail::TensorRef grad = detail::make_ref(parameter.grad, parameter.shape, parameter.name);
    fill_gaussian(*device_, grad, pool, random);
    const float scale_inv = 0.5F;
    if (grad.scale_inv != nullptr) device_->upload(grad.scale_inv, &scale_inv, sizeof scale_inv);
    elements_ += grad.size();
  }
}

TensorView Workload::take(const Shape& shape, DType dtype, Scaling scaling) {
  const auto piece = [&](std::int64_t bytes) {
    std::uint8_t* start = bytes == 0 || memory_.size() == 0 ? nullptr : memory_.data() + used_;
    used_ += detail::round_up(bytes, kAlignment);
    bytes_ += bytes;
    return start;
  };
  const std::int64_t size = size_of(shape);
  const bool has_tensor_scale =
      detail::has_blocks(scaling) ? dtype == DType::e2m1 : detail::format_of(dtype).bits == 8;
  void* codes = piece(detail::code_bytes(dtype, size));
  void* scale_inv = piece(has_tensor_scale ? sizeof(float) : 0);
  void* block_scales = piece(detail::block_scale_bytes(scaling, size / shape.back(), shape.back()));
  return {codes, dtype, static_cast<float*>(scale_inv), scaling, block_scales};
}

}  // namespace fp8opt::cli
