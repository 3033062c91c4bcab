// How much of the reduction a backward pass hides when gradients are held. Run it with `mpirun -np 2`.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <thread>

#include "fp8opt/mpi.h"
#include "tools/bench/backward_pass.h"
#include "tools/bench/paired_times.h"

namespace fp8opt::tools {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;
using Transfers = std::vector<Transfer>;

constexpr Milliseconds kLatency{0.1};

// No exchange ends sooner than it would over a link of this speed.
class SlowLink final : public Communicator {
 public:
  SlowLink(std::shared_ptr<Communicator> inner, double bytes_per_second)
      : inner_(std::move(inner)), bytes_per_second_(bytes_per_second) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void sum(std::uint64_t* values, std::size_t count, void* stream) override {
    inner_->sum(values, count, stream);
  }
  void max(std::uint32_t* values, std::size_t count, void* stream) override {
    inner_->max(values, count, stream);
  }

  void exchange(const Transfers& sends, const Transfers& receives, void* stream) override {
    const Clock::time_point end = end_of(sends);
    inner_->exchange(sends, receives, stream);
    std::this_thread::sleep_until(end);
  }

  std::unique_ptr<Channel> open_channel() override { return std::make_unique<SlowChannel>(*this); }

 private:
  class SlowChannel final : public Channel {
   public:
    explicit SlowChannel(const SlowLink& link) : link_(link), inner_(link.inner_->open_channel()) {}

    void start(const Transfers& sends, const Transfers& receives) override {
      end_ = link_.end_of(sends);
      inner_->start(sends, receives);
    }
    bool finish(bool wait) override {
      if (!inner_->finish(wait)) return false;
      if (wait) std::this_thread::sleep_until(end_);
      return Clock::now() >= end_;
    }

   private:
    const SlowLink& link_;
    std::unique_ptr<Channel> inner_;
    Clock::time_point end_;
  };

  Clock::time_point end_of(const Transfers& sends) const {
    Milliseconds delay = kLatency;
    for (const Transfer& send : sends)
      delay += Milliseconds(1e3 * static_cast<double>(send.bytes) / bytes_per_second_);
    return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
  }

  std::shared_ptr<Communicator> inner_;
  double bytes_per_second_;
};

// Keeps the core busy, as a backward pass does.
void compute_for(Milliseconds time) {
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < time) {
  }
}

// A backward pass, and all that a step does before it decides.
class Loop {
 public:
  Loop(const Workload& workload, GradientMode mode, const std::shared_ptr<Communicator>& ranks,
       Milliseconds backward)
      : workload_(workload),
        backward_(backward),
        optimizer_(workload.parameters(),
                   {.state = StatePrecision::compact, .zero_stage = 2, .gradients = mode},
                   {.threads = 1, .data_parallel = ranks, .reduce_gradients = true}) {}

  // The milliseconds that it takes beyond the computing and the norm.
  double exposed_ms() {
    MPI_Barrier(MPI_COMM_WORLD);
    const double norm_before = optimizer_.times().measure;
    const auto make = [&](const Parameter& parameter) {
      const auto size = static_cast<double>(detail::element_count(parameter.shape, "a tensor"));
      compute_for(backward_ * size / static_cast<double>(workload_.elements()));
    };
    const double whole = milliseconds([&] {
      // The embedding is tied to the head, so its share of the computing comes first, and its gradient last.
      make(workload_.parameters().front());
      run_backward(optimizer_, workload_.parameters(), [&](const Parameter& parameter) {
        if (&parameter != &workload_.parameters().front()) make(parameter);
      });
      optimizer_.measure();
    });
    const double norm = 1e3 * (optimizer_.times().measure - norm_before);
    optimizer_.apply();
    return whole - backward_.count() - norm;
  }

  double gradient_bytes_per_weight() const {
    return static_cast<double>(optimizer_.gradient_bytes()) / static_cast<double>(workload_.elements());
  }

 private:
  const Workload& workload_;
  Milliseconds backward_;
  FP8Optimizer optimizer_;
};

// The backward pass takes half as long again as the link needs for the gradients.
void print_row(const char* model, const Workload& workload, const std::shared_ptr<Communicator>& ranks,
               double gigabits) {
  constexpr int kRounds = 5;
  const double bytes_per_second = gigabits * 1e9 / 8;
  const double sent = 2.0 * static_cast<double>(workload.elements()) * (ranks->size() - 1) / ranks->size();
  const Milliseconds on_link{1e3 * sent / bytes_per_second};
  const auto link = std::make_shared<SlowLink>(ranks, bytes_per_second);
  Loop borrowed(workload, GradientMode::borrowed, link, Milliseconds{0});
  Loop held(workload, GradientMode::held, link, 1.5 * on_link);
  held.exposed_ms();
  std::vector<double> borrowed_ms;
  std::vector<double> held_ms;
  std::vector<double> hidden;
  for (int round = 0; round < kRounds; ++round) {
    borrowed_ms.push_back(borrowed.exposed_ms());
    held_ms.push_back(held.exposed_ms());
    hidden.push_back(1 - held_ms.back() / borrowed_ms.back());
  }
  if (ranks->rank() != 0) return;
  fmt::print("{:<11} {:>6} {:>8.0f} {:>9.0f} {:>6.0f} {:>6.0f}% {:>13.2f}\n", model, gigabits,
             on_link.count(), median(borrowed_ms), median(held_ms), 100 * median(hidden),
             held.gradient_bytes_per_weight());
}

}  // namespace
}  // namespace fp8opt::tools

int main(int argc, char** argv) {
  namespace tools = fp8opt::tools;
  MPI_Init(&argc, &argv);
  spdlog::set_level(spdlog::level::warn);
  {
    const auto ranks = fp8opt::mpi_communicator(MPI_COMM_WORLD);
    if (ranks->rank() == 0) {
      fmt::print("Milliseconds on the link, and those that the reduction adds to a backward pass\n");
      fmt::print("model       Gbit/s  on link  borrowed   held  hidden  bytes/weight\n");
    }
    for (const auto& [model, layers, width] : {std::tuple{"GPT-2 124M", 12, 768}, {"GPT-2 355M", 24, 1024}}) {
      const tools::Workload workload(tools::kinds_of(tools::gpt2_shapes(layers, width), fp8opt::DType::bf16));
      for (const double gigabits : {1, 10}) tools::print_row(model, workload, ranks, gigabits);
    }
  }
  MPI_Finalize();
}
