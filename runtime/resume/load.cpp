#include <algorithm>

#include "base/errors.h"
#include "base/float_mode.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/parallel.h"
#include "checkpoint/io/run_directory.h"
#include "runtime/resume/matching.h"
#include "runtime/resume/resume.h"
#include "runtime/resume/run_load.h"
#include "runtime/resume/saved_part.h"
#include "runtime/resume/tensor_load.h"

namespace fp8opt::detail {
namespace {

// The load of one checkpoint, in stages, each of which throws on all ranks or on none. Nothing changes before
// overwrite().
class Load {
 public:
  Load(const LoadTarget& target, ResumeState& resume, const LoadOptions& options)
      : target_(target), resume_(resume), options_(options), world_(target.ranks.world()) {}

  // A CheckpointError means damage, here and in verify().
  void open(const std::string& path, bool must_be_finite) {
    world_.together([&] {
      reader_.emplace(resume_.files, path);
      const std::string identity = fmt::format("step {} ({:016x})", manifest().step(), reader_->identity());
      const std::string root_identity = world_.broadcast(identity);
      if (identity != root_identity)
        fail<ReplacedError>(
            "{} holds {} here, and {} on rank 0; all ranks must load the same checkpoint, from one shared "
            "directory",
            what(), identity, root_identity);
    });
    if (must_be_finite) {
      world_.together([&] {
        if (!manifest().finite) fail<CheckpointError>("{} holds values that are not finite", what());
      });
    }
    report_.path = path;
    report_.step = manifest().step();
    report_.optimizer_state = options_.optimizer_state && manifest().optimizer_state;
  }

  bool lacks_wanted_state() const { return options_.optimizer_state && !report_.optimizer_state; }

  // A CheckpointError means that it does not fit the model, here and in compare_copies().
  void match() {
    world_.together([&] {
      if (report_.optimizer_state) {
        run_.emplace(target_.state, target_.algorithms, target_.sharding.weight_types(), manifest(), options_,
                     what());
      }
      matching_.emplace(target_.table, world_, *reader_, options_.grow_rows, report_);
      if (run_) run_->require_same_optimizers(target_.state.config(), matching_->pairs(), what());
      if (loads_own_state()) choose_optimizer_data();
      require_fit();
    });
  }

  void verify() {
    world_.together([&] {
      Selection selection;
      for (const Matching::Pair& pair : matching_->pairs()) tensor_load(pair).select(selection);
      matching_->select_copies(selection);
      reader_->verify(std::move(selection), target_.ranks.context().threads);
      for (const Matching::Pair& pair : matching_->pairs()) reader_->read_bytes(pair.record->amax_history);
      report_.user_data = reader_->read_bytes(manifest().user_data);
      for (const RankRecord& rank : manifest().ranks)
        report_.rank_data.push_back(reader_->read_bytes(rank.rank_data));
      optimizer_data_ = reader_->read_bytes(optimizer_blob_);
    });
  }

  void compare_copies() {
    world_.together([&] {
      matching_->compare_copies();
      require_fit();
    });
  }

  // The memory that this takes is set aside first, so that a load which runs out of it changes nothing.
  void overwrite(Start start) {
    if (options_.grow_rows) keep_new_rows(start);
    std::string failure;
    world_.together([&] {
      if (run_) report_.changed_settings = run_->changes();
      kept_report_ = report_;
      failure = fmt::format("the load of {} failed after it had begun to change the state", what());
      reserve_ = std::make_unique_for_overwrite<char[]>(working_bytes());
    });
    if (loads_own_state()) offer_own_state();
    target_.state.set_broken(std::move(failure));
    if (start == Start::empty) initialize_unloaded();
    try {
      write_state(target_.store.device().is_host() ? target_.ranks.context().threads : 1);
    } catch (const std::bad_alloc&) {
      reserve_.reset();
      write_state(1);
    }
    reserve_.reset();
  }

  bool restores_all() const {
    return report_.optimizer_state && report_.missing.empty() && report_.reshaped.empty() &&
           report_.grown.empty();
  }

  LoadReport finish(std::string still_broken) {
    target_.masters.rebuild_weights(states_);
    for (const auto& [entry, record] : matching_->pairs()) {
      const bool has_average =
          report_.optimizer_state && !record->frozen && manifest().groups[record->group].averaged;
      if (entry->plan >= 0 && !has_average) target_.store.restart_average(*entry);
    }
    target_.store.device().wait();
    target_.state.set_broken(std::move(still_broken));
    resume_.last_load = std::move(kept_report_);
    if (report_.optimizer_state) {
      resume_.loaded_step = report_.step;
      resume_.runs.clear();
    }
    unless_out_of_memory([&] { announce(); });
    return std::move(report_);
  }

 private:
  const Manifest& manifest() const { return reader_->manifest(); }
  std::string what() const { return quote(reader_->path()); }

  bool loads_own_state() const { return report_.optimizer_state && target_.algorithms.has_own_state(); }

