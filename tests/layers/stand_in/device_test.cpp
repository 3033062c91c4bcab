// What only the emulated GPU can show.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include "fp8opt/fp8opt.h"
#include "fp8opt/scaling_tensor.h"
#include "tests/emulation/emulation.h"
#include "tests/layers/stand_in/kernel_gaps.h"
#include "tests/layers/support/harness.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

Linear make_layer(int compute_capability, const char* recipe, std::int64_t in = 32) {
  const emulation::MachineGuard guard;
  emulation::machine().compute_capability = compute_capability;
  return {LayerWorkspace(test_context()), {"up", in, 32, recipe_case(recipe)}};
}

TEST(EmulatedLayers, RefuseARecipeThatTheDeviceLacks) {
  EXPECT_TRUE(throws_naming<DeviceError>([] { make_layer(80, "current"); }, {"8.9 or later"}));
  EXPECT_TRUE(throws_naming<DeviceError>([] { make_layer(89, "blockwise"); }, {"this GPU has 8.9"}));
  EXPECT_TRUE(throws_naming<DeviceError>([] { make_layer(90, "nvfp4"); }, {"layer 'up': e2m1"}));
  EXPECT_TRUE(throws_naming<DeviceError>([] { make_layer(100, "hif8"); }, {"hif8"}));
}

TEST(EmulatedLayers, RefuseWhatTensorCoresCannotRead) {
  EXPECT_TRUE(throws_naming([] { make_layer(90, "current", 24); }, {"multiples of 16"}));
  EXPECT_TRUE(throws_naming([] { make_layer(100, "nvfp4", 48); }, {"multiples of 32"}));

  Linear layer = make_layer(90, "current");
  const DeviceMatrix x({32, 32}), y({32, 32});
  const TensorView misaligned{static_cast<char*>(x.view().data) + 8, DType::e4m3};
  EXPECT_TRUE(
      throws_naming([&] { layer.forward(32, x.view(), {misaligned}, y.view()); }, {"aligned to 16 bytes"}));
  const std::vector<float> on_host(1024);
  EXPECT_TRUE(throws_naming(
      [&] {
        layer.forward(32, {on_host.data(), DType::f32}, {x.view()}, y.view());
      },
      {"layer 'up', x"}));
}

TEST(EmulatedLayers, TakeAWeightWhoseScaleIsOneOfAnArray) {
  Linear layer = make_layer(90, "current");
  const DeviceMatrix x({32, 32, 1}), y({32, 32}), scale({1, 1, 0.25}, DType::f32, 1);
  ScalingTensor codes({32, 32}, DType::e4m3, Scaling::tensor, test_context());
  codes.cast_from(x.view());  // all 448
  const TensorView weight{codes.view().data, DType::e4m3, static_cast<float*>(scale.view().data),
                          Scaling::tensor};
  layer.forward(32, x.view(), {weight}, y.view());
  EXPECT_FLOAT_EQ(y.read().values[0], 32 * 448 * 0.25);
}

// The codes are 448, 2^-5 and 2^-6, and the first leaves the accumulator a last place of 2^-5.
TEST(EmulatedLayers, KeepFourteenBitsOfAnFp8SumBeforeBlackwell) {
  Dense x(1, 32), weight(32, 32);
  x.at(0, 0) = 448;
  x.at(0, 1) = 0x1p-5;
  x.at(0, 2) = 0x1p-6;
  weight.at(0, 0) = weight.at(0, 1) = weight.at(0, 2) = 1;
  for (const auto& [capability, sum] : {std::pair(90, 448 + 0x1p-5), std::pair(100, 448 + 0x3p-6)}) {
    const emulation::MachineGuard guard;
    emulation::machine().compute_capability = capability;
    Linear layer = make_layer(capability, "power_of_two");
    EXPECT_EQ(run(layer, {x, weight, {1, 32}, x}).y.at(0, 0), sum) << capability;
  }
}

TEST(EmulatedLayers, RefuseToBeCaptured) {
  Linear layer = make_layer(90, "current");
  const DeviceMatrix x({32, 32}), weight({32, 32}), y({32, 32});
  const auto forward = [&] { layer.forward(32, x.view(), {weight.view()}, y.view()); };
  forward();
  const auto stream = static_cast<cudaStream_t>(test_context().stream);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_TRUE(throws_naming(forward, {"running a layer"}));
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphDestroy(graph);
}

TEST(EmulatedLayers, NeitherWaitNorAllocateOnceWarm) {
  for (const char* recipe : {"bf16", "delayed", "blockwise"}) {
    Linear layer = make_layer(90, recipe);
    const DeviceMatrix x({21, 32, 1}), weight({32, 32, 1}), bias({1, 32}), y({21, 32}), dx({21, 32});
    const DeviceMatrix dweight({32, 32}), dbias({1, 32});
    for (int pass = 0; pass < 2; ++pass) {
      emulation::take_counters();
      layer.forward(21, x.view(), {weight.view(), {}, bias.view()}, y.view());
      layer.backward(21, x.view(), {weight.view()}, y.view(), dx.view(), {dweight.view(), dbias.view()});
    }
    const emulation::Counters counters = emulation::take_counters();
    EXPECT_EQ(counters.waits, 0) << recipe;
    EXPECT_EQ(counters.allocations, 0) << recipe;
    EXPECT_EQ(counters.default_stream_uses, 0) << recipe;
  }
}

class EmulatedMuon {
 public:
  void step() { optimizer_.step(); }
  std::vector<double> weight() const { return weight_.read().values; }

 private:
  FP8Optimizer start() const {
    Config config;
    config.optimizer.type = OptimizerType::muon;
    Context context = test_context();
    context.products = matrix_products(context);
    return {{{"w", {2, 4, 8}, weight_.view(), grad_.view()}}, config, context};
  }

  DeviceMatrix weight_{Dense(8, 8)};
  DeviceMatrix grad_{random_matrix(8, 8, 0)};
  FP8Optimizer optimizer_ = start();
};

TEST(EmulatedProducts, NeitherWaitNorAllocateNorSearchOnceWarm) {
  EmulatedMuon muon;
  muon.step();
  emulation::take_counters();
  const int searches = emulation::kernel_searches;
  muon.step();
  const emulation::Counters counters = emulation::take_counters();
  EXPECT_EQ(counters.waits, 0);
  EXPECT_EQ(counters.allocations, 0);
  EXPECT_EQ(counters.default_stream_uses, 0);
  EXPECT_EQ(emulation::kernel_searches, searches);
}

TEST(EmulatedProducts, ReplayFromAGraph) {
  EmulatedMuon plain, replayed;
  const auto stream = static_cast<cudaStream_t>(test_context().stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  replayed.step();
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
  for (int step = 0; step < 2; ++step) {
    plain.step();
    ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  }
  EXPECT_NE(plain.weight(), Dense(8, 8).values);
  EXPECT_EQ(replayed.weight(), plain.weight());
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
}

TEST(EmulatedProducts, NameTheProductThatHasNoKernel) {
  EmulatedMuon muon;
  emulation::kernel_gap = {[](const emulation::Kernel& /*kernel*/) { return true; }};
  EXPECT_TRUE(throws_naming<DeviceError>([&] { muon.step(); }, {"Muon", "2 bf16 matrices of 4 x 4"}));
  emulation::kernel_gap = {};
}

}  // namespace
}  // namespace fp8opt::test
