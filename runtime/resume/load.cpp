#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/directory.h"
#include "checkpoint/parallel.h"
#include "runtime/resume/name_list.h"
#include "runtime/resume/resume.h"
#include "runtime/resume/run_load.h"
#include "runtime/resume/tensor_load.h"
#include "tensor/float_mode.h"
#include "tensor/log.h"

namespace fp8opt::detail {
namespace {

// The load of one checkpoint, in stages. Nothing changes before apply().
class Load {
 public:
  Load(Runtime& runtime, const LoadOptions& options)
      : runtime_(runtime), options_(options), world_(runtime.ranks.world()) {}

  // A CheckpointError means damage, here and in verify().
  void open(const std::string& path, bool must_be_finite) {
    world_.together([&] {
      reader_.emplace(resume_state(runtime_).files, path);
      if (must_be_finite && !manifest().finite)
        fail<CheckpointError>("{} holds values that are not finite", what());
    });
    const std::string identity = fmt::format("{} tensors at step {} in {}", manifest().tensors.size(),
                                             manifest().step(), manifest().files[0].name);
    const std::string root_identity = world_.broadcast(identity);
    world_.together([&] {
      if (identity != root_identity)
        fail<IoError>("{} has {} here, and {} on rank 0", what(), identity, root_identity);
    });
    report_.path = path;
    report_.step = manifest().step();
    report_.optimizer_state = options_.optimizer_state && manifest().optimizer_state;
  }

  bool lacks_wanted_state() const { return options_.optimizer_state && !report_.optimizer_state; }

  // A CheckpointError means that it does not fit the model.
  void match() {
    std::vector<std::uint64_t> uses(manifest().tensors.size());
    world_.together([&] {
      if (report_.optimizer_state) run_.emplace(runtime_, manifest(), options_, what());
      if (report_.optimizer_state && runtime_.subclass) choose_optimizer_data();
      for (const Entry& entry : runtime_.table.entries) match_entry(entry, uses);
    });
    uses = world_.sum(std::move(uses));
    for (std::size_t index = 0; index < uses.size(); ++index) {
      if (uses[index] == 0) report_.extra.push_back(label_of(manifest().tensors[index].key()));
    }
    world_.together([&] {
      if (options_.partial || misfits().empty()) return;
      fail<CheckpointError>("{} does not fit the model. {}. LoadOptions::partial would load the rest", what(),
                            misfits());
    });
  }

  void verify() {
    world_.together([&] {
      std::vector<const Blob*> blobs;
      for (const TensorLoad& tensor : tensors_) tensor.add_blobs(blobs);
      reader_->verify(blobs, runtime_.context.threads);
      report_.user_data = reader_->read_bytes(manifest().user_data);
      for (const RankRecord& rank : manifest().ranks)
        report_.rank_data.push_back(reader_->read_bytes(rank.rank_data));
      optimizer_data_ = reader_->read_bytes(optimizer_blob_);
    });
  }

  LoadReport apply(Start start) {
    if (report_.optimizer_state && runtime_.subclass) offer_to_subclass();
    const bool restores_all = report_.optimizer_state && report_.missing.empty() && report_.reshaped.empty();
    const std::string still_broken = restores_all ? "" : runtime_.broken;
    runtime_.broken = fmt::format("the load of {} failed after it had begun to change the state", what());
    if (start == Start::empty) initialize_unloaded();
    std::vector<Change> changes(runtime_.plans.size(), Change::none);
    world_.together([&] {
      if (run_) run_->run(runtime_);
      if (!run_) enter_stage(runtime_, options_.stage);
      load_tensors(changes);
    });
    runtime_.rebuild_weights(changes);
    runtime_.device->wait();
    runtime_.broken = still_broken;
    if (run_) report_.changed_settings = run_->changes();
    announce();
    return report_;
  }

 private:
  const Manifest& manifest() const { return reader_->manifest(); }
  std::string what() const { return quote(reader_->path()); }

  const TensorRecord* find_record(const Entry& entry) const {
    const TensorRecord* record = reader_->find({entry.parameter.name, entry.parameter.expert});
    for (const std::string& alias : entry.aliases) {
      if (record == nullptr) record = reader_->find({alias, entry.parameter.expert});
    }
    return record;
  }

  void match_entry(const Entry& entry, std::vector<std::uint64_t>& uses) {
    HeldState held(runtime_, entry);
    const std::string label = label_of(held.key());
    const TensorRecord* record = find_record(entry);
    if (record != nullptr) uses[record - manifest().tensors.data()] = 1;
    if (record != nullptr && record->shape != held.whole_shape()) {
      report_.reshaped.push_back(label);
      shape_changes_.push_back(fmt::format("{} is {} there and {} here", label, shape_text(record->shape),
                                           shape_text(held.whole_shape())));
    } else if (record != nullptr && covers(*record, {entry.placement, entry.weight.all()})) {
      tensors_.emplace_back(runtime_, std::move(held), *reader_, *record, report_.optimizer_state);
    } else if (entry.plan >= 0 || entry.parameter.save_frozen) {
      report_.missing.push_back(label);
    }
  }

  std::string misfits() const {
    std::vector<std::string> parts;
    if (!report_.missing.empty()) parts.push_back("Missing from it: " + name_list(report_.missing));
    if (!report_.extra.empty()) parts.push_back("Extra in it: " + name_list(report_.extra));
    if (!shape_changes_.empty()) parts.push_back("Reshaped: " + name_list(shape_changes_));
    return fmt::format("{}", fmt::join(parts, ". "));
  }

