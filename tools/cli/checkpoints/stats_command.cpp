#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "tools/cli/checkpoints/array_stats.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

double sort_value(const ArrayStats& stats, const std::string& column) {
  if (column == "rms") return stats.rms();
  if (column == "amax") return stats.amax;
  if (column == "zero") return stats.share(stats.zeros);
  if (column == "saturated") return stats.share(stats.saturated);
  return column == "nonfinite" ? stats.share(stats.nonfinite) : static_cast<double>(stats.count);
}

// Counts magnitudes by binade.
class Histogram {
 public:
  void add(float value) {
    Bin& bin = !std::isfinite(value) ? nonfinite_ : value == 0 ? zero_ : bins_[std::ilogb(value) - kLowest];
    ++(value < 0 ? bin.negative : bin.positive);
  }

  bool is_finite() const { return nonfinite_.count() == 0; }

  Table table() const {
    std::int64_t total = zero_.count() + nonfinite_.count();
    std::int64_t tallest = std::max({zero_.count(), nonfinite_.count(), std::int64_t{1}});
    for (const Bin& bin : bins_) {
      total += bin.count();
      tallest = std::max(tallest, bin.count());
    }
    Table table{{"from", "below", "negative", "positive", "share", "bar"}, {}, {"bar"}};
    const auto add_row = [&](const Cell& from, const Cell& below, const Bin& bin) {
      if (bin.count() == 0) return;
      table.rows.push_back({from, below, bin.negative, bin.positive,
                            share_cell(static_cast<double>(bin.count()) / total),
                            std::string(detail::ceil_div(bin.count() * kBarWidth, tallest), '#')});
    };
    add_row({0.0, "zero"}, {}, zero_);
    for (int index = 0; index < std::ssize(bins_); ++index) {
      add_row(std::ldexp(1.0, index + kLowest), std::ldexp(2.0, index + kLowest), bins_[index]);
    }
    add_row({HUGE_VAL, "nonfinite"}, {}, nonfinite_);
    return table;
  }

 private:
  static constexpr int kLowest = -149;
  static constexpr int kHighest = 127;
  static constexpr int kBarWidth = 40;

  struct Bin {
    std::int64_t negative = 0;
    std::int64_t positive = 0;
    std::int64_t count() const { return negative + positive; }
  };

  Bin zero_;
  Bin nonfinite_;
  std::vector<Bin> bins_{kHighest - kLowest + 1};
};

class StatsCommand final : public Command {
 public:
  Usage usage() override {
    return {"Show statistics of a checkpoint's weights and moments",
            {path_option(path_),
             filter_option(filter_),
             {"--slot", &slot_,
              "Show only this array of each tensor, such as master, m or v. Default: all of them, or master "
              "for --histogram."},
             {"--sort",
              &sort_,
              "Sort by this column, with the largest first, or by name. Default: the checkpoint's order.",
              false,
              {"name", "elements", "rms", "amax", "zero", "saturated", "nonfinite"}},
             {"-n,--top", &top_, "Show only this many rows. Default: all."},
             {"--histogram", &histogram_of_,
              "Instead of the table, show how the magnitudes in the tensor with this name are spread over "
              "the powers of two."}},
            "A master is the precise copy of a weight that the optimizer updates, and a slot is another "
            "array of its state, such as Adam's m or v. Each has a row with its root mean square (rms), its "
            "largest magnitude (amax), and how many of its values are zero, saturated or not finite. A "
            "saturated value is the largest that its format can hold. Inf and NaN are left out of rms and "
            "amax, and make the exit status 1.\n\n"
            "The compact state has only 31 levels for m, so even in a healthy run much of m is zero, and "
            "some may be saturated.",
            {"fp8opt stats run/last --slot m --sort amax --top 10",
             "fp8opt stats run/last --histogram blocks.0.mlp.up --slot v"}};
  }

  ExitCode run(Report& report) override {
    if (top_ < 0) detail::fail("--top is {}; it cannot be negative", top_);
    const auto reader = open_checkpoint(path_);
    name_input(*reader, report);
    return histogram_of_.empty() ? add_table(*reader, report) : add_histogram(*reader, report);
  }

 private:
  void order(std::vector<ArrayStats>& rows) const {
    if (sort_.empty()) return;
    std::ranges::stable_sort(rows, [&](const ArrayStats& a, const ArrayStats& b) {
      return sort_ == "name" ? a.tensor->key() < b.tensor->key()
                             : sort_value(a, sort_) > sort_value(b, sort_);
    });
  }

  ExitCode add_table(const CheckpointReader& reader, Report& report) const {
    const std::vector<const TensorRecord*> tensors = select_tensors(reader.manifest(), filter_);
    const bool known_slot = slot_.empty() || slot_ == detail::kMasterRole ||
                            std::ranges::count(reader.manifest().slot_names(), slot_) != 0;
    if (!known_slot)
      detail::fail(
          "the checkpoint has no slot {}; --slot takes master or the name of a moment, such as m or v",
          detail::quote(slot_));
    verify_tensors(reader, tensors, show_progress);
    std::vector<ArrayStats> rows = collect_stats(reader, tensors);
    std::erase_if(rows, [&](const ArrayStats& stats) { return !slot_.empty() && stats.role_name != slot_; });
    const bool finite =
        std::ranges::all_of(rows, [](const ArrayStats& stats) { return stats.nonfinite == 0; });
    order(rows);
    if (top_ != 0 && top_ < std::ssize(rows)) rows.resize(top_);

    Table table{{"name", "slot", "format", "elements", "rms", "amax", "zero_share", "saturated_share",
                 "nonfinite_share"}};
    for (const ArrayStats& stats : rows) {
      table.rows.push_back({detail::label_of(stats.tensor->key()), stats.role_name,
                            format_text(*stats.tensor, stats.role), stats.count, stats.rms(), stats.amax,
                            share_cell(stats.share(stats.zeros)), share_cell(stats.share(stats.saturated)),
                            share_cell(stats.share(stats.nonfinite))});
    }
    report.table("arrays", std::move(table));
    return finite ? ExitCode::fine : ExitCode::problem;
  }

  ExitCode add_histogram(const CheckpointReader& reader, Report& report) const {
    const std::string slot = slot_.empty() ? std::string(detail::kMasterRole) : slot_;
    const ArrayChoice choice = choose_array(reader.manifest(), histogram_of_, slot);
    verify_tensors(reader, {choice.tensor}, show_progress);
    Histogram histogram;
    const Advance advance = show_progress("values", choice.tensor->stored_size());
    reader.scan(*choice.tensor, choice.role, [&](const detail::Piece& /*piece*/, detail::HostChunk& chunk) {
      for (const float value : chunk.decode()) histogram.add(value);
      advance(chunk.range().size());
    });
    report.field("name", detail::label_of(choice.tensor->key()));
    report.field("slot", slot);
    report.table("bins", histogram.table());
    return histogram.is_finite() ? ExitCode::fine : ExitCode::problem;
  }

  std::string path_;
  std::string filter_;
  std::string slot_;
  std::string sort_;
  std::int64_t top_ = 0;
  std::string histogram_of_;
};

}  // namespace

std::unique_ptr<Command> make_stats_command() { return std::make_unique<StatsCommand>(); }

}  // namespace fp8opt::cli
