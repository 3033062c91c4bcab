// The fixture of the NCCL transport's own tests.
#pragma once

#include <gmock/gmock.h>

#include <cstring>
#include <future>
#include <optional>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "fp8opt/nccl.h"
#include "tests/comm/support/rank_model.h"
#include "tests/comm/threads/thread_ranks.h"
#include "tests/support/errors.h"

namespace fp8opt::test {

// What a call queues on a stream, as a CUDA graph.
class Graph {
 public:
  Graph(void* stream, const std::function<void()>& call) : stream_(static_cast<cudaStream_t>(stream)) {
    // The global mode would restrict the other ranks' threads too.
    detail::check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal),
                       "starting a capture");
    EXPECT_NO_THROW(call());
    cudaGraph_t graph = nullptr;
    detail::check_cuda(cudaStreamEndCapture(stream_, &graph), "ending a capture");
    EXPECT_EQ(cudaGraphInstantiate(&executable_, graph), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(executable_); }

  void replay() const { detail::check_cuda(cudaGraphLaunch(executable_, stream_), "replaying a graph"); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

// A call that does wait for the graph is set free, so that its test fails and does not hang.
inline bool returns_while_alive(std::optional<Graph>& graph, const std::function<void()>& call) {
  std::future<void> done = std::async(std::launch::async, call);
  if (done.wait_for(std::chrono::seconds(20)) == std::future_status::timeout) graph.reset();
  done.get();
  return graph.has_value();
}

// Each rank passes a number to the next. On one rank NCCL skips a collective, but it does run a send to the
// rank itself, so this reaches NCCL's kernels, threads and graphs even there.
class Ring {
 public:
  explicit Ring(const Context& context)
      : stream_(context.stream), numbers_(make_buffer(std::vector{0, -1}, context)) {}

  void offer(int number) { numbers_.write(0, number + this_rank()); }

  void pass(Communicator& communicator) const {
    communicator.exchange({{next_, numbers_.data(), sizeof(int)}},
                          {{previous_, numbers_.data() + 1, sizeof(int)}}, stream_);
  }

  // As a loop does it by itself. A non-blocking communicator returns ncclInProgress.
  ncclResult_t pass(ncclComm_t comm) const {
    const auto stream = static_cast<cudaStream_t>(stream_);
    ncclGroupStart();
    ncclSend(numbers_.data(), sizeof(int), ncclUint8, next_, comm, stream);
    ncclRecv(numbers_.data() + 1, sizeof(int), ncclUint8, previous_, comm, stream);
    return ncclGroupEnd();
  }

  // What the previous rank offered. No rank goes on, and frees memory, until all have theirs.
  int received() const {
    const int number = numbers_.read(1) - previous_;
    barrier(*host_world());
    return number;
  }

 private:
  int next_ = (this_rank() + 1) % rank_count();
  int previous_ = (this_rank() + rank_count() - 1) % rank_count();
  void* stream_;
  detail::Buffer<int> numbers_;
};

class Nccl : public RankTest {
 protected:
  enum class Mode : std::uint8_t { blocking, non_blocking };

  Nccl() {
    context.data_parallel = context.world;
    context.reduce_gradients = true;
    config.zero_stage = 2;
    config.communication_dtype = DType::e4m3;
  }

  static ncclResult_t settled(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress && ncclCommGetAsyncError(comm, &state) == ncclSuccess) continue;
    return state;
  }

  // As a loop makes and ends its own.
  static ncclComm_t start_comm(Mode mode = Mode::blocking) {
    ncclUniqueId id{};
    if (this_rank() == 0) ncclGetUniqueId(&id);
    std::uint64_t words[sizeof id / sizeof(std::uint64_t)];
    std::memcpy(words, &id, sizeof id);
    host_world()->sum(words, std::size(words), nullptr);
    std::memcpy(&id, words, sizeof id);
    ncclConfig_t settings = NCCL_CONFIG_INITIALIZER;
    settings.blocking = mode == Mode::blocking ? 1 : 0;
    ncclComm_t comm = nullptr;
    ncclCommInitRankConfig(&comm, rank_count(), id, this_rank(), &settings);
    EXPECT_EQ(settled(comm), ncclSuccess);
    return comm;
  }

  static void end_comm(ncclComm_t comm) {
    EXPECT_THAT(ncclCommFinalize(comm), testing::AnyOf(ncclSuccess, ncclInProgress));
    EXPECT_EQ(settled(comm), ncclSuccess);
    EXPECT_EQ(ncclCommDestroy(comm), ncclSuccess);
  }

  std::shared_ptr<Communicator> start_owned() const {
    return nccl_communicator_from(host_world(), context.device, kThreadDeadline);
  }

  // Sums `count` ones, waits for the stream, and checks.
  std::vector<std::uint64_t> sum_of_ones(Communicator& communicator, std::size_t count = 1) const {
    const auto values = make_buffer(std::vector<std::uint64_t>(count, 1), context);
    communicator.sum(values.data(), count, context.stream);
    std::vector<std::uint64_t> sums = values.read();
    communicator.check();
    return sums;
  }

  Context context = world_context();
  const detail::DeviceGuard own_device{context.device};
  Config config = sgd(1);
};

}  // namespace fp8opt::test
