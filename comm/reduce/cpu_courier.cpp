#include "comm/reduce/courier.h"

namespace fp8opt::detail {
namespace {

class CpuCourier final : public Courier {
 public:
  explicit CpuCourier(Link link) : link_(std::move(link)), channel_(link_.communicator->open_channel()) {}

  JobRunner& jobs() override { return *link_.jobs; }

  void start(const Transfers& transfers) override {
    if (channel_) return channel_->start(transfers.sends, transfers.receives);
    link_.communicator->exchange(transfers.sends, transfers.receives, nullptr);
  }
  bool finish(bool wait) override { return !channel_ || channel_->finish(wait); }

 private:
  Link link_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Courier> make_cpu_courier(const Link& link) { return std::make_unique<CpuCourier>(link); }

}  // namespace fp8opt::detail
