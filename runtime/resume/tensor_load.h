#pragma once

#include <optional>
#include <vector>

#include "checkpoint/reshard/transfer.h"
#include "runtime/resume/new_rows.h"
#include "runtime/state/state_store.h"

namespace fp8opt::detail {

struct WeightScales {
  float current = 1;
  float next = 1;
};

// For a frozen weight, or one that is its own master, if it has a scale for the whole tensor.
std::optional<WeightScales> choose_weight_scales(const ArrayTransfer& transfer, const TensorRef& master,
                                                 const TensorRecord& record, bool frozen);

// What the moments that `transfer` delivers are to be packed with; 0 unless `layout` is one of those.
float choose_root_offset(const ArrayTransfer& transfer, const TensorRef& layout, const Manifest& manifest,
                         const TensorRecord& record);

// Brings one parameter's state from a checkpoint.
class TensorLoad {
 public:
  // With `optimizer_state`, the checkpoint's slots are the optimizer's.
  TensorLoad(const StateStore& store, const Entry& entry, const CheckpointReader& reader,
             const TensorRecord& record, bool optimizer_state);
  TensorLoad(const TensorLoad&) = delete;
  TensorLoad& operator=(const TensorLoad&) = delete;

  // Adds the arrays that run() will read.
  void select(Selection& selection) const;

  // Overwrites the parameter's memory, and returns how its weight is to be rebuilt. `rows` is null unless it
  // has grown.
  Change run(ParameterState& state, const NewRows* rows) const;

 private:
  // Returns whether it has a scale for the whole tensor.
  bool load_master(ParameterState& state, const NewRows* rows) const;
  std::int64_t end_of_saved_blocks(const TensorRef& array) const;
  void load_array(std::size_t role, std::int64_t end, const ArrayTransfer::Encoding& encoding) const;
  std::vector<float> saved_or_zero(std::size_t role, Range range) const;
  void write_grown_master(Range range, const NewRows& rows, std::optional<float> scale) const;
  void write_grown_slot(std::size_t role, Range range, float root_offset) const;
  bool has_saved_weight_scale() const;
  void load_amax_history() const;

  const StateStore& store_;
  const Entry& entry_;
  const ParameterPlan* plan_;  // null if frozen
  Range kept_;                 // the elements that this rank keeps
  Cut cut_;                    // those of them that the checkpoint has
  const CheckpointReader& reader_;
  const TensorRecord& record_;
  bool optimizer_state_;
  std::vector<ArrayTransfer> transfers_;  // for the first of the store's arrays
};

}  // namespace fp8opt::detail
