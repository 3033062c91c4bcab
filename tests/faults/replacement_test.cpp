// A trainer saves at each moment of a reader's work in turn, on a mount where a removed file cannot be read.
#include <gmock/gmock.h>

#include "tests/faults/allocations.h"
#include "tests/faults/mount.h"
#include "tests/faults/trainee.h"
#include "tests/tools/run_cli.h"

namespace fp8opt::test {
namespace {

class Replacement : public testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  Replacement() {
    mount_.before = [this](const FileCall& call) {
      if (saves_.strikes()) step_and_save();
      if (call.name == "rename" && !std::get<bool>(GetParam())) return ENOSYS;
      return call.name == "pread" && call.path.ends_with("(deleted)") ? ESTALE : 0;
    };
  }

  void step_and_save() {
    Immunity::is_held = false;  // the mount answers the trainer too
    trainer_.optimizer.step();
    trainer_.optimizer.save(path_, {.keep_last = std::get<int>(GetParam())});
    Immunity::is_held = true;
  }

  void at_every_moment(const std::function<void()>& read) {
    trainer_.optimizer.save(mount_ / "start");
    std::int64_t moment = 0;
    for (bool came = true; came; ++moment) {
      SCOPED_TRACE(moment);
      std::filesystem::remove_all(path_);
      trainer_.optimizer.load(mount_ / "start");
      trainer_.optimizer.save(path_, {.keep_last = std::get<int>(GetParam())});
      saves_.arm(moment, false);
      read();
      came = saves_.disarm();
    }
    EXPECT_GT(moment, 10);
  }

  Mount mount_;
  std::string path_ = mount_ / "c";
  Trainee trainer_;
  Countdown saves_;
};

INSTANTIATE_TEST_SUITE_P(KeepLastAndRename, Replacement,
                         testing::Combine(testing::Values(0, 1), testing::Bool()));

TEST_P(Replacement, ALoadGetsTheOldOrTheNewWhole) {
  Trainee reader;
  const auto warnings = collect_warnings();
  at_every_moment([&] { EXPECT_TRUE(reader.is_whole_at(reader.optimizer.load(path_).step)); });
  EXPECT_THAT(*warnings, testing::IsEmpty());
}

TEST_P(Replacement, NoCommandFindsDamage) {
  for (const std::string command : {"verify", "stats", "inspect"}) {
    at_every_moment([&] {
      const CliResult result = run_cli({command, path_});
      EXPECT_EQ(result.status, 0) << command << ": " << result.out << result.err;
    });
  }
}

TEST_P(Replacement, AReaderThatNeverCatchesUpSaysSoAndCallsNothingDamaged) {
  trainer_.optimizer.save(path_, {.keep_last = std::get<int>(GetParam())});
  mount_.before = [this](const FileCall& call) {
    if (call.name != "open" || !call.path.ends_with("index.safetensors")) return 0;
    trainer_.optimizer.step();
    trainer_.optimizer.save(path_, {.keep_last = std::get<int>(GetParam())});
    return 0;
  };
  const CliResult result = run_cli({"verify", path_});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, testing::ContainsRegex("being replaced|just been removed"));
}

}  // namespace
}  // namespace fp8opt::test
