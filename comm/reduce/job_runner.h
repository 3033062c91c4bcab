// Runs jobs on one backend, in order with the Device's work. On a GPU each is one launch.
#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "comm/reduce/bookkeeping.h"
#include "comm/reduce/jobs.h"
#include "fp8opt/communicator.h"
#include "tensor/device.h"

namespace fp8opt::detail {

using SmallJob = std::variant<MarkPresent, PublishMean, RestoreGiven, PublishHeld, BlameOrigin,
                              TallyAgreement, DrawSketch, CompareSketches, JudgeReplicas>;

class JobRunner {
 public:
  virtual ~JobRunner() = default;

  virtual void run(const PackJob& job) = 0;
  virtual void run(const PutJob& job) = 0;
  virtual void run(const HoldJob& job) = 0;
  virtual void run(const AverageJob& job) = 0;
  virtual void run(const CopyJob& job) = 0;
  virtual void run(const SmallJob& job, std::int64_t count) = 0;
};

// Each is defined by its backend, or by the twin that reports it absent.
std::shared_ptr<JobRunner> make_cpu_job_runner(const Context& context);
std::shared_ptr<JobRunner> make_cuda_job_runner(const Context& context);

// What a part of the step needs to work with other ranks.
struct Link {
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Device> device;
  std::shared_ptr<JobRunner> jobs;
  void* stream = nullptr;
  std::int64_t bucket_bytes = 0;
};

// Memory for the messages of one bucket, which the parts of a step use in turn.
class BucketMemory {
 public:
  void reserve(const std::shared_ptr<Device>& device, std::int64_t bytes) {
    if (bytes <= static_cast<std::int64_t>(memory_.size())) return;
    memory_ = {};
    memory_ = Buffer<std::uint8_t>(device, bytes, "the messages of a bucket");
  }
  std::uint8_t* data() const { return memory_.data(); }

 private:
  Buffer<std::uint8_t> memory_;
};

}  // namespace fp8opt::detail