  TensorLoad tensor_load(const Matching::Pair& pair) const {
    return {target_.store, *pair.entry, *reader_, *pair.record, report_.optimizer_state};
  }

  void require_fit() const {
    if (options_.partial || matching_->misfits().empty()) return;
    fail<CheckpointError>("{} does not fit the model. {}. LoadOptions::partial would load the rest", what(),
                          matching_->misfits());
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
          "in {}, each of {} ranks has its own Optimizer::save_state, which {} ranks cannot share out. Load "
          "it on as many ranks as saved it, or turn off LoadOptions::optimizer_state to load the weights "
          "alone",
          what(), ranks.size(), world_.size());
    }
    optimizer_blob_ = ranks[same_ranks ? world_.rank() : 0].optimizer_data;
  }

  void keep_new_rows(Start start) {
    std::vector<float> amax;
    world_.together([&] {
      new_rows_.resize(target_.table.entries().size());
      for (const Matching::Pair& pair : matching_->pairs()) {
        if (pair.has_grown())
          new_rows_[pair.entry->index] = read_new_rows(target_.store, *pair.entry, *pair.record, start);
      }
      for (const NewRows& rows : new_rows_) amax.push_back(rows.amax);
    });
    amax = target_.sharding.whole_amax(std::move(amax));
    for (std::size_t index = 0; index < amax.size(); ++index) new_rows_[index].amax = amax[index];
  }

  // What write_state takes on one thread: a chunk as it is read, decoded and encoded, and copies of tables.
  std::size_t working_bytes() const {
    constexpr std::size_t kBytesPerElement = 32;
    constexpr std::size_t kSmallThings = std::size_t{256} << 10;
    std::int64_t chunk = 0;
    for (const Matching::Pair& pair : matching_->pairs()) {
      const std::int64_t longest = kChunkElements + granule_of(pair.entry->weight);
      chunk = std::max(chunk, std::min(longest, pair.entry->whole_size));
    }
    constexpr std::size_t kBytesPerNormName = 80;
    const StepPlan& plan = target_.state.plan();
    const std::size_t norms =
        plan.tensor_sum_count * (kBytesPerNormName + plan.tensor_norm_steps * sizeof(float));
    return kSmallThings + norms + chunk * kBytesPerElement +
           target_.store.plans().size() * sizeof(ParameterState) +
           target_.state.config().history_length * sizeof(StepRecord) + 4 * manifest().config.size();
  }

  // If another rank's optimizer refuses, this one gets its own state back.
  void offer_own_state() {
    std::optional<std::string> to_restore;
    try {
      world_.together([&] {
        std::string before = world_.size() > 1 ? target_.algorithms.save_state() : "";
        target_.algorithms.load_state(optimizer_data_);
        to_restore = std::move(before);
      });
    } catch (...) {
      if (to_restore) target_.algorithms.load_state(*to_restore);
      throw;
    }
  }

  void initialize_unloaded() {
    std::vector<bool> unloaded(target_.table.entries().size(), true);
    for (const Matching::Pair& pair : matching_->pairs()) unloaded[pair.entry->index] = false;
    target_.masters.take(true, unloaded);
  }

  // Doing it again after a failure gives the same result.
  void write_state(int threads) {
    if (run_) {
      target_.stepper.clear_fault();
      run_->run(target_.state);
    } else {
      target_.state.enter_stage(options_.stage);  // or a restart would begin the stage a second time
    }
    states_ = target_.state.parameters();
    for (ParameterState& state : states_) state.change = Change::none;
    run_tasks(matching_->pairs().size(), threads, [&](std::size_t index) {
      const IeeeMode ieee;
      const Matching::Pair& pair = matching_->pairs()[index];
      ParameterState unused;
      ParameterState& state = pair.entry->plan < 0 ? unused : states_[pair.entry->plan];
      state.change = tensor_load(pair).run(state, pair.has_grown() ? &new_rows_[pair.entry->index] : nullptr);
      // Other modes do not follow the mean, and a stale one would clip a later released run.
      if (target_.state.config().gradients != GradientMode::released) state.mean_grad_norm = 0;
    });
  }

  // The rank that answers for a tensor's first element speaks for it.
  void announce_growth() const {
    for (const Matching::Pair& pair : matching_->pairs()) {
      const Entry& entry = *pair.entry;
      if (!pair.has_grown() || !target_.sharding.is_owner(entry)) continue;
      const Range kept = cut_of(target_.store, entry).range;
      if (kept.empty() || entry.placement.whole_index(kept.begin) != 0) continue;
      log_info(fmt::format("{} has grown from {} rows in {} to {}", entry.label, pair.record->shape[0],
                           what(), entry.whole_shape()[0]));
    }
  }

