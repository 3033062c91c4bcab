// Work that outgrows the grid, so that every kernel's loop repeats. An emulated GPU needs far less for that.
#include <gtest/gtest.h>

#include "tests/cuda/quick_math_check.h"
#include "tests/support/backend.h"
#include "tools/bench/gpu/state_bits.h"
#include "tools/bench/workload.h"

namespace fp8opt::test {
namespace {

using tools::TensorKind;
using tools::Workload;

int multiprocessors() { return static_cast<int>(detail::CudaStream(test_context()).grid_for(INT32_MAX, 1)); }
bool is_emulated() { return multiprocessors() < 4; }

// 64 Mi elements and a few rows, which leave a tail in every kind of block.
tools::Shape long_shape() { return is_emulated() ? tools::Shape{259, 384} : tools::Shape{16384 + 3, 4096}; }

// Of the first and the last tensor, and of all weights and gradients.
void expect_the_cpus_bits(const std::vector<TensorKind>& kinds, StatePrecision state) {
  Config config{.gradient_clipping = 1e-5, .state = state};
  config.optimizer.lr = 0.1;  // outgrows the weights' scales
  const Workload cpu(kinds, Context{}, tools::kGpuWorkload);
  const Workload gpu(kinds, test_context(), tools::kGpuWorkload);
  FP8Optimizer on_cpu(cpu.parameters(), config);
  FP8Optimizer on_gpu(gpu.parameters(), config, test_context());
  for (FP8Optimizer* optimizer : {&on_cpu, &on_gpu}) {
    optimizer->step();
    optimizer->step();
  }
  EXPECT_LT(on_cpu.last_step().clip_factor, 1);
  EXPECT_EQ(on_gpu.last_step().grad_norm, on_cpu.last_step().grad_norm);
  for (const Parameter* parameter : {&cpu.parameters().front(), &cpu.parameters().back()}) {
    EXPECT_TRUE(tools::state_of(on_gpu, parameter->name) == tools::state_of(on_cpu, parameter->name));
  }
  EXPECT_TRUE(gpu.read() == cpu.read());
  on_cpu.zero_grad();
  on_gpu.zero_grad();
  EXPECT_TRUE(gpu.read() == cpu.read());
}

TEST(CudaLong, SixtyFourMillionElements) {
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::compact}) {
    expect_the_cpus_bits({{.shape = long_shape(), .weight = DType::e4m3}}, state);
  }
}

TEST(CudaLong, SixtyFourMillionElementsInPanels) {
  expect_the_cpus_bits({{.shape = long_shape(),
                         .weight = DType::e4m3,
                         .scaling = Scaling::block_128x128,
                         .grad = DType::e4m3,
                         .transposed = true}},
                       StatePrecision::lean);
}

TEST(CudaLong, AnIntegerMasterUnderEveryScaling) {
  const std::pair<DType, Scaling> formats[] = {
      {DType::e5m2, Scaling::tensor},      {DType::e4m3, Scaling::delayed},
      {DType::e4m3, Scaling::block_1x128}, {DType::e4m3, Scaling::block_128x128},
      {DType::e4m3, Scaling::mxfp8},       {DType::e2m1, Scaling::nvfp4_16x16},
      {DType::hif8, Scaling::tensor_pow2}};
  for (const auto& [weight, scaling] : formats) {
    SCOPED_TRACE(std::string(detail::name_of(scaling)));
    expect_the_cpus_bits({{.shape = {96, 256}, .weight = weight, .scaling = scaling, .transposed = true}},
                         StatePrecision::compact);
  }
}

// Each is a chunk, and a multiprocessor of the recast looks at 640 chunks in one round.
TEST(CudaLong, MoreTensorsThanTheGridHasLanes) {
  expect_the_cpus_bits({{.shape = {2, 8}, .count = 650 * multiprocessors(), .weight = DType::e4m3}},
                       StatePrecision::fp8);
}

// A GPU takes every float.
TEST(CudaLong, QuickRootsAndQuotientsRoundCorrectly) {
  for (const auto check : {check_roots, check_quotients}) {
    const auto wrong = make_buffer(std::vector<std::uint32_t>{0});
    check(detail::CudaStream(test_context()), is_emulated() ? 1U << 15 : 1, wrong.data());
    EXPECT_EQ(wrong.read(0), 0) << (check == check_roots ? "roots" : "quotients");
  }
}

}  // namespace
}  // namespace fp8opt::test
