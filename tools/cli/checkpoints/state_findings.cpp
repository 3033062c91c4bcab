#include <algorithm>
#include <cmath>
#include <optional>

#include "base/text.h"
#include "checkpoint/io/parallel.h"
#include "checkpoint/reshard/transfer.h"
#include "optimizer/muon/iteration.h"
#include "tools/cli/checkpoints/array_stats.h"
#include "tools/cli/checkpoints/findings.h"

namespace fp8opt::cli {
namespace {

using detail::label_of;
using detail::quote;

std::optional<std::size_t> role_of(const detail::GroupRecord& group, SlotKind kind) {
  const auto slot = std::ranges::find(group.slots, kind, &detail::SlotRecord::kind);
  if (slot == group.slots.end()) return std::nullopt;
  return slot - group.slots.begin() + 1;
}

// At the highest rate that the history shows, so that the end of a decay is not taken for a fault.
Hyperparameters peak_rates(const Manifest& manifest, const detail::GroupRecord& group) {
  Hyperparameters rates = group.hyperparameters;
  const double base = manifest.groups.front().hyperparameters.lr;
  double peak = base;
  for (const StepReport& step : manifest.history) peak = std::max(peak, step.lr);
  if (base > 0) rates.lr *= peak / base;
  return rates;
}

// Two bytes beside a 16-bit weight make an fp32 master too.
bool is_fp32(const detail::ArrayFormat& master) {
  return master.dtype == DType::f32 || (master.is_split() && traits_of(master.kept).remainder_bytes == 2);
}

double float_spacing(float value, int mantissa_bits) {
  return value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value) - mantissa_bits);
}

// Between the values that the master's format has near `value`, which is element `index` of the chunk.
double spacing_at(const detail::ArrayFormat& master, const detail::HostChunk& chunk, std::size_t index,
                  float value) {
  if (master.dtype == DType::i16) return std::ldexp(1.0, chunk.scales[index / detail::kStateBlock] - 127);
  const detail::Format format = detail::format_of(is_fp32(master) ? DType::f32 : master.dtype);
  if (is_fp32(master) || !master.is_split()) return float_spacing(value, format.mantissa_bits);
  const float least_normal = std::ldexp(1.0F, format.min_exponent);
  return float_spacing(std::max(std::abs(value), least_normal), format.mantissa_bits + 8);
}

bool block_has_momentum(const std::vector<float>& m, std::size_t begin) {
  const std::size_t end = std::min(begin + detail::kStateBlock, m.size());
  return std::any_of(m.data() + begin, m.data() + end, [](float each) { return each != 0; });
}

// One tensor's next update, as its moments alone predict it.
struct Outlook {
  const TensorRecord* tensor;
  double update_squares = 0;   // over the elements with a live m
  double spacing_squares = 0;  // of the master's format, at the same elements
  double fp32_spacing_squares = 0;
  std::int64_t live = 0;
  std::int64_t dead_v = 0;  // v is zero, so that only eps divides an m that exceeds it

  double ratio() const { return std::sqrt(update_squares / spacing_squares); }
  double fp32_ratio() const { return std::sqrt(update_squares / fp32_spacing_squares); }
  const detail::ArrayFormat& master() const { return tensor->pieces.front().cut->arrays[0]; }
};

// For the tensors of one group.
class Forecaster {
 public:
  Forecaster(const CheckpointReader& reader, const detail::GroupRecord& group, const Config& config)
      : reader_(reader),
        optimizer_(group.optimizer),
        rates_(peak_rates(reader.manifest(), group)),
        m_role_(role_of(group, is_muon(group) ? SlotKind::fine : SlotKind::momentum)),
        v_role_(role_of(group, SlotKind::variance)) {
    if (is_muon(group)) muon_ = saved_settings(config, group).muon;
  }

  // Other rules' slots do not tell how large their updates are.
  bool understands() const {
    return m_role_ && (v_role_ || muon_ || optimizer_ == "sgd" || optimizer_ == "lion");
  }