  // The library cannot reshard bytes that it does not understand, but it can hand out ones that all shared.
  void choose_optimizer_data() {
    const std::vector<RankRecord>& ranks = manifest().ranks;
    const auto checksum = [](const RankRecord& rank) {
      return rank.optimizer_data.value_or(Blob{}).checksum;
    };
    const bool same_ranks = std::ssize(ranks) == world_.size();
    if (!same_ranks && std::ranges::count(ranks, checksum(ranks[0]), checksum) != std::ssize(ranks)) {
      fail<CheckpointError>(
          "in {}, each of {} ranks has its own Optimizer::save_state, which {} ranks cannot share out",
          what(), ranks.size(), world_.size());
    }
    optimizer_blob_ = ranks[same_ranks ? world_.rank() : 0].optimizer_data;
  }

  // If another rank's subclass refuses, this one gets its own state back.
  void offer_to_subclass() {
    std::optional<std::string> to_restore;
    try {
      world_.together([&] {
        std::string before = world_.size() > 1 ? runtime_.subclass->save_state() : "";
        runtime_.subclass->load_state(optimizer_data_);
        to_restore = std::move(before);
      });
    } catch (...) {
      if (to_restore) runtime_.subclass->load_state(*to_restore);
      throw;
    }
  }

  void initialize_unloaded() {
    std::vector<bool> unloaded(runtime_.table.entries.size(), true);
    for (const TensorLoad& tensor : tensors_)
      unloaded[&tensor.entry() - runtime_.table.entries.data()] = false;
    runtime_.take_masters(true, unloaded);
  }

  void load_tensors(std::vector<Change>& changes) {
    std::vector<ParameterState> states = runtime_.states.read();
    run_tasks(tensors_.size(), runtime_.device->is_host() ? runtime_.context.threads : 1,
              [&](std::size_t index) {
                const IeeeMode ieee;
                const int plan = tensors_[index].entry().plan;
                ParameterState unused;
                const Change change = tensors_[index].run(plan < 0 ? unused : states[plan]);
                if (plan >= 0) changes[plan] = change;
              });
    runtime_.states.write(states);
  }

  void announce() const {
    const bool left_out_here = !report_.missing.empty() || !report_.reshaped.empty();
    if (left_out_here || (world_.rank() == 0 && !report_.extra.empty())) {
      log_warning(fmt::format("loaded only part of {}. {}", what(), misfits()));
    }
    if (world_.rank() != 0) return;
    log_info(fmt::format("loaded {} of step {} from {}",
                         report_.optimizer_state ? "the state" : "the weights", report_.step, what()));
    if (lacks_wanted_state()) {
      log_warning(fmt::format(
          "{} has no optimizer state, so moments, counters and the scaler stay as they were", what()));
    }
    if (!manifest().finite) log_warning(fmt::format("{} holds values that are not finite", what()));
    if (run_) run_->announce(what());
  }

  Runtime& runtime_;
  const LoadOptions& options_;
  HostCollectives world_;
  std::optional<CheckpointReader> reader_;
  std::optional<RunLoad> run_;
  std::vector<TensorLoad> tensors_;
  std::vector<std::string> shape_changes_;
  std::optional<Blob> optimizer_blob_;
  std::string optimizer_data_;
  LoadReport report_;
};

// Rank 0 looks, so that all try the same ones in the same order.
std::vector<std::string> candidates_at(Runtime& runtime, const std::string& path) {
  const HostCollectives world = runtime.ranks.world();
  std::string suffixes;
  world.together([&] {
    runtime.require_between_steps("load");
    if (world.rank() != 0) return;
    for (const std::string& found : require_checkpoints_at(*resume_state(runtime).files, path)) {
      suffixes += found.substr(path.size()) + '\n';
    }
  });
  suffixes = world.broadcast(suffixes);
  std::vector<std::string> candidates;
  for (std::size_t begin = 0; begin < suffixes.size(); begin = suffixes.find('\n', begin) + 1) {
    candidates.push_back(path + suffixes.substr(begin, suffixes.find('\n', begin) - begin));
  }
  return candidates;
}

}  // namespace

LoadReport load_checkpoint(Runtime& runtime, const std::string& path, const LoadOptions& options,
                           Start start) {
  finish_background_save(runtime);
  require_agreed(options, runtime.ranks.world());
  std::vector<std::string> damage;
  std::vector<std::string> candidates = candidates_at(runtime, path);
  const std::size_t found = candidates.size();
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    const std::string candidate = candidates[index];
    const bool in_run = candidate != path;
    const auto is_sound = [&](const std::function<void()>& stage) {
      try {
        stage();
        return true;
      } catch (const CheckpointError& error) {
        if (!in_run || is_newer_checkpoint(*resume_state(runtime).files, candidate)) throw;
        damage.emplace_back(error.what());
        if (runtime.ranks.world().rank() == 0) log_warning("passing over a checkpoint: " + damage.back());
        return false;
      }
    };
    Load load(runtime, options);
    if (!is_sound([&] { load.open(candidate, in_run); })) continue;
    // Weights alone would restart the moments and the schedule, so they are the last resort.
    if (load.lacks_wanted_state() && index < found && found > 1) {
      if (runtime.ranks.world().rank() == 0)
        log_warning(
            fmt::format("{} has no optimizer state; looking for an earlier one that has", quote(candidate)));
      candidates.push_back(candidate);
      continue;
    }
    load.match();
    if (!is_sound([&] { load.verify(); })) continue;
    return resume_state(runtime).last_load = load.apply(start);
  }
  fail<CheckpointError>("none of the {} checkpoints in {} is good. The newest: {}", damage.size(),
                        quote(path), damage.at(0));
}

}  // namespace fp8opt::detail
