// A step with Muon, an average, a loss and the spike guard asks nothing of the host.
#include <gtest/gtest.h>

#include "tests/cuda/graph.h"
#include "tests/emulation/emulation.h"
#include "tests/support/model.h"
#include "tests/support/products.h"

namespace fp8opt::test {
namespace {

class QueuedProducts final : public MatrixProducts {
 public:
  void multiply(const Product& product, void* stream) override {
    const auto work = [product] { return multiply_on_host(product), true; };
    detail::check_cuda(emulation::enqueue(static_cast<cudaStream_t>(stream), work), "multiplying");
  }
};

TEST(EmulatedMuon, NeitherWaitsNorAllocatesAndReplaysInAGraph) {
  Context context = test_context();
  context.products = std::make_shared<QueuedProducts>();
  const Config config{.optimizer = {{.lr = 0.02}, OptimizerType::muon},
                      .weight_average = 0.9,
                      .spike_threshold = 4,
                      .tensor_norm_history = 3};
  const std::vector<TensorSpec> specs{{"w", gaussian(4096, 1), DType::e4m3}, {"bias", gaussian(7, 2)}};
  Model stepped(specs, context);
  Model replayed(specs, context);
  stepped[0].parameter.shape = replayed[0].parameter.shape = {16, 256};
  FP8Optimizer by_steps = stepped.optimizer(config);
  FP8Optimizer by_graph = replayed.optimizer(config);
  auto loss = make_buffer<float>({0});
  const Graph graph([&] {
    by_graph.report_loss(loss.data());
    by_graph.step();
  });
  for (int step = 0; step < 13; ++step) {
    stepped[0].grad.write(gaussian(4096, step, step == 11 ? 10 : 1));
    replayed[0].grad.copy_from(stepped[0].grad);
    loss.write(0, static_cast<float>(step));
    emulation::take_counters();
    by_steps.report_loss(loss.data());
    by_steps.step();
    const emulation::Counters counters = emulation::take_counters();
    EXPECT_EQ(counters.waits + counters.allocations, 0);
    graph.replay();
    EXPECT_EQ(by_graph.last_step().loss, step);
    EXPECT_EQ(by_graph.last_step().skipped, step == 11);
    EXPECT_EQ(by_graph.last_step().tensor_norms, by_steps.last_step().tensor_norms);
  }
  EXPECT_TRUE(replayed.snapshot(by_graph, {"m", "weight_average"}) ==
              stepped.snapshot(by_steps, {"m", "weight_average"}));
}

}  // namespace
}  // namespace fp8opt::test
