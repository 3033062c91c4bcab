// What a forked child can do on the CPU.
#include <gmock/gmock.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <latch>
#include <mutex>
#include <thread>

#include "checkpoint/io/parallel.h"
#include "tensor/cpu/processor.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/backend.h"
#include "tests/support/forked.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

// Several tasks, so that every pass starts a team.
Model wide_model(const Context& context) {
  Model model({{"a", gaussian(70'000, 1), DType::bf16}, {"b", gaussian(70'000, 2), DType::e4m3}}, context);
  for (std::size_t index = 0; index < model.size(); ++index) model[index].grad.write(gaussian(70'000, 3));
  return model;
}

TEST(Fork, AChildGoesOnWithTheBitsOfItsParent) {
  CPU_ONLY();
  const Scratch scratch;
  const Model model = wide_model({.threads = 2});
  FP8Optimizer optimizer = model.optimizer({});
  optimizer.step();
  optimizer.save(scratch / "first");
  optimizer.step();
  const std::vector<Bytes> expected = model.snapshot(optimizer, {"m", "v"});
  optimizer.load(scratch / "first");

  const auto go_on = [&] {
    optimizer.step();
    EXPECT_TRUE(model.snapshot(optimizer, {"m", "v"}) == expected);

    const Model own = wide_model({.threads = 3});
    FP8Optimizer made_here = own.optimizer({});
    made_here.load(scratch / "first");
    made_here.step();
    EXPECT_TRUE(own.snapshot(made_here, {"m", "v"}) == expected);
  };
  EXPECT_TRUE(passes_in_a_child([&] {
    EXPECT_TRUE(passes_in_a_child(go_on));
    go_on();
  }));
  go_on();
}

// Neither task ends until both have begun.
void meet_on_two_threads(const detail::Processor& processor) {
  std::latch in_a_pass(2);
  processor.for_each(2, [&](std::int64_t /*task*/, int /*thread*/) { in_a_pass.arrive_and_wait(); });
  std::latch in_a_load(2);
  detail::run_tasks(2, 2, [&](std::size_t /*task*/) { in_a_load.arrive_and_wait(); });
}

TEST(Fork, AChildKeepsItsNumberOfThreads) {
  CPU_ONLY();
  const detail::Processor inherited({.threads = 2});
  meet_on_two_threads(inherited);
  EXPECT_TRUE(passes_in_a_child([&] {
    meet_on_two_threads(inherited);
    meet_on_two_threads(detail::Processor({.threads = 2}));
    std::thread([&] { meet_on_two_threads(inherited); }).join();
  }));
}

TEST(Fork, AChildUsesOnlyAPoolThatItHasLentItself) {
  CPU_ONLY();
  int calls = 0;
  Context context{.threads = 2};
  context.run_on_threads = [&](int /*threads*/, const std::function<void()>& work) {
    ++calls;
    work();
  };
  const detail::Processor inherited(context);
  EXPECT_TRUE(passes_in_a_child([&] {
    meet_on_two_threads(inherited);
    EXPECT_EQ(calls, 0);
    detail::Processor(context).for_each(2, [](std::int64_t /*task*/, int /*thread*/) {});
    EXPECT_EQ(calls, 1);
  }));
}

// It holds its mutex in the first message until it is told to go on.
class StalledSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  std::latch entered{1};
  std::latch released{1};
  int messages = 0;

 private:
  void sink_it_(const spdlog::details::log_msg& /*message*/) override {
    if (++messages > 1) return;
    entered.count_down();
    released.wait();
  }
  void flush_() override {}
};

TEST(Fork, AChildDoesNotWaitForAMessageThatWasBeingLogged) {
  CPU_ONLY();
  const auto sink = std::make_shared<StalledSink>();
  spdlog::drop("fp8opt");
  spdlog::register_logger(std::make_shared<spdlog::logger>("fp8opt", sink));
  const auto construct = [] { Model({{"w", {1}}}, {}).optimizer({}); };
  std::thread logging(construct);
  sink->entered.wait();
  EXPECT_TRUE(passes_in_a_child(construct));
  sink->released.count_down();
  logging.join();

  EXPECT_TRUE(passes_in_a_child([&] {
    construct();
    EXPECT_EQ(sink->messages, 2);
  }));
  spdlog::drop("fp8opt");
}

}  // namespace
}  // namespace fp8opt::test
