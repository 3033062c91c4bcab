#include "tests/support/model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "tests/support/reference_codec.h"

namespace fp8opt::test {
namespace {

constexpr std::int64_t kGuardBytes = 64;
constexpr std::uint8_t kGuard = 0xFF;  // NaN in every format, so a stray read shows too

Bytes bytes_of(const std::vector<float>& values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  return {bytes, bytes + values.size() * sizeof(float)};
}

}  // namespace

TestArray::TestArray(const Context& context, DType dtype, std::int64_t size, int offset)
    : device_(detail::make_device(context)),
      dtype_(dtype),
      start_(kGuardBytes + detail::code_bytes(dtype, offset)),
      bytes_(detail::code_bytes(dtype, size)),
      memory_(device_, Bytes(start_ + bytes_ + kGuardBytes, kGuard), "test data"),
      scale_inv_(device_, std::vector{1.0F}, "test data") {
  device_->zero(data(), bytes_);
}

TensorView TestArray::view() const {
  return {data(), dtype_, detail::format_of(dtype_).bits == 8 ? scale_inv_.data() : nullptr};
}

void TestArray::write(const std::vector<float>& values, float scale_inv) {
  const std::int64_t width = detail::code_bytes(dtype_, 1);
  if (width == 1) write_scale_inv(scale_inv);
  Bytes all(values.size() * width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t code = nearest_code(dtype_, width == 1 ? values[i] / scale_inv : values[i]);
    std::memcpy(&all[i * width], &code, width);
  }
  device_->upload(data(), all.data(), all.size());
}

void TestArray::write_code(std::int64_t index, std::uint32_t code) {
  device_->upload(data() + detail::code_bytes(dtype_, index), &code, detail::code_bytes(dtype_, 1));
}

void TestArray::copy_from(const TestArray& other) {
  device_->upload(data(), other.codes().data(), bytes_);
  write_scale_inv(other.scale_inv());
}

Bytes TestArray::codes() const {
  Bytes all(bytes_);
  device_->download(all.data(), data(), bytes_);
  return all;
}

std::vector<float> TestArray::read() const {
  const Bytes all = codes();
  const std::int64_t width = detail::code_bytes(dtype_, 1);
  const float scale = scale_inv();
  std::vector<float> values(all.size() / width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint32_t code = 0;
    std::memcpy(&code, &all[i * width], width);
    values[i] = code_value(dtype_, code) * scale;
  }
  return values;
}

bool TestArray::guards_intact() const {
  const Bytes all = memory_.read();
  const auto is_guard = [](std::uint8_t byte) { return byte == kGuard; };
  return std::all_of(all.begin(), all.begin() + start_, is_guard) &&
         std::all_of(all.end() - kGuardBytes, all.end(), is_guard);
}

Model::Model(const std::vector<TensorSpec>& specs, const Context& context) : context_(context) {
  for (const TensorSpec& spec : specs) {
    const std::int64_t size = std::ssize(spec.initial);
    tensors_.push_back({{},
                        {context, spec.weight, size, spec.offset},
                        {context, spec.grad, size, spec.offset},
                        {context, DType::f32, size, spec.offset}});
    TestTensor& tensor = tensors_.back();
    tensor.initial.write(spec.initial);
    tensor.parameter.name = spec.name;
    tensor.parameter.shape = {size};
    tensor.parameter.weight = tensor.weight.view();
    tensor.parameter.grad = tensor.grad.view();
    tensor.parameter.initial = tensor.initial.view();
    tensor.parameter.group = spec.group;
  }
}

void Model::make_slices_of_matrices() {
  for (TestTensor& tensor : tensors_) tensor.parameter.place.whole_shape = {2, tensor.parameter.shape.at(0)};
}

std::vector<Parameter> Model::parameters() const {
  std::vector<Parameter> all;
  all.reserve(tensors_.size());
  for (const TestTensor& tensor : tensors_) all.push_back(tensor.parameter);
  return all;
}

std::vector<Bytes> Model::snapshot(const FP8Optimizer& optimizer,
                                   const std::vector<std::string>& slots) const {
  std::vector<Bytes> all;
  for (const TestTensor& tensor : tensors_) {
    const Parameter& parameter = tensor.parameter;
    all.push_back(tensor.weight.codes());
    all.push_back(bytes_of({tensor.weight.scale_inv()}));
    all.push_back(bytes_of(optimizer.read_master(parameter.name, parameter.expert)));
    if (parameter.frozen) continue;
    for (const std::string& slot : slots) {
      all.push_back(bytes_of(optimizer.read_slot(parameter.name, slot, parameter.expert)));
    }
  }
  return all;
}

std::vector<float> uniform(std::int64_t size, std::uint64_t seed) {
  std::vector<float> values(size);
  std::uint64_t counter = detail::mix64(seed + 1);
  for (float& value : values) value = static_cast<float>(detail::mix64(++counter) >> 40) * 0x1p-24F;
  return values;
}

std::vector<float> gaussian(std::int64_t size, std::uint64_t seed, double deviation) {
  std::vector<float> values = uniform(size + size % 2, seed);
  for (std::size_t i = 0; i < values.size(); i += 2) {
    const double radius = deviation * std::sqrt(-2 * std::log(1.0 - values[i]));
    const double angle = 2 * std::numbers::pi * values[i + 1];
    values[i] = static_cast<float>(radius * std::cos(angle));
    values[i + 1] = static_cast<float>(radius * std::sin(angle));
  }
  values.resize(size);
  return values;
}

double mean(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double displacement_error(const std::vector<float>& start, const std::vector<float>& actual,
                          const std::vector<float>& expected) {
  double error = 0;
  double displacement = 0;
  for (std::size_t i = 0; i < start.size(); ++i) {
    error += std::pow(double{actual.at(i)} - expected.at(i), 2);
    displacement += std::pow(double{expected[i]} - start[i], 2);
  }
  return std::sqrt(error / displacement);
}

Config sgd(double lr) {
  Config config;
  config.optimizer.type = OptimizerType::sgd;
  config.optimizer.lr = lr;
  return config;
}

}  // namespace fp8opt::test
