#include <vector>

#include "comm/reduce/courier.h"
#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::detail {
namespace {

class CudaCourier final : public Courier {
 public:
  CudaCourier(const Link& link, Context context) : communicator_(link.communicator), loop_(context) {
    const DeviceGuard guard(loop_.device());
    // Or its kernels would wait until the backward pass leaves a gap.
    int most_urgent = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(nullptr, &most_urgent), "creating a stream");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, most_urgent),
               "creating a stream");
    side_.reset(stream);
    context.stream = stream;
    jobs_ = make_cuda_job_runner(context);
    queued_by_loop_.reset(new_event());
  }

  JobRunner& jobs() override { return *jobs_; }

  void start(const Transfers& transfers) override {
    communicator_->exchange(transfers.sends, transfers.receives, side_.get());
  }
  bool finish(bool /*wait*/) override { return true; }

  void follow_loop() override {
    const DeviceGuard guard(loop_.device());
    check_cuda(cudaEventRecord(queued_by_loop_.get(), loop_.get()), "recording an event");
    check_cuda(cudaStreamWaitEvent(side_.get(), queued_by_loop_.get()), "ordering two streams");
  }

  void mark(std::size_t number) override {
    const DeviceGuard guard(loop_.device());
    while (marks_.size() <= number) marks_.push_back(Event(new_event()));
    check_cuda(cudaEventRecord(marks_[number].get(), side_.get()), "recording an event");
  }

  void hand_back(std::size_t number) override {
    const DeviceGuard guard(loop_.device());
    check_cuda(cudaStreamWaitEvent(loop_.get(), marks_[number].get()), "ordering two streams");
  }

 private:
  struct Destroy {
    Process owner;
    void operator()(cudaStream_t stream) const noexcept {
      if (owner.is_current()) warn_cuda(cudaStreamDestroy(stream), "destroying a stream");
    }
    void operator()(cudaEvent_t event) const noexcept {
      if (owner.is_current()) warn_cuda(cudaEventDestroy(event), "destroying an event");
    }
  };
  using Event = std::unique_ptr<CUevent_st, Destroy>;

  std::shared_ptr<Communicator> communicator_;
  CudaStream loop_;
  std::unique_ptr<CUstream_st, Destroy> side_;
  std::shared_ptr<JobRunner> jobs_;
  Event queued_by_loop_;
  std::vector<Event> marks_;
};

}  // namespace

std::unique_ptr<Courier> make_cuda_courier(const Link& link, const Context& context) {
  return std::make_unique<CudaCourier>(link, context);
}

}  // namespace fp8opt::detail
