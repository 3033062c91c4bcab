// Everything that a step reads and writes, as plain data in the backend's memory.
#pragma once

#include <cstdint>

#include "fp8opt/config.h"
#include "fp8opt/detail/optimizer/exact_sum.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/report.h"

namespace fp8opt::detail {

// Who writes the working weight, and when. The later ones are cast from the masters as they were stored.
enum class WeightWrite : std::uint8_t {
  as_master,    // its codes are the master's
  with_master,  // the update, beside each master, with the last scale, which nearly always still holds
  after_range,  // its blocks span rows, so it waits for the masters of a whole granule
  in_recast,    // its scale waits for the amax of the whole tensor, or the update cannot encode it
};

// What the update does for a parameter besides applying the rule. It does not depend on the gradient.
struct UpdatePolicy {
  WeightWrite weight = WeightWrite::as_master;
  bool feeds_back_error = false;  // see error_feedback.h
};

// One trainable parameter. After construction only `grad` changes, and the addresses of a weight that moves.
struct ParameterPlan {
  TensorRef grad;
  TensorRef weight;
  TensorRef transposed;
  TensorRef master;  // shares the weight's codes if weight_is_master()
  TensorRef slots[kMaxSlots];
  TensorRef average;  // of the masters, in fp32; empty without Config::weight_average

  Range owned;  // the elements that this rank measures, updates and keeps state for
  Placement placement;
  std::uint64_t noise_id = 0;
  float* amax_history = nullptr;  // a ring indexed by the update count, for Scaling::delayed

  std::uint32_t id = 0;         // the tensor's number on every rank
  std::uint32_t amax_slot = 0;  // its entry in StepPlan::weight_amax
  std::int32_t group = 0;
  bool is_expert = false;
  bool counts_in_norm = true;  // false on all replicas but one
  UpdatePolicy policy;

  FP8OPT_HOST_DEVICE bool weight_is_master() const { return policy.weight == WeightWrite::as_master; }
  FP8OPT_HOST_DEVICE bool has_packed_moments() const { return slots[0].kept == Storage::direction_5; }
};

// What has happened to a master since its weight was last settled.
enum class Change : std::uint32_t {
  none,
  updated,   // by the update pass, which also wrote the weight
  replaced,  // from outside, so the weight's scale starts afresh
  restored,  // from a checkpoint, together with `scale`, `next_scale` and the amax history
};

struct ParameterState {
  std::int64_t updates = 0;
  std::int64_t overflows = 0;
  float scale = 1;           // quantized the weight as it stands, where it has a per-tensor scale
  float next_scale = 1;      // the update pass writes with this one
  float feedback_lr = 0;     // the mean rate of the errors that m carries, if any; see error_feedback.h
  float root_offset = 0;     // of packed moments; see packed_codec-inl.h
  float mean_grad_norm = 0;  // of released gradients; see release.h

  // These last for one step.
  float last_root_offset = 0;
  float momentum_kept = 1;
  std::uint32_t nonfinite = 0;  // set by measure
  Change change = Change::none;
  std::uint32_t recast = 0;  // the weight has to be cast again from its master
};

struct ScalerState {
  float scale = 1;
  float override_scale = 0;  // 0 when there is none
  std::int64_t clean_steps = 0;
  std::int32_t overflows_left = 1;  // before the scale is lowered
};

// What the spike guard remembers; see spike_guard.h.
struct RecentNorms {
  double mean = 0;
  std::int64_t count = 0;
  std::int32_t skipped_in_a_row = 0;
};

inline constexpr std::uint32_t kNoTensor = 0xFFFFFFFF;

// A StepReport without strings.
struct StepRecord {
  std::int64_t step = 0;
  double grad_norm = 0;
  double dense_norm = 0;
  double expert_norm = 0;
  double clip_factor = 1;
  double lr = 0;
  float loss_scale = 1;
  std::uint32_t overflow_id = kNoTensor;
  std::int32_t overflow_rank = -1;
  SkipReason skip_reason = SkipReason::none;
  bool has_loss = false;
  double loss = 0;
};

// The settings that shape a run. A load may replace them.
struct StepSettings {
  LossScaleConfig loss_scale;
  ScheduleConfig schedule;
  double reference_lr = 0;  // a group's rate relative to this one is kept under the schedule
  double gradient_clipping = 0;
  double tensor_clipping = 0;
  std::uint64_t seed = 0;
  DelayedScaling delayed_scaling;
  double spike_threshold = 0;
  float average_decay = 0;
};

struct StepScalars {
  StepSettings settings;
  ScalerState scaler;
  float loss_scale = 1;  // the scaler's or the override; the loop may read it in place
  StepCounts counts;
  RecentNorms recent_norms;
  float overflow_elsewhere = 0;  // unless it is zero, a scaler outside the library has called the step off

