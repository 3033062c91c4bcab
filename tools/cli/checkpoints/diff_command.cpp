#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "checkpoint/io/parallel.h"
#include "checkpoint/reshard/transfer.h"
#include "runtime/resume/settings.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/config/cells.h"

namespace fp8opt::cli {
namespace {

using detail::label_of;

struct Side {
  const CheckpointReader* reader;
  const TensorRecord* tensor;
  std::size_t role;
};

struct ArrayChange {
  Side a;
  Side b;
  std::string role_name;

  std::int64_t count = 0;
  std::int64_t changed = 0;
  double squares_of_a = 0;
  double squares_of_change = 0;
  double largest = 0;

  double relative() const { return squares_of_change == 0 ? 0 : std::sqrt(squares_of_change / squares_of_a); }

  void add(float from, float to) {
    ++count;
    if (std::isfinite(from)) squares_of_a += static_cast<double>(from) * from;
    if (from == to || (std::isnan(from) && std::isnan(to))) return;
    const bool finite = std::isfinite(from) && std::isfinite(to);
    const double change = finite ? std::abs(static_cast<double>(to) - from) : HUGE_VAL;
    ++changed;
    squares_of_change += change * change;
    largest = std::max(largest, change);
  }
};

void measure(ArrayChange& change, const Advance& advance) {
  std::vector<float> others;
  change.a.reader->scan(*change.a.tensor, change.a.role,
                        [&](const detail::Piece& piece, detail::HostChunk& chunk) {
                          const std::vector<float>& values = chunk.decode();
                          others.resize(values.size());
                          read_floats(*change.b.reader, *change.b.tensor, change.b.role,
                                      {piece.cut->placement, chunk.range()}, others.data());
                          for (std::size_t index = 0; index < values.size(); ++index)
                            change.add(values[index], others[index]);
                          advance(std::ssize(values));
                        });
}

// What a run changes as it goes, beside its configuration.
std::vector<std::pair<std::string, Cell>> progress_of(const Manifest& manifest) {
  const auto in_full = [](double number) { return Cell(number, fmt::format("{}", number)); };
  std::vector<std::pair<std::string, Cell>> fields{
      {"step", manifest.step()},
      {"skipped_steps", manifest.counts.skipped},
      {"optimizer", manifest.optimizer()},
      {"optimizer_state", manifest.optimizer_state},
      {"loss_scale", in_full(manifest.scaler.override_scale.value_or(manifest.scaler.scale))},
      {"ranks", manifest.ranks.size()}};
  for (const detail::GroupRecord& group : manifest.groups) {
    fields.emplace_back(group.name.empty() ? "base_lr" : "base_lr." + group.name,
                        in_full(group.hyperparameters.lr));
  }
  return fields;
}

Table settings_table(const Manifest& a, const Manifest& b) {
  Table table{{"setting", "a", "b"}};
  const auto others = progress_of(b);
  for (const auto& [name, value] : progress_of(a)) {
    const auto other = std::ranges::find(others, name, &std::pair<std::string, Cell>::first);
    if (other != others.end() && other->second.text != value.text)
      table.rows.push_back({name, value, other->second});
  }
  for (const detail::SettingChange& change : detail::compare_settings(saved_config(a), saved_config(b))) {
    table.rows.push_back({change.name, setting_cell(change.first), setting_cell(change.second)});
  }
  return table;
}

// Why the two cannot be compared, or nothing.
std::string obstacle(const TensorRecord& a, const TensorRecord* b) {
  if (b == nullptr) return "only in A";
  if (a.shape != b->shape) {
    return fmt::format("{} in A, {} in B", detail::shape_text(a.shape), detail::shape_text(b->shape));
  }
  const auto in_b = [&](const detail::Piece& piece) { return covers(*b, region_of(*piece.cut)); };
  return a.stored_size() == b->stored_size() && std::ranges::all_of(a.pieces, in_b)
             ? ""
             : "other parts were saved";
}

class DiffCommand final : public Command {
 public:
  Usage usage() override {
    return {"Compare the settings and tensors of two checkpoints",
            {path_option(a_, "A"),
             path_option(b_, "B"),
             filter_option(filter_),
             {"-n,--top", &top_,
              "List only this many arrays, those that changed most. Default: all that changed."}},
            "It lists the settings that differ, and then the master weights and moments that changed. These "
            "are sorted by their relative change, which is the L2 norm of B - A divided by that of A. The "
            "checkpoints may differ in precision and sharding. If Muon trains a tensor in only one of them, "
            "its moments are not compared.\n\n"
            "A difference is not an error, so the exit status is 0.",
            {"fp8opt diff run/step-00008000 run/step-00009000 --top 5"}};
  }

