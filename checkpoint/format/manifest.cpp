#include "checkpoint/format/manifest.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/record_fields.h"

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kMaxCount = std::int64_t{1} << 60;

void check_count(std::int64_t count, std::string_view what) {
  if (count < 0 || count > kMaxCount) fail("{} is {}", what, count);
}

void check_scale(float scale, std::string_view what) {
  if (!(scale > 0) || std::isinf(scale)) fail("{} is {}", what, scale);
}

void check_tensor(const Manifest& manifest, const TensorRecord& tensor) {
  check_count(tensor.counts.updates, "its update count");
  check_count(tensor.counts.overflows, "its overflow count");
  if (!(tensor.feedback_lr >= 0)) fail("its feedback rate is {}", tensor.feedback_lr);
  if (!std::isfinite(tensor.mean_grad_norm) || tensor.mean_grad_norm < 0) {
    fail("the mean norm of its gradients is {}", tensor.mean_grad_norm);
  }
  if (tensor.amax_history && tensor.amax_history->bytes % sizeof(float) != 0) {
    fail("its amax history has {} bytes", tensor.amax_history->bytes);
  }
  if (tensor.group < 0 || tensor.group >= std::ssize(manifest.groups)) {
    fail("it is in group {} of {}", tensor.group, manifest.groups.size());
  }
  const std::size_t roles = 1 + manifest.slots(tensor).size();
  std::int64_t unclaimed = element_count(tensor.shape, "the whole");
  for (const Piece& piece : tensor.pieces) {
    const Cut& cut = *piece.cut;
    if (cut.whole_shape() != tensor.shape) fail("a piece belongs to a tensor of another shape");
    if (cut.arrays.size() != roles) fail("a piece has {} arrays, not {}", cut.arrays.size(), roles);
    if (cut.has_packed_moments() && !manifest.groups[tensor.group].has_two_moments()) {
      fail("a piece has packed moments, but its slots are not a momentum and a variance");
    }
    if (!(piece.root_offset >= 0) || std::isinf(piece.root_offset)) {
      fail("a piece's root offset is {}", piece.root_offset);
    }
    unclaimed -= cut.range.size();
    if (unclaimed < 0) fail("its pieces hold more elements than its shape");
  }
}

void check_tensors(const Manifest& manifest) {
  std::set<std::pair<std::string_view, std::int64_t>> keys;
  for (const TensorRecord& tensor : manifest.tensors) {
    try {
      if (!keys.emplace(tensor.name, tensor.expert).second) fail("it is listed twice");
      check_tensor(manifest, tensor);
    } catch (const ArgumentError& error) {
      fail("tensor {}: {}", quote(label_of(tensor.key())), error.what());
    }
  }
}

void check_groups(const Manifest& manifest) {
  if (manifest.groups.empty() || !manifest.groups[0].name.empty()) fail("it lacks the default group");
  for (const GroupRecord& group : manifest.groups) {
    if (group.averaged && (group.slots.empty() || group.slots.back().kind != SlotKind::exact))
      fail("group {} lacks the slot of its average", quote(group.name));
    if (group.own_slot_count() > kMaxSlots) fail("there are {} slots", group.slots.size());
    if (!manifest.optimizer_state && !group.slots.empty()) fail("there are slots without optimizer state");
  }
}

// The blobs of a file take no more than it has, which bounds a reader's work by the size of the files.
void check_files(const Manifest& manifest) {
  std::set<std::string_view> names;
  std::vector<std::int64_t> room;
  for (const DataFile& file : manifest.files) {
    if (!generation_of(file.name) || !names.insert(file.name).second) {
      fail("{} is not the name of a data file in the checkpoint's own directory", quote(file.name));
    }
    if (file.bytes < 0 || file.bytes > kMaxElements) fail("{} has {} bytes", quote(file.name), file.bytes);
    room.push_back(file.bytes);
  }
  if (names.empty() || manifest.ranks.empty()) fail("it lists no data file, or no rank");

  const auto claim = [&](const Blob& blob) {
    if (blob.file < 0 || blob.file >= std::ssize(room))
      fail("data is in file {} of {}", blob.file, room.size());
    const DataFile& file = manifest.files[blob.file];
    if (blob.bytes < 0 || blob.bytes > room[blob.file] || blob.offset < 0 || blob.offset > file.bytes) {
      fail("{} cannot hold {} more bytes at {}", quote(file.name), blob.bytes, blob.offset);
    }
    room[blob.file] -= blob.bytes;
  };
  for (const Blob* blob : manifest.loose_blobs()) claim(*blob);
  for (const TensorRecord& tensor : manifest.tensors) {
    for (const Piece& piece : tensor.pieces) claim({piece.file, piece.offset, piece.cut->bytes()});
  }
}