  // Set when the scale cannot go lower. Steps do nothing until the host has thrown it and cleared it.
  std::uint32_t fault = 0;

  // What decide leaves for the passes that follow it.
  std::uint32_t applying = 0;
  std::uint32_t recorded = 0;  // the step counted, applied or skipped
  float grad_factor = 1;       // unscales and clips
};

struct GroupState {
  Hyperparameters base;
  Hyperparameters current;  // of the step that decide last allowed
  bool bias_correction = true;
};

// The tally is the words that measure fills, and that one integer all-reduce sums over the ranks. After this
// header comes a word for each rank: 0, or the complement of the lowest id whose gradient is not finite
// there. A second for each is 0, or a ReportedLoss. If gradients are released, a third follows: 0, or the
// complement of the bits of the least clip factor among the tensors that were updated there. Last come any
// TensorSums.
struct Tally {
  ExactSum dense;
  ExactSum expert;
};

inline constexpr int kTallyHeaderWords = sizeof(Tally) / sizeof(std::uint64_t);

struct ReportedLoss {
  float value = 0;
  std::uint32_t is_reported = 1;
};

// What measure finds of one tensor's gradient, if Config::tensor_norm_history asks for it.
struct TensorSum {
  ExactSum squares;
  std::uint64_t is_measured;  // these two are flags, which ranks and threads may add to
  std::uint64_t is_nonfinite;
};

inline constexpr int kTensorSumWords = sizeof(TensorSum) / sizeof(std::uint64_t);

enum class Phase : std::uint8_t { idle, reduce, measure, update, gather };

// The time spent in each phase, by the backend's own clock. A GPU's also counts the replays of a graph.
struct PhaseClock {
  std::uint64_t nanoseconds[static_cast<int>(Phase::gather) + 1] = {};
  std::uint64_t phase_start = 0;
  Phase phase = Phase::idle;

  FP8OPT_HOST_DEVICE void enter(Phase next, std::uint64_t now) {
    nanoseconds[static_cast<int>(phase)] += now - phase_start;
    phase_start = now;
    phase = next;
  }
  PhaseTimes times() const {
    const auto seconds = [&](Phase of) {
      return 1e-9 * static_cast<double>(nanoseconds[static_cast<int>(of)]);
    };
    return {seconds(Phase::reduce), seconds(Phase::measure), seconds(Phase::update), seconds(Phase::gather)};
  }
};

struct StepPlan {
  ParameterPlan* parameters = nullptr;
  ParameterState* states = nullptr;
  GroupState* groups = nullptr;
  StepScalars* scalars = nullptr;
  StepRecord* history = nullptr;  // a ring: step n is at (n - 1) % history_length
  std::uint64_t* tally = nullptr;
  std::uint64_t* tensor_tally = nullptr;  // of one released gradient; null in the other modes
  std::uint32_t* weight_amax = nullptr;   // float bits, of the new masters; ranks take their maximum
  TensorSum* tensor_sums = nullptr;       // by id, at the end of the tally; null if they are not wanted
  float* tensor_norms = nullptr;          // a ring like the history, with a row by id for each step

  std::int64_t tensor_norm_steps = 0;
  std::int32_t tensor_sum_count = 0;
  std::int64_t history_length = 1;
  std::int32_t parameter_count = 0;
  std::int32_t group_count = 0;
  std::int32_t amax_count = 0;
  std::int32_t rank = 0;
  std::int32_t rank_count = 1;

  // Where the tally has these words of the first rank, and its TensorSums.
  FP8OPT_HOST_DEVICE std::int64_t loss_words() const { return kTallyHeaderWords + rank_count; }
  FP8OPT_HOST_DEVICE std::int64_t clip_words() const { return loss_words() + rank_count; }
  FP8OPT_HOST_DEVICE std::int64_t tensor_sum_words() const {
    return clip_words() + (tensor_tally != nullptr ? rank_count : 0);
  }
  FP8OPT_HOST_DEVICE std::int64_t tally_words() const {
    return tensor_sum_words() + std::int64_t{tensor_sum_count} * kTensorSumWords;
  }

  // The plan by which one released gradient is measured. Each replica needs that norm.
  StepPlan for_one_tensor() const {
    StepPlan plan = *this;
    plan.tally = tensor_tally;
    return plan;
  }
  FP8OPT_HOST_DEVICE bool counts(const ParameterPlan& parameter) const {
    return parameter.counts_in_norm || tally == tensor_tally;
  }
};

}  // namespace fp8opt::detail
