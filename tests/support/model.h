// Parameters in the backend's memory, for tests that drive an FP8Optimizer.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <string>
#include <vector>

#include "fp8opt/fp8opt.h"
#include "tensor/device.h"
#include "tests/support/backend.h"

namespace fp8opt::test {

using Bytes = std::vector<std::uint8_t>;

// Codes in one of the five element-wise formats, with guard bytes on both sides.
class TestArray {
 public:
  // `offset` elements of misalignment.
  TestArray(const Context& context, DType dtype, std::int64_t size, int offset);

  TensorView view() const;
  DType dtype() const { return dtype_; }

  // Rounds value / scale_inv to nearest with the reference codec. Only FP8 has a scale.
  void write(const std::vector<float>& values, float scale_inv = 1);
  void write_code(std::int64_t index, std::uint32_t code);
  void copy_from(const TestArray& other);
  void write_scale_inv(float scale_inv) { scale_inv_.write(0, scale_inv); }

  std::vector<float> read() const;
  Bytes codes() const;
  float scale_inv() const { return scale_inv_.read(0); }
  bool guards_intact() const;

 private:
  std::uint8_t* data() const { return memory_.data() + start_; }

  std::shared_ptr<detail::Device> device_;
  DType dtype_;
  std::int64_t start_;
  std::int64_t bytes_;
  detail::Buffer<std::uint8_t> memory_;
  detail::Buffer<float> scale_inv_;
};

struct TensorSpec {
  std::string name = "w";
  std::vector<float> initial;
  DType weight = DType::f32;
  DType grad = DType::f32;
  std::string group{};
  int offset = 0;
};

struct TestTensor {
  Parameter parameter;
  TestArray weight;
  TestArray grad;
  TestArray initial;
};

class Model {
 public:
  explicit Model(const std::vector<TensorSpec>& specs, const Context& context = test_context());
  Model(std::initializer_list<TensorSpec> specs) : Model(std::vector(specs)) {}

  TestTensor& operator[](std::size_t index) { return tensors_[index]; }
  std::size_t size() const { return tensors_.size(); }
  std::vector<Parameter> parameters() const;
  const Context& context() const { return context_; }

  // The parameters are vectors at first, which the minimal state treats as the lean one does. This makes each
  // the first half of a matrix, whatever its length.
  void make_slices_of_matrices();

  FP8Optimizer optimizer(const Config& config) const { return {parameters(), config, context_}; }

  // The bits of every weight and its scale, and of every master and each named slot.
  std::vector<Bytes> snapshot(const FP8Optimizer& optimizer,
                              const std::vector<std::string>& slots = {}) const;

 private:
  Context context_;
  std::deque<TestTensor> tensors_;
};

// The same values from the same seed on every platform.
std::vector<float> gaussian(std::int64_t size, std::uint64_t seed, double deviation = 1);
std::vector<float> uniform(std::int64_t size, std::uint64_t seed);  // multiples of 2^-24 in [0, 1)

double mean(const std::vector<float>& values);

// |actual - expected| / |expected - start|, in the L2 norm.
double displacement_error(const std::vector<float>& start, const std::vector<float>& actual,
                          const std::vector<float>& expected);

Config sgd(double lr);

}  // namespace fp8opt::test
