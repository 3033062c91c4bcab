// A schema lists each record's fields once, for the writer and the reader of JSON and of columns alike.
// `field(key, value)` is required, unless the value is an optional. With a third argument, the field may be
// left out when it has that value. These are the records that every version has kept as they were.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/enum_names.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

inline constexpr EnumNames<SlotKind, 4> kSlotKinds{{"momentum", "variance", "exact", "fine"}};
inline constexpr EnumNames<SkipReason, 5> kSkipReasons{
    {"none", "overflow", "norm_too_large", "vetoed", "spike"}};

inline std::string_view name_of(SlotKind kind) { return kSlotKinds.name(kind); }

inline std::optional<DType> named(std::string_view name, DType /*tag*/) { return dtype_named(name); }
inline std::optional<Scaling> named(std::string_view name, Scaling /*tag*/) { return scaling_named(name); }
inline std::optional<Storage> named(std::string_view name, Storage /*tag*/) { return storage_named(name); }
inline std::optional<SlotKind> named(std::string_view name, SlotKind /*tag*/) {
  return kSlotKinds.find(name);
}
inline std::optional<SkipReason> named(std::string_view name, SkipReason /*tag*/) {
  return kSkipReasons.find(name);
}

// Enumerations go by name, so that a new storage is refused by the readers that lack it.
template <class Enum>
Enum known_value(std::string_view name, std::string_view key) {
  const std::optional<Enum> found = named(name, Enum{});
  if (!found) fail("'{}' is {}, which this version does not know", key, quote(name.substr(0, 100)));
  return *found;
}

template <class T>
inline constexpr bool kIsVector = false;
template <class T>
inline constexpr bool kIsVector<std::vector<T>> = true;

struct CommonSchema {
  static void fields(auto& field, SlotRecord& slot) {
    field("name", slot.name);
    field("kind", slot.kind);
  }

  static void fields(auto& field, ScalerRecord& scaler) {
    field("scale", scaler.scale);
    field("override", scaler.override_scale);
    field("clean_steps", scaler.clean_steps);
    field("overflows_left", scaler.overflows_left);
  }

  static void fields(auto& field, DataFile& file) {
    field("name", file.name);
    field("bytes", file.bytes);
  }

  static void fields(auto& field, std::pair<std::string, double>& tensor_norm) {
    field("name", tensor_norm.first);
    field("norm", tensor_norm.second);
  }

  static void fields(auto& field, StepReport& report) {
    field("step", report.step);
    field("grad_norm", report.grad_norm);
    field("dense_norm", report.dense_norm, report.grad_norm);
    field("expert_norm", report.expert_norm, 0.0);
    field("clip_factor", report.clip_factor, 1.0);
    field("loss_scale", report.loss_scale);
    field("lr", report.lr);
    field("skip_reason", report.skip_reason, SkipReason::none);
    field("overflow_parameter", report.overflow_parameter, {});
    field("overflow_rank", report.overflow_rank, -1);
    field("loss", report.loss);
    field("tensor_norms", report.tensor_norms, {});
    if constexpr (field_reads<decltype(field)>) report.skipped = report.skip_reason != SkipReason::none;
  }

 protected:
  template <class Field>
  static constexpr bool field_reads = std::remove_reference_t<Field>::kReads;

  static void rate_fields(auto& field, Hyperparameters& rates) {
    field("lr", rates.lr);
    field("weight_decay", rates.weight_decay);
    field("beta1", rates.beta1);
    field("beta2", rates.beta2);
    field("eps", rates.eps);
  }

  static void cut_fields(auto& field, Cut& cut) {
    field("shape", cut.shape);
    field("whole_shape", cut.place.whole_shape, {});
    field("offsets", cut.place.offsets, {});
    field("flat_offset", cut.place.flat_offset, {});
    field("begin", cut.range.begin);
    field("end", cut.range.end);
  }

  static void tensor_fields(auto& field, TensorRecord& tensor) {
    field("name", tensor.name);
    field("expert", tensor.expert, std::int64_t{-1});
    field("aliases", tensor.aliases, {});
    field("shape", tensor.shape);
    field("frozen", tensor.frozen, false);
    field("drifted", tensor.drifted, false);
    field("updates", tensor.counts.updates);
    field("overflows", tensor.counts.overflows);
    field("weight_dtype", tensor.weight_dtype);
    field("weight_scaling", tensor.weight_scaling, Scaling::tensor_pow2);
    field("weight_scale", tensor.weight_scale);
    field("next_weight_scale", tensor.next_weight_scale, 1.0F);
    field("feedback_lr", tensor.feedback_lr, 0.0F);
    field("mean_grad_norm", tensor.mean_grad_norm, 0.0F);
  }
};

}  // namespace fp8opt::detail
