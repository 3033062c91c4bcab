// The same model on both backends.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/support/model.h"

namespace fp8opt::test {

struct Twins {
  explicit Twins(const std::vector<TensorSpec>& specs) : cpu(specs, Context{}), gpu(specs) {
    cpu.make_slices_of_matrices();
    gpu.make_slices_of_matrices();
  }

  void write_gradient(std::size_t tensor, const std::vector<float>& values) {
    cpu[tensor].grad.write(values, 0.03F);
    gpu[tensor].grad.copy_from(cpu[tensor].grad);
  }

  void write_gradients(int step) {
    for (std::size_t i = 0; i < cpu.size(); ++i) {
      write_gradient(i, gaussian(cpu[i].parameter.shape[0], 100 * step + i));
    }
  }

  void expect_equal(const FP8Optimizer& on_cpu, const FP8Optimizer& on_gpu,
                    const std::vector<std::string>& slots = {"m", "v"}) {
    EXPECT_EQ(on_gpu.last_step().grad_norm, on_cpu.last_step().grad_norm);
    EXPECT_EQ(on_gpu.last_step().lr, on_cpu.last_step().lr);
    EXPECT_EQ(on_gpu.loss_scale(), on_cpu.loss_scale());
    EXPECT_TRUE(gpu.snapshot(on_gpu, slots) == cpu.snapshot(on_cpu, slots));
    for (std::size_t i = 0; i < gpu.size(); ++i) EXPECT_TRUE(gpu[i].weight.guards_intact());
  }

  Model cpu;
  Model gpu;
};

inline std::vector<TensorSpec> small_model() {
  return {{"fp8", gaussian(8192 + 77, 1, 0.02), DType::e4m3, DType::f16},
          {"bf16", gaussian(4096, 2, 0.02), DType::bf16, DType::bf16},
          {"bias", gaussian(33, 3, 0.02), DType::f32, DType::f32}};
}

}  // namespace fp8opt::test
