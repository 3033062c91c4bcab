#include <algorithm>

#include "checkpoint/data_writer.h"
#include "checkpoint/file_names.h"
#include "checkpoint/merge.h"
#include "optimizer/weight_scale.h"
#include "runtime/resume/held_state.h"
#include "runtime/resume/name_list.h"
#include "runtime/resume/resume.h"
#include "tensor/log.h"

namespace fp8opt::detail {
namespace {

constexpr std::ptrdiff_t kMaxSavedSteps = 100'000;  // keeps the manifest within its limit

// For a replica, of which only the checksums are wanted.
class DiscardedFile final : public OutputFile {
 public:
  std::size_t write_some(std::int64_t /*offset*/, const void* /*data*/, std::size_t bytes) override {
    return bytes;
  }
  void sync() override {}
};

// Some of this rank's parameters, and the manifest that describes them.
class Part {
 public:
  Part(const Runtime& runtime, const SaveOptions& options, bool owned) : runtime_(runtime) {
    manifest.config = "{}";
    manifest.optimizer_state = options.optimizer_state;
    for (const Slot& slot : runtime.rule.slots) {
      if (options.optimizer_state)
        manifest.slots.push_back({runtime.slot_names[manifest.slots.size()], slot.kind});
    }
    manifest.files.resize(1);
    const std::vector<ParameterState> states = runtime.states.read();
    for (const Entry& entry : runtime.table.entries) {
      if (runtime.ranks.is_owner(entry) != owned || (entry.plan < 0 && !entry.parameter.save_frozen))
        continue;
      HeldState& held = held_.emplace_back(runtime, entry);
      if (!options.optimizer_state) held.arrays.resize(1);
      manifest.tensors.push_back(describe(held, entry.plan < 0 ? ParameterState{} : states[entry.plan]));
    }
  }

  bool all_finite() const {
    const Buffer<std::uint32_t> amax(runtime_.device, 1, "checking the state");
    for (const HeldState& held : held_) {
      if (held.piece.range.empty()) continue;
      for (const TensorRef& array : held.arrays) runtime_.device->amax(array, held.piece.range, amax.data());
    }
    return amax.read(0) < scalar::kInfinityBits;
  }

  void write_tensors(DataWriter& writer) {
    HostChunk chunk;
    for (std::size_t index = 0; index < held_.size(); ++index) {
      const HeldState& held = held_[index];
      TensorRecord& tensor = manifest.tensors[index];
      if (tensor.amax_history) {
        std::string bytes(tensor.amax_history->bytes, '\0');
        runtime_.device->download(bytes.data(), held.plan->amax_history, bytes.size());
        writer.append(tensor.amax_history, bytes);
      }
      for (std::size_t role = 0; role < held.arrays.size(); ++role) {
        for (const Range range : chunks_of(held.piece.range, granule_of(held.arrays[role]))) {
          chunk.download(*runtime_.device, held.arrays[role], range);
          chunk.join_remainder();
          writer.append(tensor.pieces[0].arrays[role], chunk);
        }
      }
    }
  }

  Manifest manifest;

 private:
  TensorRecord describe(const HeldState& held, const ParameterState& state) const {
    const Entry& entry = *held.entry;
    TensorRecord tensor{.name = entry.parameter.name,
                        .expert = entry.parameter.expert,
                        .aliases = entry.aliases,
                        .shape = held.whole_shape(),
                        .group = entry.parameter.group,
                        .frozen = held.plan == nullptr,
                        .weight_dtype = entry.weight.dtype,
                        .weight_scaling = entry.weight.scaling,
                        .counts = {state.updates, state.overflows}};
    tensor.feedback_lr = state.feedback_lr;
    if (held.plan != nullptr && has_tensor_scale(*held.plan)) {
      tensor.weight_scale = state.scale;
      tensor.next_weight_scale = state.next_scale;
    }
    if (held.plan != nullptr && held.plan->amax_history != nullptr) {
      tensor.amax_history =
          Blob{.bytes = code_bytes(DType::f32, runtime_.config.delayed_scaling.history_length)};
    }
    if (held.piece.range.empty()) return tensor;
    Piece& piece = tensor.pieces.emplace_back(held.piece);
    for (const TensorRef& array : held.arrays) piece.arrays.push_back(array_like(array));
    return tensor;
  }

  const Runtime& runtime_;
  std::vector<HeldState> held_;  // one for each of the manifest's tensors
};

// What is the same on every rank.
void describe_run(Runtime& runtime, Manifest& manifest) {
  const StepScalars scalars = runtime.read_scalars();
  manifest.optimizer = runtime.rule.name;
  manifest.config = runtime.config.to_json();
  manifest.counts = scalars.counts;
  manifest.scaler = {scalars.scaler.scale, std::nullopt, scalars.scaler.clean_steps,
                     scalars.scaler.overflows_left};
  if (scalars.scaler.override_scale != 0) manifest.scaler.override_scale = scalars.scaler.override_scale;
  const std::vector<GroupState> groups = runtime.groups.read();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    manifest.groups.push_back({index == 0 ? "" : runtime.config.groups[index - 1].name, groups[index].base});
  }
  const std::vector<StepRecord> records = runtime.read_history();
  for (auto record = records.end() - std::min(std::ssize(records), kMaxSavedSteps); record != records.end();
       ++record) {
    manifest.history.push_back(runtime.report_of(*record));
  }
}

class Save {
 public:
  Save(Runtime& runtime, const std::string& path, const SaveOptions& options)
      : runtime_(runtime),
        options_(options),
        world_(runtime.ranks.world()),
        files_(resume_state(runtime).files),
        destination_{path, options.keep_last, 0, options.optimizer_state} {}

