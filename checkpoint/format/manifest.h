// All that a checkpoint says about its data. docs/checkpoint-format.md describes each field.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/format/cut.h"
#include "fp8opt/config.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/report.h"

namespace fp8opt::detail {

inline constexpr std::string_view kMasterRole = "master";
inline constexpr std::size_t kMaxArrays = 2 + kMaxSlots;  // with the master and an average

// Every rank that loads holds a record of each tensor and each piece, which these keep to about a gigabyte.
inline constexpr std::int64_t kMaxTensors = 1'000'000;
inline constexpr std::int64_t kMaxPieces = 16'000'000;
// Throws ArgumentError for a model past them.
void require_within_limits(std::int64_t tensors, std::int64_t pieces);

// Some of the data of one file.
struct Blob {
  int file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  std::uint64_t checksum = 0;
};

// What one rank saved of a tensor. Its arrays follow one another in the data.
struct Piece {
  std::shared_ptr<const Cut> cut;
  int file = 0;
  float scale_inv = 1;  // of the master, if its format has one
  std::int64_t offset = 0;
  std::array<std::uint64_t, kMaxArrays> checksums{};
  float root_offset = 0;  // of packed moments; see packed_codec-inl.h

  Blob blob(std::size_t role) const {
    const ArrayFormat& array = cut->arrays.at(role);
    return {file, offset + array.offset, array.bytes(), checksums[role]};
  }
  std::optional<float> scale_inv_of(std::size_t role) const {
    return cut->arrays.at(role).has_scale_inv ? std::optional(scale_inv) : std::nullopt;
  }
};

using TensorKey = std::pair<std::string, std::int64_t>;  // name and expert

struct TensorRecord {
  std::string name;
  std::int64_t expert = -1;
  std::vector<std::string> aliases{};  // the other names of a tied parameter
  std::vector<std::int64_t> shape{};   // of the whole tensor
  int group = 0;                       // in Manifest::groups
  bool frozen = false;                 // its one array is the weight
  bool drifted = false;                // replicas differed when it was saved

  DType weight_dtype = DType::f32;
  Scaling weight_scaling = Scaling::tensor_pow2;
  std::optional<float> weight_scale{};  // if the weight has a scale for the whole tensor
  float next_weight_scale = 1;
  float feedback_lr = 0;     // above 0, m also holds the rounding error of the weight, at this rate
  float mean_grad_norm = 0;  // what released gradients are clipped against
  std::optional<Blob> amax_history{};

  ParameterCounts counts{};
  std::vector<Piece> pieces{};

  TensorKey key() const { return {name, expert}; }
  std::int64_t size() const { return element_count(shape, name); }
  // Fewer than size() if the ranks that saved held only part of the tensor.
  std::int64_t stored_size() const;
  // Of its arrays.
  std::int64_t bytes() const;
};

struct SlotRecord {
  std::string name;
  SlotKind kind = SlotKind::exact;
};

struct GroupRecord {
  std::string name;
  Hyperparameters hyperparameters{};  // before the schedule
  std::string optimizer{};
  std::vector<SlotRecord> slots{};  // none without optimizer state
  bool custom = false;              // the optimizer is a user's, whatever its name
  bool averaged = false;            // the last slot is not the optimizer's, but an average of the weights

  std::size_t own_slot_count() const { return slots.size() - (averaged ? 1 : 0); }
  // Whether the optimizer's slots are a momentum and then a variance.
  bool has_two_moments() const {
    return own_slot_count() == 2 && slots[0].kind == SlotKind::momentum &&
           slots[1].kind == SlotKind::variance;
  }
};

struct ScalerRecord {
  float scale = 1;
  std::optional<float> override_scale{};
  std::int64_t clean_steps = 0;
  int overflows_left = 1;
};

// Of Config::spike_threshold.
struct SpikeGuardRecord {
  double mean_norm = 0;
  std::int64_t steps = 0;
  int skipped_in_a_row = 0;
};

// Version 1 gave the codes and the scales of each array an entry and a checksum of their own. Those entries,
// laid end to end, stand for the file's data.
struct KeyedBlob : Blob {
  std::string key{};
};

struct DataFile {
  std::string name;
  std::int64_t bytes = 0;
  std::vector<KeyedBlob> version1_entries{};
};

struct IndexFile {
  std::string name;
  std::int64_t bytes = 0;
  std::uint64_t checksum = 0;
};

// The bytes that belong to one rank.
struct RankRecord {
  std::optional<Blob> rank_data{};
  std::optional<Blob> optimizer_data{};  // Optimizer::save_state
};

struct Manifest {
  // What manifest.json holds, whose size does not depend on the model.
  std::int64_t version = 0;  // that was read
  StepCounts counts{};
  bool optimizer_state = true;
  bool finite = true;                 // every master and slot is
  std::string config = "{}";          // as Config::to_json gives it
  std::vector<GroupRecord> groups{};  // the first has the parameters that name none
  ScalerRecord scaler{};
  std::optional<SpikeGuardRecord> spike_guard{};
  IndexFile index{};

  // What the index holds.
  std::optional<Blob> user_data{};
  std::vector<RankRecord> ranks{};
  std::vector<DataFile> files{};
  std::vector<TensorRecord> tensors{};
  std::vector<StepReport> history{};

  std::int64_t step() const { return counts.applied + counts.skipped; }
  const std::string& optimizer() const { return groups.front().optimizer; }

  const std::vector<SlotRecord>& slots(const TensorRecord& tensor) const;
  // The names of a tensor's arrays: "master", then the slots.
  std::vector<std::string> roles(const TensorRecord& tensor) const;
  // Those of all groups, each once.
  std::vector<std::string> slot_names() const;

  // All but the tensors' arrays.
  std::vector<const Blob*> loose_blobs() const;
  std::int64_t data_bytes() const;
};

// The name, and "[expert 3]" where that applies.
std::string label_of(const TensorKey& key);

// Throws CheckpointError, starting with `what`, unless the fields agree with each other.
void validate_manifest(const Manifest& manifest, std::string_view what);

std::string_view name_of(SkipReason reason);

}  // namespace fp8opt::detail