  ExitCode run(Report& report) override {
    if (top_ < 0) detail::fail("--top is {}; it cannot be negative", top_);
    const auto a = open_checkpoint(a_);
    const auto b = open_checkpoint(b_);
    Table unmatched{{"name", "difference"}};
    std::vector<ArrayChange> changes = pair_up(*a, *b, unmatched);
    measure_all(changes, *a, *b);
    const std::size_t compared = changes.size();
    std::erase_if(changes, [](const ArrayChange& change) { return change.changed == 0; });

    report.field("a", a->path());
    report.field("b", b->path());
    report.field("arrays_compared", compared);
    report.field("arrays_changed", changes.size());
    report.table("settings", settings_table(a->manifest(), b->manifest()));
    report.table("unmatched", std::move(unmatched));
    report.table("changes", changes_table(std::move(changes)));
    return ExitCode::fine;
  }

 private:
  std::vector<ArrayChange> pair_up(const CheckpointReader& a, const CheckpointReader& b,
                                   Table& unmatched) const {
    std::vector<ArrayChange> changes;
    for (const TensorRecord* tensor : select_tensors(a.manifest(), filter_)) {
      const TensorRecord* other = b.find(tensor->key());
      if (const std::string reason = obstacle(*tensor, other); !reason.empty()) {
        unmatched.rows.push_back({label_of(tensor->key()), reason});
        continue;
      }
      const std::vector<std::string> roles = a.manifest().roles(*tensor);
      const std::vector<std::string> other_roles = b.manifest().roles(*other);
      // Muon's m shares only its name with another optimizer's.
      const detail::GroupRecord& group = a.manifest().groups[tensor->group];
      const detail::GroupRecord& other_group = b.manifest().groups[other->group];
      const bool alike = tensor->frozen || other->frozen || is_muon(group) == is_muon(other_group);
      if (!alike) {
        unmatched.rows.push_back({label_of(tensor->key()),
                                  fmt::format("{} in A, {} in B", group.optimizer, other_group.optimizer)});
      }
      for (std::size_t role = 0; role < roles.size(); ++role) {
        if (!alike && role != 0 && role <= group.own_slot_count()) continue;
        const std::size_t other_role = std::ranges::find(other_roles, roles[role]) - other_roles.begin();
        if (other_role == other_roles.size()) continue;
        changes.push_back({{&a, tensor, role}, {&b, other, other_role}, roles[role]});
      }
    }
    for (const TensorRecord& tensor : b.manifest().tensors) {
      if (matches_filter(tensor, filter_) && a.find(tensor.key()) == nullptr) {
        unmatched.rows.push_back({label_of(tensor.key()), "only in B"});
      }
    }
    return changes;
  }

  static void measure_all(std::vector<ArrayChange>& changes, const CheckpointReader& a,
                          const CheckpointReader& b) {
    std::vector<const TensorRecord*> in_a;
    std::vector<const TensorRecord*> in_b;
    for (const ArrayChange& change : changes) {
      if (change.a.role != 0) continue;
      in_a.push_back(change.a.tensor);
      in_b.push_back(change.b.tensor);
    }
    verify_tensors(a, in_a, show_progress);
    verify_tensors(b, in_b, show_progress);
    const Advance advance = show_progress("comparing", total_elements(a.manifest(), in_a));
    detail::run_tasks(changes.size(), 0, [&](std::size_t index) { measure(changes[index], advance); });
  }

  Table changes_table(std::vector<ArrayChange> changes) const {
    std::ranges::stable_sort(changes, std::greater<>(), &ArrayChange::relative);
    if (top_ != 0 && top_ < std::ssize(changes)) changes.resize(top_);
    Table table{{"name", "slot", "relative_change", "rms_change", "max_change", "changed_share"}};
    for (const ArrayChange& change : changes) {
      const auto count = static_cast<double>(change.count);
      table.rows.push_back({label_of(change.a.tensor->key()), change.role_name, change.relative(),
                            std::sqrt(change.squares_of_change / count), change.largest,
                            share_cell(static_cast<double>(change.changed) / count)});
    }
    return table;
  }

  std::string a_;
  std::string b_;
  std::string filter_;
  std::int64_t top_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace fp8opt::cli