  void announce() const {
    announce_growth();
    const bool left_out_here = !report_.missing.empty() || !report_.reshaped.empty();
    if (left_out_here || (world_.rank() == 0 && !report_.extra.empty())) {
      log_warning(fmt::format("loaded only part of {}. {}", what(), matching_->misfits()));
    }
    if (world_.rank() != 0) return;
    log_info(fmt::format("loaded {} of step {} from {}",
                         report_.optimizer_state ? "the state" : "the weights", report_.step, what()));
    if (lacks_wanted_state()) {
      log_warning(fmt::format(
          "{} has no optimizer state, so moments, counters and the scaler stay as they were", what()));
    }
    if (!manifest().finite) log_warning(fmt::format("{} holds values that are not finite", what()));
    if (!run_) return;
    if (manifest().groups[0].averaged && !target_.store.has_average()) {
      log_warning(fmt::format(
          "{} has an average of the weights, which ends here, as weight_average is not set", what()));
    }
    run_->announce(what());
  }

  const LoadTarget& target_;
  ResumeState& resume_;
  const LoadOptions& options_;
  const HostCollectives& world_;
  LoadReport report_;
  LoadReport kept_report_;
  std::optional<CheckpointReader> reader_;
  std::optional<RunLoad> run_;
  std::optional<Matching> matching_;
  std::optional<Blob> optimizer_blob_;
  std::string optimizer_data_;

  std::vector<NewRows> new_rows_;  // by entry
  std::unique_ptr<char[]> reserve_;
  std::vector<ParameterState> states_;
};

// Rank 0 looks, so that all try the same ones in the same order.
std::vector<std::string> candidates_at(const HostCollectives& world, FileSystem& files,
                                       const std::string& path) {
  std::string suffixes;
  if (world.rank() == 0) {
    for (const std::string& found : require_checkpoints_at(files, path)) {
      suffixes += found.substr(path.size()) + '\n';
    }
  }
  suffixes = world.broadcast(suffixes);
  std::vector<std::string> candidates;
  for (std::size_t begin = 0; begin < suffixes.size(); begin = suffixes.find('\n', begin) + 1) {
    candidates.push_back(path + suffixes.substr(begin, suffixes.find('\n', begin) - begin));
  }
  return candidates;
}

// Rank 0 looks, and tells the others.
bool is_from_newer_release(const HostCollectives& world, FileSystem& files, const std::string& path) {
  const bool is_newer = world.rank() == 0 && is_newer_checkpoint(files, path);
  return world.sum({is_newer ? 1U : 0U})[0] != 0;
}

// Leaves in `load` the most preferred checkpoint that is sound, verified and ready to overwrite the state.
void choose_checkpoint(const LoadTarget& target, ResumeState& resume, const std::string& path,
                       const LoadOptions& options, std::optional<Load>& load) {
  const HostCollectives& world = target.ranks.world();
  std::vector<std::string> damage;
  std::vector<std::string> candidates = candidates_at(world, *resume.files, path);
  const std::size_t found = candidates.size();
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    const std::string candidate = candidates[index];
    const bool in_run = candidate != path;
    const auto is_sound = [&](const auto& stage) {
      try {
        stage();
        return true;
      } catch (const CheckpointError& error) {
        if (!in_run || is_from_newer_release(world, *resume.files, candidate)) throw;
        damage.emplace_back(error.what());
        if (world.rank() == 0) log_warning("passing over a checkpoint: " + damage.back());
        return false;
      }
    };
    load.emplace(target, resume, options);
    if (!is_sound([&] { load->open(candidate, in_run); })) continue;
    // Weights alone would restart the moments and the schedule, so they are the last resort.
    if (load->lacks_wanted_state() && index < found && found > 1) {
      if (world.rank() == 0) {
        log_warning(
            fmt::format("{} has no optimizer state; looking for an earlier one that has", quote(candidate)));
      }
      candidates.push_back(candidate);
      continue;
    }
    load->match();
    if (is_sound([&] { load->verify(); })) return load->compare_copies();
  }
  fail<CheckpointError>("none of the {} checkpoints in {} is good. The newest: {}", damage.size(),
                        quote(path), damage.at(0));
}

}  // namespace

LoadReport load_checkpoint(const LoadTarget& target, ResumeState& resume, const std::string& path,
                           const LoadOptions& options, Start start) {
  finish_background_save(resume, target.ranks.world());
  const HostCollectives& world = target.ranks.world();
  return naming_out_of_memory([&] {
    std::optional<Load> load;
    std::string was_broken;
    bool wrote_moments = false;  // in an attempt that a writer cut short, which only a whole load repairs
    reading_again_if_replaced([&] {
      world.together([&] {
        if (!load || wrote_moments) was_broken = target.state.broken();
        target.stepper.require_between_steps("load");
        require_agreed(options, world);
        choose_checkpoint(target, resume, path, options, load);
        wrote_moments = options.optimizer_state && !load->lacks_wanted_state();
        load->overwrite(start);
      });
    });
    return load->finish(load->restores_all() ? std::string() : std::move(was_broken));
  });
}

}  // namespace fp8opt::detail
