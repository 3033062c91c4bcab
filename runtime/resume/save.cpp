#include "base/errors.h"
#include "base/log.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/merge.h"
#include "checkpoint/memory_file.h"
#include "runtime/resume/name_list.h"
#include "runtime/resume/resume.h"
#include "runtime/resume/saved_part.h"

namespace fp8opt::detail {
namespace {

// For a replica, of which only the checksums are wanted.
class DiscardedFile final : public OutputFile {
 public:
  std::size_t write_some(const void* /*data*/, std::size_t bytes) override { return bytes; }
  void finish() override {}
};

void note_success(ResumeState& state, const Destination& destination) {
  if (destination.keep_last > 0) state.runs.at(destination.path) = {destination.step, true};
}

class Save {
 public:
  Save(const SaveSource& source, ResumeState& resume, const SaveOptions& options)
      : source_(source), resume_(resume), options_(options), world_(source.ranks.world()) {}

  // After a failure, the destructor clears up once every rank has stopped.
  void run(const std::string& path) {
    try {
      world_.together([&] {
        describe(path);
        begin();
        write();
        gather_manifest();
        commit();
      });
    } catch (...) {
      if (background_ != nullptr) background_->give_up();
      throw;
    }
    if (background_ == nullptr) note_success(resume_, destination_);
    resume_.background = std::move(background_);
  }

 private:
  bool is_root() const { return world_.rank() == 0; }
  FileSystem& files() const { return *resume_.files; }
  Manifest& manifest() { return owned_->manifest; }

  void describe(const std::string& path) {
    source_.stepper.require_intact_state();
    const StepCounts counts = source_.stepper.read_scalars().counts;
    destination_ = {.path = resolved_path(files(), path),
                    .keep_last = options_.keep_last,
                    .step = counts.applied + counts.skipped,
                    .optimizer_state = options_.optimizer_state};
    if (options_.keep_last > 0) {
      ResumeState::Run& run = resume_.runs.insert({destination_.path, {resume_.loaded_step}}).first->second;
      destination_.follows = run.last_step;
      destination_.is_tidy = std::exchange(run.is_tidy, false);
    }

    const std::string terms =
        fmt::format("step {}, optimizer_state {}, keep_last {}, background {}", destination_.step,
                    options_.optimizer_state, options_.keep_last, options_.background);
    const std::string root_terms = world_.broadcast(terms);
    if (terms != root_terms)
      fail(
          "this rank saves with {}, and rank 0 with {}; all ranks must save at the same step, with the same "
          "options",
          terms, root_terms);

    owned_.emplace(source_, options_.optimizer_state, SavedPart::Of::owned);
    if (is_root()) describe_run(source_.state, source_.algorithms, manifest());
    manifest().finite = destination_.finite =
        world_.sum({owned_->all_finite(source_.ranks.device()) ? 0U : 1U})[0] == 0;
  }

  // Ranks that cannot see each other's files learn so before they write.
  void begin() {
    const auto sign_of = [&](std::int64_t generation) {
      return join_path(destination_.directory(), save_file_name(generation, SaveFile::begun));
    };
    if (is_root()) transaction_ = std::make_unique<Transaction>(resume_.files, destination_);
    if (is_root() && world_.size() > 1) files().write_file(sign_of(transaction_->generation()));
    const auto generation = static_cast<std::int64_t>(
        world_.sum({static_cast<std::uint64_t>(is_root() ? transaction_->generation() : 0)})[0]);
    world_.together([&] {
      if (is_root() || files().has_appeared(sign_of(generation))) return;
      fail<IoError>("{} is not the directory that rank 0 is saving to; all ranks need one shared directory",
                    quote(destination_.directory()));
    });
    file_name_ = data_file_name(generation, world_.rank());
  }

