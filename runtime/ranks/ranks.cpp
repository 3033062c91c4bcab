#include "runtime/ranks/ranks.h"

#include "base/text.h"
#include "runtime/runtime.h"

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
        "Context::reduce_gradients needs Context::data_parallel; under plain data parallelism it is the "
        "world");
  }
}

std::vector<WorkingWeight> working_weights(const Runtime& runtime) {
  std::vector<WorkingWeight> weights;
  weights.reserve(runtime.plans.size());
  for (const ParameterPlan& plan : runtime.plans) weights.push_back({plan.weight, plan.transposed});
  return weights;
}

}  // namespace

Ranks::Ranks(const Context& context, std::shared_ptr<Device> device) {
  check_context(context);
  world_link_ = {context.world ? context.world : context.data_parallel, device, nullptr, context.stream,
                 context.bucket_bytes};
  world_ = {world_link_.communicator, device, context.stream};
  if (!alone()) {
    world_link_.jobs =
        context.backend == Backend::cpu ? make_cpu_job_runner(context) : make_cuda_job_runner(context);
  }
  data_parallel_link_ = world_link_;
  data_parallel_link_.communicator = context.data_parallel;
  data_parallel_ = {context.data_parallel, std::move(device), context.stream};
  reduces_ = context.reduce_gradients && data_parallel_.size() > 1;
}

void Ranks::attach(const Runtime& runtime) {
  step_ = runtime.step_plan;
  const GradientTable measured{runtime.plans.empty() ? nullptr : &step_.parameters->grad,
                               sizeof(ParameterPlan)};
  if (reduces_) {
    ReducerSetup setup{data_parallel_link_, groups_, {}, {}, layout_.tensors.size(), sharded_, measured};
    for (const ParameterPlan& plan : runtime.plans) {
      setup.gradients.push_back(plan.grad);
      setup.tensors.push_back(plan.id);
    }
    reducer_.emplace(setup, staging_);
  }
  if (sharded_) weight_gather_.emplace(data_parallel_link_, groups_, working_weights(runtime), staging_);
  if (!alone()) {
    replica_check_.emplace(ReplicaCheckSetup{
        .link = world_link_,
        .entries = replicas_to_check(runtime),
        .piece_count = layout_.replicated.size(),
        .gradients = measured,
        .compares_values = compares_gradients_,
        .presence_words = step_.tally + step_.tally_words(),
        .overflow_words = step_.tally + kTallyHeaderWords,
        .fault = &step_.scalars->fault,
        .progress = {&step_.scalars->counts.applied, &step_.scalars->loss_scale, &step_.groups->base.lr}});
  }
}

void Ranks::follow_weights(const Runtime& runtime) {
  if (weight_gather_) weight_gather_->follow(groups_, working_weights(runtime));
}

void Ranks::reduce_gradients() {
  if (reducer_) reducer_->reduce(staging_);
}

void Ranks::combine_tally() {
  if (alone()) return;
  if (reducer_) reducer_->blame_origin(step_.tally + kTallyHeaderWords + step_.rank);
  replica_check_->contribute();
  world_link_.communicator->sum(step_.tally, step_.tally_words() + extra_tally_words(), world_link_.stream);
  replica_check_->judge();
}

void Ranks::combine_weight_amax() { max(step_.weight_amax, shared_amax_count_); }

void Ranks::gather_weights() {
  if (weight_gather_) weight_gather_->gather(staging_);
}

void Ranks::max(std::uint32_t* values, std::size_t count) const {
  if (!alone() && count != 0) world_link_.communicator->max(values, count, world_link_.stream);
}

std::vector<float> Ranks::whole_amax(std::vector<float> by_entry) const {
  if (alone()) return by_entry;
  std::vector<std::uint32_t> bits(layout_.tensors.size());
  for (std::size_t index = 0; index < by_entry.size(); ++index) {
    bits[layout_.pieces[index].tensor] = scalar::magnitude_bits(by_entry[index]);
  }
  const Buffer<std::uint32_t> combined(world_link_.device, bits, "the weights' amax");
  max(combined.data(), combined.size());
  bits = combined.read();
  check();
  for (std::size_t index = 0; index < by_entry.size(); ++index) {
    by_entry[index] = scalar::to_float(bits[layout_.pieces[index].tensor]);
  }
  return by_entry;
}

std::vector<float> Ranks::gather_state(const Entry& entry, const TensorRef& state) const {
  const Link& link = data_parallel_link_;
  const auto [group_index, member] = memberships_[entry.plan].value();
  const ShardGroup& group = groups_[group_index];
  const Buffer<float> whole(link.device, state.size(), "gathering sharded state");
  const Range own = group.map.share(member, group.peers.self);
  link.device->cast(state, float_ref(whole.data(), state, state.all()), own, {});

  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < group.peers.size(); ++peer) {
    const auto add = [&](std::vector<Transfer>& transfers, Range range) {
      if (peer == group.peers.self || range.empty()) return;
      transfers.push_back(
          {group.peers.ranks[peer], whole.data() + range.begin, range.size() * sizeof(float)});
    };
    add(sends, own);
    add(receives, group.map.share(member, peer));
  }
  link.communicator->exchange(sends, receives, link.stream);
  std::vector<float> values = whole.read();
  check();
  return values;
}

const PieceLayout& Ranks::piece(const Entry& entry) const {
  return layout_.pieces[position_of_tensor_[entry.id]];
}

bool Ranks::is_owner(const Entry& entry) const {
  const PieceLayout& layout = piece(entry);
  return is_sharded(entry) ? layout.owner_is_peer : layout.owner == world_.rank();
}

// GPUs tell their hosts of a fault at different moments. A rank that threw at once would leave out
// collectives that the others still queue, so all go on to a step that no host can have passed without seeing
// the fault.
bool Ranks::fault_is_due() const {
  constexpr std::uint32_t kMostStepsAhead = 32;
  return alone() || world_link_.device->is_host() || replica_check_->idle_steps() >= kMostStepsAhead;
}

void Ranks::check() const {
  for (const Link* link : {&data_parallel_link_, &world_link_}) {
    if (link->communicator) link->communicator->check();
  }
}

}  // namespace fp8opt::detail
