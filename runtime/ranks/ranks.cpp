#include "runtime/ranks/ranks.h"

#include "base/text.h"
#include "comm/membership.h"

namespace fp8opt::detail {
namespace {

void check_communicator(const std::shared_ptr<Communicator>& communicator, const Context& context,
                        std::string_view name) {
  if (!communicator) return;
  if (communicator->rank() < 0 || communicator->rank() >= communicator->size()) {
    fail("Context::{} says that this is rank {} of {}", name, communicator->rank(), communicator->size());
  }
  if (communicator->backend() == context.backend) return;
  const bool on_cpu = context.backend == Backend::cpu;
  fail("the backend is {}, but Context::{} works on {} memory; use {}", on_cpu ? "the CPU" : "CUDA", name,
       on_cpu ? "device" : "host", on_cpu ? "mpi_communicator" : "nccl_communicator");
}

void check_context(const Context& context) {
  check_communicator(context.world, context, "world");
  check_communicator(context.data_parallel, context, "data_parallel");
  if (context.bucket_bytes <= 0)
    fail("Context::bucket_bytes is {}; it must be positive", context.bucket_bytes);
  if (!context.world) return;
  if (context.data_parallel && context.data_parallel->size() > context.world->size()) {
    fail("Context::data_parallel has {} ranks, but Context::world only {}", context.data_parallel->size(),
         context.world->size());
  }
  if (context.reduce_gradients && !context.data_parallel) {
    fail(
        "Context::reduce_gradients needs Context::data_parallel; "
        "if all ranks hold the same model, set it to the same communicator as Context::world");
  }
}

}  // namespace

Ranks::Ranks(const Context& context) : context_(context) {
  const std::shared_ptr<Device> device = make_device(context);
  check_context(context);
  world_link_ = {context.world ? context.world : context.data_parallel, device, nullptr, context.stream,
                 context.bucket_bytes};
  world_ = {world_link_.communicator, device, context.stream};
  world_link_.jobs =
      context.backend == Backend::cpu ? make_cpu_job_runner(context) : make_cuda_job_runner(context);
  data_parallel_link_ = world_link_;
  data_parallel_link_.communicator = context.data_parallel;
  data_parallel_ = {context.data_parallel, device, context.stream};
}

void Ranks::max(std::uint32_t* values, std::size_t count) const {
  if (!alone() && count != 0) world_link_.communicator->max(values, count, world_link_.stream);
}

void Ranks::require_usable_here() const {
  if (!alone()) require_same_process(process_);
  if (context_.backend == Backend::cpu || process_.is_current()) return;
  fail<DeviceError>("this process was forked from the one that made the optimizer, and cannot use its GPU");
}

void Ranks::check() const {
  for (const Link* link : {&data_parallel_link_, &world_link_}) {
    if (link->communicator) link->communicator->check();
  }
}

}  // namespace fp8opt::detail
