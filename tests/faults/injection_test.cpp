// Fails the allocations and the file calls of a save and of a load in turn, on one rank and on several.
#include <gmock/gmock.h>

#include <optional>
#include <thread>

#include "tests/comm/threads/thread_communicator.h"
#include "tests/faults/allocations.h"
#include "tests/faults/mount.h"
#include "tests/faults/trainee.h"

namespace fp8opt::test {
namespace {

// A rank that fails inside a collective has no way to tell the others, so the sweeps spare the transport.
class ImmuneTransport : public Communicator {
 public:
  explicit ImmuneTransport(std::shared_ptr<Communicator> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void sum(std::uint64_t* values, std::size_t count, void* stream) override {
    const Immunity immunity;
    inner_->sum(values, count, stream);
  }
  void max(std::uint32_t* values, std::size_t count, void* stream) override {
    const Immunity immunity;
    inner_->max(values, count, stream);
  }
  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                void* stream) override {
    const Immunity immunity;
    inner_->exchange(sends, receives, stream);
  }
  void all_gather(void* parts, std::size_t bytes_per_part, void* stream) override {
    const Immunity immunity;
    inner_->all_gather(parts, bytes_per_part, stream);
  }

 private:
  std::shared_ptr<Communicator> inner_;
};

enum class Failing : std::uint8_t { allocation, file_call };

struct Scenario {
  Failing failing;
  bool lasting;
  int ranks;
  int victim;  // the faults meet this rank, and the threads that any rank starts
  StatePrecision state = StatePrecision::fp8;
};

class Injection : public testing::TestWithParam<Scenario> {
 protected:
  struct Outcome {
    bool struck;
    bool threw;
  };

  class Rank {
   public:
    Rank(Injection& test, const std::shared_ptr<Communicator>& world)
        : trainee({.threads = 1, .data_parallel = world}, 1, GetParam().state), test_(test), world_(world) {}

    bool is_root() const { return world_->rank() == 0; }

    // All ranks have to end the same way, and with nothing but an Error.
    template <class Call>
    Outcome with_fault_at(std::int64_t occasion, const Call& call) {
      const bool is_victim = world_->rank() == GetParam().victim;
      barrier(*world_);
      if (is_root()) test_.countdown().arm(occasion, GetParam().lasting);
      barrier(*world_);
      std::uint64_t throwers = 0;
      try {
        Immunity::is_held = !is_victim;
        call();
      } catch (const Error&) {
        throwers = 1;
      }
      Immunity::is_held = true;
      world_->sum(&throwers, 1, nullptr);
      EXPECT_THAT(throwers, testing::AnyOf(0, world_->size())) << "occasion " << occasion;
      return {test_.countdown().disarm(), throwers != 0};
    }

    template <class Call>
    void on_root(const Call& call) {
      barrier(*world_);
      if (is_root()) call();
      barrier(*world_);
    }

    Trainee trainee;

   private:
    Injection& test_;
    std::shared_ptr<Communicator> world_;
  };

  Injection() {
    mount_.before = [this](const FileCall& /*call*/) { return failing_calls_.strikes() ? EIO : 0; };
  }

  void on_ranks(const std::function<void(Rank&)>& body) {
    const Immunity immunity;
    std::vector<std::jthread> threads;
    for (const auto& world :
         thread_communicators(GetParam().ranks, host_memory(), std::chrono::seconds(20))) {
      threads.emplace_back([&, world] {
        const Immunity on_this_thread;
        EXPECT_NO_THROW({
          Rank rank(*this, std::make_shared<ImmuneTransport>(world));
          body(rank);
        });
      });
    }
  }

  // A call allocates thousands of times, which takes minutes to go through. EVERY_FAULT=1 asks for that.
  static int stride() {
    if (GetParam().failing == Failing::file_call || std::getenv("EVERY_FAULT") != nullptr) return 1;
    return GetParam().ranks == 1 && !GetParam().lasting ? 11 : 37;
  }

  Countdown& countdown() {
    return GetParam().failing == Failing::allocation ? failing_allocations() : failing_calls_;
  }

  void sweep_saves(bool background) {
    const std::string run = mount_ / "run";
    const SaveOptions options{
        .user_data = "a position in the data", .keep_last = 1, .background = background};
    const std::set<std::string> tidy_run{"fp8opt.lock", "step-00000003"};
    on_ranks([&](Rank& rank) {
      FP8Optimizer& optimizer = rank.trainee.optimizer;
      optimizer.step();
      optimizer.save(origin_);
      int failures = 0;
      for (std::int64_t occasion = 0;; occasion += stride()) {
        rank.on_root([&] { std::filesystem::remove_all(run); });
        optimizer.load(origin_);
        optimizer.save(run, {.keep_last = 1});
        optimizer.step();
        const Outcome outcome = rank.with_fault_at(occasion, [&] {
          optimizer.save(run, options);
          optimizer.wait_for_save();
        });
        failures += outcome.threw ? 1 : 0;
        rank.on_root([&] {
          EXPECT_THAT(saved_step(run), testing::AnyOf(2, outcome.threw ? 1 : 2)) << "occasion " << occasion;
        });
        optimizer.step();
        optimizer.save(run, {.keep_last = 1});
        EXPECT_TRUE(rank.trainee.is_whole_at(3)) << "occasion " << occasion;
        rank.on_root([&] { EXPECT_EQ(names_in(run), tidy_run) << "occasion " << occasion; });
        if (!outcome.struck) break;
      }
      EXPECT_GE(failures, 3);
    });
  }