  void run(Outlook& outlook, const Advance& advance) const {
    const TensorRecord& tensor = *outlook.tensor;
    const auto t = static_cast<double>(std::max<std::int64_t>(tensor.counts.updates, 1));
    const double bias1 = 1 - std::pow(rates_.beta1, t);
    const double bias2 = 1 - std::pow(rates_.beta2, t);
    const std::optional<double> fixed = fixed_direction(tensor);
    std::vector<float> m;
    std::vector<float> v;
    reader_.scan(tensor, 0, [&](const detail::Piece& piece, detail::HostChunk& chunk) {
      const std::vector<float>& master = chunk.decode();
      read(tensor, m_role_, {piece.cut->placement, chunk.range()}, m);
      read(tensor, v_role_, {piece.cut->placement, chunk.range()}, v);
      // A packed m of zero is only a small one, unless its whole block is zero.
      const bool is_packed = piece.cut->has_packed_moments();
      bool zero_is_live = false;
      for (std::size_t i = 0; i < master.size(); ++i) {
        if (is_packed && i % detail::kStateBlock == 0) zero_is_live = block_has_momentum(m, i);
        if ((m[i] == 0 && !zero_is_live) || !std::isfinite(m[i]) || !std::isfinite(master[i])) continue;
        double direction = fixed.value_or(m[i]);
        if (v_role_) direction = m[i] / bias1 / (std::sqrt(v[i] / bias2) + rates_.eps);
        const double spacing = spacing_at(piece.cut->arrays[0], chunk, i, master[i]);
        const double fp32_spacing = float_spacing(master[i], detail::format_of(DType::f32).mantissa_bits);
        outlook.update_squares += rates_.lr * direction * rates_.lr * direction;
        outlook.spacing_squares += spacing * spacing;
        outlook.fp32_spacing_squares += fp32_spacing * fp32_spacing;
        outlook.dead_v += v_role_ && v[i] == 0 && std::abs(m[i]) > rates_.eps ? 1 : 0;
        ++outlook.live;
      }
      advance(std::ssize(master));
    });
  }

 private:
  // The RMS of an update whose size does not follow m's. Muon's singular values are all near 1.
  std::optional<double> fixed_direction(const TensorRecord& tensor) const {
    if (optimizer_ == "lion") return 1;
    const std::optional<detail::MatrixShape> matrix = detail::matrices_in(tensor.shape);
    if (!muon_ || !matrix) return std::nullopt;
    return scale_of(*muon_, *matrix) / std::sqrt(std::max(matrix->rows, matrix->cols));
  }

  void read(const TensorRecord& tensor, std::optional<std::size_t> role, const detail::Region& region,
            std::vector<float>& values) const {
    values.resize(region.range.size());
    if (role) read_floats(reader_, tensor, *role, region, values.data());
  }

  const CheckpointReader& reader_;
  std::string optimizer_;
  Hyperparameters rates_;
  std::optional<std::size_t> m_role_;
  std::optional<std::size_t> v_role_;
  std::optional<MuonConfig> muon_;
};

std::vector<Outlook> forecast(const CheckpointReader& reader, const Config& config) {
  std::vector<Forecaster> by_group;
  for (const detail::GroupRecord& group : reader.manifest().groups)
    by_group.emplace_back(reader, group, config);
  std::vector<Outlook> outlooks;
  std::int64_t elements = 0;
  for (const TensorRecord& tensor : reader.manifest().tensors) {
    if (tensor.frozen || tensor.pieces.empty() || !by_group[tensor.group].understands()) continue;
    outlooks.push_back({&tensor});
    elements += tensor.stored_size();
  }
  const Advance advance = show_progress("updates", elements);
  detail::run_tasks(outlooks.size(), 0, [&](std::size_t index) {
    by_group[outlooks[index].tensor->group].run(outlooks[index], advance);
  });
  return outlooks;
}

