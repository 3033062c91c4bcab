// A model that ties two weights loads a checkpoint that has them apart.
#include <gmock/gmock.h>

#include "tests/checkpoint/scratch.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;

class SavedApart : public testing::Test {
 protected:
  static Config config() {
    Config config = sgd(1);
    config.optimizer.momentum = 0.5;
    return config;
  }

  // After one step, each weight is its start less its gradient, and its momentum is the gradient.
  void save(float head_start, float head_gradient, bool freeze_embedding = false) {
    Model model{{"embedding", {5, freeze_embedding ? 2.0F : 3.0F}}, {"head", {5, head_start}}};
    model[0].parameter.frozen = freeze_embedding;
    model[0].grad.write({0, 1});
    model[1].grad.write({0, head_gradient});
    FP8Optimizer optimizer = model.optimizer(config());
    optimizer.step();
    optimizer.save(path_);
  }

  FP8Optimizer tied() {
    Parameter head = model_[0].parameter;
    head.name = "head";
    return {{model_[0].parameter, head}, config(), model_.context()};
  }

  Scratch scratch_;
  std::string path_ = scratch_ / "c";
  Model model_{{"embedding", {0, 0}}};
  FP8Optimizer optimizer_ = tied();
};

TEST_F(SavedApart, EqualCopiesLoad) {
  save(3, 1);
  EXPECT_THAT(optimizer_.load(path_).extra, ElementsAre());
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(5, 2));
  EXPECT_THAT(optimizer_.read_slot("head", "m"), ElementsAre(0, 1));
}

TEST_F(SavedApart, TheMomentsComeFromTheCopyThatHasThem) {
  save(3, 1, true);
  optimizer_.load(path_);
  EXPECT_THAT(optimizer_.read_slot("embedding", "m"), ElementsAre(0, 1));
}

TEST_F(SavedApart, UnequalCopiesAreRefusedOrLeftOut) {
  save(4, 1);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer_.load(path_); }, {"'head'", "other values"}));
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(0, 0));
  EXPECT_THAT(optimizer_.load(path_, {.partial = true}).extra, ElementsAre("head"));
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(5, 2));
}

TEST_F(SavedApart, UnequalMomentsMatterOnlyIfTheyAreWanted) {
  save(4, 2);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer_.load(path_); }, {"'head'", "moments"}));
  optimizer_.load(path_, {.optimizer_state = false});
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(5, 2));
}

}  // namespace
}  // namespace fp8opt::test
