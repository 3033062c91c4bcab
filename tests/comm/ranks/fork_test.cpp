#include <gmock/gmock.h>

#include <optional>

#include "comm/host_collectives.h"
#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"
#include "tests/support/errors.h"
#include "tests/support/forked.h"

namespace fp8opt::test {
namespace {

RANK_TEST(Fork, AChildIsRefusedAndItsEndLeavesTheRanksTogether) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "another rank's thread may hold a lock of ASan's allocator at the fork";
#endif
  if (rank_count() == 1) return;
  Context context = world_context();
  const detail::HostCollectives everyone(context.world, detail::make_device(context), context.stream);
  context.world = split_world(0);
  std::optional<RankModel> model(std::move(context));
  model->add({"w"}, {}, {1});
  std::optional<FP8Optimizer> optimizer = model->optimizer(sgd(1));
  optimizer->step();
  EXPECT_EQ(optimizer->counts().applied, 1);

  everyone.barrier();
  if (this_rank() == 0) {
    EXPECT_TRUE(passes_in_a_child([&] {
      EXPECT_TRUE(throws_naming<Error>([&] { optimizer->step(); }, {"forked"}));
      EXPECT_TRUE(throws_naming<Error>([&] { optimizer->refresh_masters(); }, {"forked"}));
      EXPECT_TRUE(throws_naming<Error>([&] { optimizer->save("nowhere"); }, {"forked"}));
      optimizer.reset();
      model.reset();  // with the last reference to the communicator
    }));
  }
  everyone.barrier();
  optimizer->step();
  EXPECT_THAT(model->weight(0), testing::ElementsAre(-2));
}

}  // namespace
}  // namespace fp8opt::test