std::optional<Finding> nonfinite_state(const CheckpointReader& reader) {
  std::vector<ArrayStats> bad = collect_stats(reader, select_tensors(reader.manifest()));
  std::erase_if(bad, [](const ArrayStats& stats) { return stats.nonfinite == 0; });
  if (bad.empty()) return std::nullopt;
  const ArrayStats worst = std::ranges::max(bad, {}, &ArrayStats::nonfinite);
  return Finding{Severity::critical, "nonfinite_state", "The state holds values that are not finite",
                 fmt::format("{} of {} values of {} in {}; arrays affected: {}", worst.nonfinite, worst.count,
                             quote(worst.role_name), quote(label_of(worst.tensor->key())), bad.size()),
                 "resume from an earlier checkpoint, which `fp8opt verify` finds, with a lower optimizer.lr"};
}

std::optional<Finding> dead_variance(std::vector<Outlook> outlooks) {
  std::erase_if(outlooks, [](const Outlook& outlook) { return outlook.dead_v == 0; });
  if (outlooks.empty()) return std::nullopt;
  const Outlook worst = std::ranges::max(outlooks, {}, &Outlook::dead_v);
  return Finding{
      Severity::serious, "dead_variance", "v is zero beside a live m, which blows the update up",
      fmt::format("in {} of {} elements of {}; tensors affected: {}", worst.dead_v,
                  worst.tensor->stored_size(), quote(label_of(worst.tensor->key())), outlooks.size()),
      "raise optimizer.eps; if the state was imported, export it again with v in fp32"};
}

// Rounding to nearest loses an update under half the spacing. Stochastic rounding keeps it on average, but at
// 1/64 of the spacing the noise that each step adds is eight times the update.
constexpr double kLeastNearestRatio = 0.5;
constexpr double kLeastStochasticRatio = 1.0 / 64;

bool drowned(const Outlook& outlook) {
  const double least = is_fp32(outlook.master()) ? kLeastNearestRatio : kLeastStochasticRatio;
  return outlook.update_squares > 0 && outlook.ratio() < least;
}

std::string advice_for_lost_updates(const Outlook& worst, const Manifest& manifest, const Config& config) {
  if (worst.fp32_ratio() < kLeastNearestRatio) return "raise optimizer.lr";
  const detail::GroupSettings group = saved_settings(config, manifest.groups[worst.tensor->group]);
  const bool lean_is_wider = group.state == StatePrecision::minimal || worst.master().is_split();
  return fmt::format(R"(set {} to "{}", or raise optimizer.lr)",
                     group.state == config.state ? "fp8opt.state" : "the state of group " + quote(group.name),
                     lean_is_wider ? "lean" : "fp32");
}

// A few idle tensors are usual, so it takes a tenth of the parameters.
std::optional<Finding> lost_updates(std::vector<Outlook> outlooks, const Manifest& manifest,
                                    const Config& config) {
  const auto live_elements = [&] {
    std::int64_t total = 0;
    for (const Outlook& outlook : outlooks) total += outlook.live;
    return total;
  };
  const std::int64_t all = live_elements();
  std::erase_if(outlooks, [](const Outlook& outlook) { return !drowned(outlook); });
  if (outlooks.empty() || live_elements() * 10 < all) return std::nullopt;
  const Outlook worst = std::ranges::min(outlooks, {}, &Outlook::ratio);
  return Finding{
      Severity::warning, "lost_updates", "Updates are below the master's resolution",
      fmt::format("in {:.0f}% of the parameters; those of {} are {:.2g} of the spacing of its {} master",
                  100.0 * live_elements() / all, quote(label_of(worst.tensor->key())), worst.ratio(),
                  format_text(*worst.tensor, 0)),
      advice_for_lost_updates(worst, manifest, config)};
}

}  // namespace

std::vector<Finding> state_findings(const CheckpointReader& reader, const Config& config) {
  const std::vector<Outlook> outlooks = forecast(reader, config);
  std::vector<Finding> findings;
  for (const auto& finding : {nonfinite_state(reader), dead_variance(outlooks),
                              lost_updates(outlooks, reader.manifest(), config)}) {
    if (finding) findings.push_back(*finding);
  }
  return findings;
}

}  // namespace fp8opt::cli
