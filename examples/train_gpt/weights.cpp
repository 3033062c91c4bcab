#include "weights.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

namespace gpt {
namespace {

using fp8opt::DType;

std::int64_t size_of(const std::vector<std::int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

// "blocks.3.mlp.up" gives "blocks.mlp.up".
std::string without_block_number(std::string name) {
  if (!name.starts_with("blocks.")) return name;
  const std::size_t dot = name.find('.');
  return name.erase(dot, name.find('.', dot + 1) - dot);
}

std::size_t gradient_bytes_of(const fp8opt::Parameter& parameter) {
  return size_of(parameter.shape) * (parameter.grad.dtype == DType::f32 ? 4 : 2);
}

}  // namespace

Weights::Weights(const fp8opt::Recipe& recipe, std::int64_t layers, std::uint64_t seed,
                 fp8opt::GradientMode gradients)
    : policy_{recipe, layers}, seed_(seed), lends_gradients_(gradients == fp8opt::GradientMode::borrowed) {}

FloatWeight Weights::add_float(const std::string& name, const std::vector<std::int64_t>& shape,
                               Distribution initial) {
  fp8opt::Parameter& parameter = add(name, shape, initial, -1);
  parameter.weight = std::exchange(parameter.initial, {});
  allocate_gradient(parameter, DType::f32);
  parameter.group = kNoDecay;
  return {static_cast<float*>(parameter.weight.data), static_cast<float*>(parameter.grad.data)};
}

LinearWeight Weights::add_linear(const std::string& name, std::int64_t out, std::int64_t in, float deviation,
                                 std::int64_t expert) {
  fp8opt::Parameter& parameter = add(name, {out, in}, {0, deviation}, expert);
  const fp8opt::WeightChoice choice = policy_.choose(name, parameter.shape);
  parameter.weight = allocate({out, in}, choice.stored);
  // Its blocks run along rows, so the backward product needs a copy with blocks the other way.
  if (choice.stored.scaling == fp8opt::Scaling::mxfp8)
    parameter.transposed = allocate({in, out}, choice.stored);

  const fp8opt::Recipe& recipe = policy_.recipe;
  const bool wide_grads = recipe.grad_reduce_in_fp32 && !recipe.fp16;
  allocate_gradient(parameter, wide_grads ? DType::f32 : recipe.dtype());

  if (choice.low_precision()) ++low_precision_matrices_;
  return {{parameter.weight, parameter.transposed}, {parameter.grad}, choice.low_precision()};
}

void Weights::hand_over(const std::string& module, const GradientTaker& take) {
  if (lends_gradients_) return;
  const std::string prefix = module + ".";
  for (const fp8opt::Parameter& parameter : parameters_) {
    if (parameter.name != module && !parameter.name.starts_with(prefix)) continue;
    take(parameter);
    std::memset(parameter.grad.data, 0, gradient_bytes_of(parameter));
  }
}

std::int64_t Weights::gradient_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [name, room] : gradients_) bytes += room.size() * sizeof(float);
  return static_cast<std::int64_t>(bytes);
}

fp8opt::Parameter& Weights::add(const std::string& name, const std::vector<std::int64_t>& shape,
                                Distribution initial, std::int64_t expert) {
  fp8opt::Parameter& parameter = parameters_.emplace_back();
  parameter.name = name;
  parameter.shape = shape;
  parameter.expert = expert;
  parameter.initial = allocate(shape, {DType::f32});

  const std::string key = std::to_string(seed_) + name + std::to_string(expert);
  std::seed_seq seeds(key.begin(), key.end());
  std::mt19937_64 random(seeds);
  std::normal_distribution<float> normal;
  std::generate_n(static_cast<float*>(parameter.initial.data), size_of(shape),
                  [&] { return initial.mean + initial.deviation * normal(random); });
  return parameter;
}

fp8opt::TensorView Weights::allocate(const std::vector<std::int64_t>& shape, fp8opt::TensorFormat format) {
  switch (format.dtype) {
    case DType::f32: return {plain_.emplace_back(size_of(shape)).data(), format.dtype};
    case DType::f16:
    case DType::bf16: return {plain_.emplace_back((size_of(shape) + 1) / 2).data(), format.dtype};
    default: return scaled_.emplace_back(shape, format.dtype, format.scaling).view();
  }
}

void Weights::allocate_gradient(fp8opt::Parameter& parameter, DType dtype) {
  const std::string name = lends_gradients_ ? parameter.name : without_block_number(parameter.name);
  std::vector<float>& room = gradients_[name + " " + std::to_string(parameter.expert)];
  parameter.grad.dtype = dtype;
  room.resize((gradient_bytes_of(parameter) + sizeof(float) - 1) / sizeof(float));
  parameter.grad.data = room.data();
}

}  // namespace gpt