  void run() {
    begin();
    std::unique_ptr<Snapshot> snapshot = options_.background ? std::make_unique<Snapshot>() : nullptr;
    world_.together([&] {
      if (snapshot != nullptr) {
        write_owned(*snapshot);
      } else {
        write_owned(*files_->create(join_path(destination_.directory(), file_name_)));
      }
      digest_replicas();
    });
    gather_manifest();
    world_.together([&] {
      if (snapshot != nullptr) {
        resume_state(runtime_).background = std::make_unique<BackgroundSave>(
            BackgroundSave::Job{files_, destination_.directory(), file_name_, std::move(snapshot),
                                std::move(transaction_), std::move(manifest_)});
      } else if (is_root()) {
        transaction_->commit(manifest_);
      }
    });
  }

 private:
  bool is_root() const { return world_.rank() == 0; }

  void begin() {
    world_.together([&] {
      if (!runtime_.broken.empty())
        throw CheckpointError(runtime_.broken + "; the state is incomplete until a load succeeds");
      const StepCounts counts = runtime_.read_scalars().counts;
      destination_.step = counts.applied + counts.skipped;
    });
    const std::string terms =
        fmt::format("step {}, optimizer_state {}, keep_last {}, background {}", destination_.step,
                    options_.optimizer_state, options_.keep_last, options_.background);
    const std::string root_terms = world_.broadcast(terms);
    world_.together([&] {
      if (terms != root_terms) fail("this rank saves with {}, and rank 0 with {}", terms, root_terms);
      if (is_root()) transaction_ = std::make_unique<Transaction>(files_, destination_);
    });
    const std::string generation =
        world_.broadcast(is_root() ? std::to_string(transaction_->generation()) : "");
    file_name_ = data_file_name(std::stoll(generation), world_.rank());
  }

  void write_owned(OutputFile& file) {
    const std::string optimizer_data =
        runtime_.subclass && options_.optimizer_state ? runtime_.subclass->save_state() : "";
    Part part(runtime_, options_, true);
    Manifest& manifest = part.manifest;
    if (is_root()) {
      describe_run(runtime_, manifest);
      manifest.user_data = blob_for(options_.user_data);
    }
    manifest.finite = part.all_finite();
    manifest.files[0].name = file_name_;
    manifest.ranks = {{blob_for(options_.rank_data), blob_for(optimizer_data)}};

    DataWriter writer(file, manifest, world_.rank());
    writer.append(manifest.user_data, options_.user_data);
    writer.append(manifest.ranks[0].rank_data, options_.rank_data);
    writer.append(manifest.ranks[0].optimizer_data, optimizer_data);
    part.write_tensors(writer);
    writer.finish();
    manifest_ = std::move(manifest);
  }

  void digest_replicas() {
    if (world_.size() == 1) return;
    Part part(runtime_, options_, false);
    DiscardedFile nowhere;
    DataWriter writer(nowhere, part.manifest, world_.rank());
    part.write_tensors(writer);
    replica_digests_ = piece_digests(part.manifest);
  }

  void gather_manifest() {
    const std::vector<std::string> texts = world_.gather(is_root() ? "" : manifest_text(manifest_));
    const std::vector<std::string> digests = world_.gather(replica_digests_);
    world_.together([&] {
      if (!is_root()) return;
      std::vector<Manifest> others;
      for (std::size_t rank = 1; rank < texts.size(); ++rank) {
        others.push_back(parse_manifest(texts[rank], fmt::format("the manifest of rank {}", rank)));
      }
      merge_manifests(manifest_, std::move(others));
      warn_of(mark_drift(manifest_, digests));
    });
  }

  void warn_of(const std::vector<std::string>& drifted) const {
    const std::string path = quote(destination_.directory());
    if (!drifted.empty()) {
      log_warning(fmt::format("replicas have drifted apart, and {} holds only one of each: {}", path,
                              name_list(drifted)));
    }
    if (!manifest_.finite) log_warning(fmt::format("the state being saved to {} is not finite", path));
  }

  Runtime& runtime_;
  const SaveOptions& options_;
  HostCollectives world_;
  std::shared_ptr<FileSystem> files_;
  Destination destination_;
  std::unique_ptr<Transaction> transaction_;  // on rank 0
  std::string file_name_;
  Manifest manifest_;
  std::string replica_digests_;
};

}  // namespace

void save_checkpoint(Runtime& runtime, const std::string& path, const SaveOptions& options) {
  finish_background_save(runtime);
  Save(runtime, path, options).run();
}

void finish_background_save(Runtime& runtime) {
  const std::unique_ptr<BackgroundSave> background = std::move(resume_state(runtime).background);
  if (background != nullptr) background->finish(runtime.ranks.world());
}

}  // namespace fp8opt::detail