  void write() {
    const std::string optimizer_data = options_.optimizer_state ? source_.algorithms.save_state() : "";
    Manifest& own = manifest();
    if (is_root()) own.user_data = blob_for(options_.user_data);
    own.files[0].name = file_name_;
    own.ranks = {{blob_for(options_.rank_data), blob_for(optimizer_data)}};

    std::unique_ptr<OutputFile> file;
    if (options_.background) {
      reserve_snapshot(own.data_bytes());
    } else {
      file = files().create(join_path(destination_.directory(), file_name_));
    }
    DataWriter writer(file ? *file : snapshot_, own, world_.rank());
    owned_->write_tensors(writer);
    writer.write(own.user_data, options_.user_data);
    writer.write(own.ranks[0].rank_data, options_.rank_data);
    writer.write(own.ranks[0].optimizer_data, optimizer_data);
    writer.finish();
  }

  void reserve_snapshot(std::int64_t data_bytes) {
    constexpr std::int64_t kHeaderBytes = 256;
    try {
      snapshot_.reserve(kHeaderBytes + data_bytes);
    } catch (const std::bad_alloc&) {
      fail<DeviceError>("out of host memory for the {} that a background save copies",
                        bytes_text(static_cast<double>(data_bytes)));
    }
  }

  std::string replica_digests() const {
    SavedPart replicas(source_, options_.optimizer_state, SavedPart::Of::replicas);
    DiscardedFile nowhere;
    DataWriter writer(nowhere, replicas.manifest, world_.rank());
    replicas.write_tensors(writer);
    return piece_digests(replicas.manifest);
  }

  // Rank 0 owns all that it holds, so it has no digests of its own.
  void gather_manifest() {
    if (world_.size() == 1) return;
    const std::string digests = replica_digests();
    std::optional<ManifestMerge> merge;
    if (is_root()) merge.emplace(manifest());
    world_.gather_in_turn(is_root() ? "" : index_bytes(manifest()),
                          [&](std::string index) { merge->add_index(std::move(index)); });
    world_.gather_in_turn(digests, [&](const std::string& others) { merge->add_digests(others); });
  }

  void commit() {
    if (is_root()) warn();
    if (options_.background) {
      background_.reset(
          new BackgroundSave({resume_.files, destination_, file_name_, snapshot_.take(),
                              std::move(transaction_), is_root() ? std::move(manifest()) : Manifest()}));
    } else if (is_root()) {
      transaction_->commit(manifest());
    }
  }

  void warn() {
    const std::string path = quote(destination_.directory());
    std::vector<std::string> drifted;
    for (const TensorRecord& tensor : manifest().tensors) {
      if (tensor.drifted) drifted.push_back(label_of(tensor.key()));
    }
    if (!drifted.empty()) {
      log_warning(
          fmt::format("replicas have drifted apart: these tensors differ between ranks that should hold the "
                      "same values, and {} holds only one of each: {}",
                      path, name_list(drifted)));
    }
    if (!manifest().finite)
      log_warning(
          fmt::format("the state being saved to {} is not finite: some weights or moments are NaN or "
                      "infinite, so resume from an earlier checkpoint",
                      path));
  }

  const SaveSource& source_;
  ResumeState& resume_;
  const SaveOptions& options_;
  const HostCollectives& world_;
  Destination destination_;
  std::unique_ptr<Transaction> transaction_;  // on rank 0
  std::string file_name_;
  std::optional<SavedPart> owned_;
  MemoryFile snapshot_;
  BackgroundSave::Pointer background_;
};

}  // namespace

void save_checkpoint(const SaveSource& source, ResumeState& resume, const std::string& path,
                     const SaveOptions& options) {
  finish_background_save(resume, source.ranks.world());
  naming_out_of_memory([&] { Save(source, resume, options).run(path); });
}

void finish_background_save(ResumeState& resume, const HostCollectives& world) {
  const BackgroundSave::Pointer background = std::move(resume.background);
  if (background == nullptr || !background->is_ours()) return;
  naming_out_of_memory([&] { note_success(resume, background->finish(world)); });
}

}  // namespace fp8opt::detail