  Mount mount_;
  std::string origin_ = mount_ / "origin";
  Countdown failing_calls_;
};

std::vector<Scenario> scenarios() {
  std::vector<Scenario> all;
  for (const Failing failing : {Failing::allocation, Failing::file_call}) {
    for (const bool lasting : {false, true}) {
      all.push_back({failing, lasting, 1, 0});
      all.push_back({failing, lasting, 2, 0});
      all.push_back({failing, lasting, 2, 1});
    }
    all.push_back({failing, false, 2, 1, StatePrecision::compact});
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(Faults, Injection, testing::ValuesIn(scenarios()), [](const auto& each) {
  const Scenario& scenario = each.param;
  return std::string(scenario.lasting ? "All" : "One") +
         (scenario.failing == Failing::allocation ? "Allocation" : "FileCall") + "OnRank" +
         std::to_string(scenario.victim) + "Of" + std::to_string(scenario.ranks) +
         (scenario.state == StatePrecision::compact ? "Compact" : "");
});

TEST_P(Injection, ASaveLeavesTheOldOrTheNewAndTheNextClearsUp) { sweep_saves(false); }

TEST_P(Injection, SoDoesABackgroundSave) { sweep_saves(true); }

// Only a failure that nothing can prevent may come after verification, and then the state says so.
TEST_P(Injection, ALoadSucceedsOrChangesNothing) {
  const bool may_break = GetParam().lasting || GetParam().failing == Failing::file_call;
  on_ranks([&](Rank& rank) {
    FP8Optimizer& optimizer = rank.trainee.optimizer;
    optimizer.step();
    optimizer.save(origin_, {.user_data = "a position in the data", .keep_last = 1});
    const LoadOptions options;
    int refusals = 0;
    for (std::int64_t occasion = 0;; occasion += stride()) {
      optimizer.step();
      const Outcome outcome = rank.with_fault_at(occasion, [&] { optimizer.load(origin_, options); });
      try {
        optimizer.step();
        EXPECT_TRUE(rank.trainee.is_whole_at(outcome.threw ? 3 : 2)) << "occasion " << occasion;
        refusals += outcome.threw ? 1 : 0;
      } catch (const CheckpointError& error) {
        EXPECT_TRUE(outcome.threw && may_break) << "occasion " << occasion << ": " << error.what();
      }
      optimizer.load(origin_);
      if (!outcome.struck) break;
    }
    EXPECT_GE(refusals, 3);
  });
}

TEST(OutOfMemory, IsADeviceErrorThatSaysSo) {
  const Mount mount;
  const std::string path = mount / "c";
  Trainee trainee;
  std::optional<DeviceError> caught;
  failing_allocations().arm(0, true);
  try {
    trainee.optimizer.save(path);
  } catch (const DeviceError& error) {
    caught.emplace(error);
  }
  failing_allocations().disarm();
  ASSERT_TRUE(caught);
  EXPECT_STREQ(caught->what(), "out of host memory");
}

class StarvingGather final : public ImmuneTransport {
 public:
  using ImmuneTransport::ImmuneTransport;

  void all_gather(void* parts, std::size_t bytes_per_part, void* stream) override {
    if (std::exchange(fails_next, false)) throw std::bad_alloc();
    ImmuneTransport::all_gather(parts, bytes_per_part, stream);
  }

  bool fails_next = false;
};

TEST(OutOfMemory, InTheTransportStopsTheRunUntilALoadSucceeds) {
  const Mount mount;
  const std::string path = mount / "c";
  std::vector<std::jthread> threads;
  for (const auto& world : thread_communicators(2, host_memory(), std::chrono::seconds(20))) {
    threads.emplace_back([&, world] {
      const auto transport = std::make_shared<StarvingGather>(world);
      Trainee trainee({.threads = 1, .data_parallel = transport}, 1);
      trainee.train_until(1);
      trainee.optimizer.save(path);
      trainee.train_until(2);
      transport->fails_next = true;
      EXPECT_THROW(trainee.optimizer.load(path), DeviceError);
      EXPECT_THROW(trainee.optimizer.step(), CheckpointError);
      EXPECT_THROW(trainee.optimizer.save(path), CheckpointError);
      trainee.optimizer.load(path);
      EXPECT_TRUE(trainee.is_whole_at(1));
    });
  }
}

}  // namespace
}  // namespace fp8opt::test
