#include <gtest/gtest.h>

#include <optional>

#include "tests/emulation/emulation.h"
#include "tests/support/errors.h"
#include "tests/support/forked.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

TEST(CudaFork, AChildIsRefusedAndNeverCallsCuda) {
  std::optional<Model> model(std::vector<TensorSpec>{{"w", {1}}});
  std::optional<FP8Optimizer> optimizer = model->optimizer(sgd(1));
  (*model)[0].grad.write({1});
  optimizer->step();
  EXPECT_EQ(optimizer->counts().applied, 1);
  const auto device = detail::make_device(test_context());
  void* weight = (*model)[0].weight.view().data;

  EXPECT_TRUE(passes_in_a_child([&] {
    emulation::take_counters();
    const std::function<void()> calls[] = {[&] { optimizer->step(); },
                                           [&] { optimizer->set_lr(2); },
                                           [&] { optimizer->last_step(); },
                                           [&] { optimizer->save("nowhere"); },
                                           [&] { optimizer->load("nowhere"); },
                                           [&] { device->zero(weight, 4); },
                                           [&] { device->upload(weight, "abc", 4); },
                                           [&] { (*model)[0].weight.read(); }};
    for (const auto& call : calls) EXPECT_TRUE(throws_naming<DeviceError>(call, {"forked"}));
    optimizer.reset();
    model.reset();
    const emulation::Counters counters = emulation::take_counters();
    EXPECT_EQ(counters.launches + counters.waits, 0);
  }));
  optimizer->step();
  EXPECT_EQ(optimizer->read_master("w")[0], -1);
}

}  // namespace
}  // namespace fp8opt::test