void check_progress(const Manifest& manifest) {
  check_count(manifest.counts.applied, "the count of applied steps");
  check_count(manifest.counts.skipped, "the count of skipped steps");
  check_count(manifest.scaler.clean_steps, "the count of clean steps");
  check_count(manifest.scaler.overflows_left, "the scaler's remaining hysteresis");
  check_scale(manifest.scaler.scale, "the loss scale");
  check_scale(manifest.scaler.override_scale.value_or(1), "the overriding loss scale");
  const SpikeGuardRecord guard = manifest.spike_guard.value_or(SpikeGuardRecord{});
  check_count(guard.steps, "the count of the spike guard's steps");
  check_count(guard.skipped_in_a_row, "the count of spikes in a row");
  if (!(guard.mean_norm >= 0) || std::isinf(guard.mean_norm))
    fail("the mean of recent norms is {}", guard.mean_norm);
  std::int64_t previous = 0;
  for (const StepReport& report : manifest.history) {
    if (report.step <= previous || report.step > manifest.step()) {
      fail("step {} is out of place in the history", report.step);
    }
    previous = report.step;
  }
}

}  // namespace

void require_within_limits(std::int64_t tensors, std::int64_t pieces) {
  if (tensors > kMaxTensors) fail("the model has {} tensors, and the limit is {}", tensors, kMaxTensors);
  if (pieces > kMaxPieces) {
    fail(
        "the ranks hold the model in {} pieces, and a checkpoint's limit is {}. A tensor that is split over "
        "N ranks counts as N pieces",
        pieces, kMaxPieces);
  }
}

std::int64_t TensorRecord::stored_size() const {
  std::int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.cut->range.size();
  return total;
}

std::int64_t TensorRecord::bytes() const {
  std::int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.cut->bytes();
  return total;
}

const std::vector<SlotRecord>& Manifest::slots(const TensorRecord& tensor) const {
  static const std::vector<SlotRecord> kNone;
  return tensor.frozen ? kNone : groups[tensor.group].slots;
}

std::vector<std::string> Manifest::roles(const TensorRecord& tensor) const {
  std::vector<std::string> names{std::string(kMasterRole)};
  for (const SlotRecord& slot : slots(tensor)) names.push_back(slot.name);
  return names;
}

std::vector<std::string> Manifest::slot_names() const {
  std::vector<std::string> names;
  for (const GroupRecord& group : groups) {
    for (const SlotRecord& slot : group.slots) {
      if (std::ranges::count(names, slot.name) == 0) names.push_back(slot.name);
    }
  }
  return names;
}

std::vector<const Blob*> Manifest::loose_blobs() const {
  std::vector<const Blob*> all;
  const auto add = [&](const std::optional<Blob>& blob) {
    if (blob) all.push_back(&*blob);
  };
  add(user_data);
  for (const RankRecord& rank : ranks) {
    add(rank.rank_data);
    add(rank.optimizer_data);
  }
  for (const TensorRecord& tensor : tensors) add(tensor.amax_history);
  return all;
}

std::int64_t Manifest::data_bytes() const {
  std::int64_t total = 0;
  for (const Blob* blob : loose_blobs()) total += blob->bytes;
  for (const TensorRecord& tensor : tensors) total += tensor.bytes();
  return total;
}

std::string label_of(const TensorKey& key) {
  return key.second < 0 ? key.first : fmt::format("{}[expert {}]", key.first, key.second);
}

void validate_manifest(const Manifest& manifest, std::string_view what) {
  try {
    check_progress(manifest);
    check_groups(manifest);
    check_files(manifest);
    check_tensors(manifest);
  } catch (const ArgumentError& error) {
    fail<CheckpointError>("{} is inconsistent: {}", what, error.what());
  }
}

std::string_view name_of(SkipReason reason) { return kSkipReasons.name(reason); }

}  // namespace fp8opt::detail
