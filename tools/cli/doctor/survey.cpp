#include "tools/cli/doctor/survey.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/io/parallel.h"
#include "checkpoint/reshard/transfer.h"
#include "optimizer/muon/iteration.h"
#include "runtime/config/names.h"

namespace fp8opt::cli {
namespace {

std::optional<std::size_t> role_of(const detail::GroupRecord& group, SlotKind kind) {
  const auto slot = std::ranges::find(group.slots, kind, &detail::SlotRecord::kind);
  if (slot == group.slots.end()) return std::nullopt;
  return slot - group.slots.begin() + 1;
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

// All singular values of Muon's direction are near 1. The first of several fused matrices stands for all.
double muon_direction(const detail::GroupSettings& group, detail::MatrixShape matrix) {
  if (!group.split.empty()) {
    const std::int64_t period = std::reduce(group.split.begin(), group.split.end());
    (matrix.rows % period == 0 ? matrix.rows : matrix.cols) = group.split.front();
  }
  return scale_of(group.muon, matrix) / std::sqrt(std::max(matrix.rows, matrix.cols));
}

double squared(double value) { return value * value; }

// For the tensors of one group.
class Surveyor {
 public:
  Surveyor(const CheckpointReader& reader, const detail::GroupRecord& group, const Config& config)
      : reader_(reader),
        settings_(saved_settings(config, group)),
        optimizer_(group.custom ? std::nullopt : detail::kOptimizerNames.find(group.optimizer)),
        m_role_(role_of(group, is_muon(group) ? SlotKind::fine : SlotKind::momentum)),
        v_role_(role_of(group, SlotKind::variance)) {}

  void run(TensorSurvey& survey, const Advance& advance) const {
    survey.optimizer = optimizer_;
    survey.momentum = settings_.optimizer.momentum;
    const TensorRecord& tensor = *survey.tensor;
    const Hyperparameters& rates = survey.rates();
    const auto t = static_cast<double>(std::max<std::int64_t>(tensor.counts.updates, 1));
    const double bias1 = 1 - std::pow(rates.beta1, t);
    const double bias2 = optimizer_ == OptimizerType::adagrad ? t : 1 - std::pow(rates.beta2, t);
    survey.usual_direction = usual_direction(survey, t);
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
        if (!std::isfinite(m[i]) || !std::isfinite(v[i]) || !std::isfinite(master[i])) continue;
        ++survey.count;
        survey.weight_squares += squared(master[i]);
        survey.gradient_squares += v_role_ ? v[i] / bias2 : squared(m[i]);
        if (!predicts_updates() || (m[i] == 0 && !zero_is_live)) continue;
        add_update(survey, m[i], m[i] / bias1, std::sqrt(v[i] / bias2));
        survey.spacing_squares += squared(spacing_at(piece.cut->arrays[0], chunk, i, master[i]));
        survey.fp32_spacing_squares +=
            squared(float_spacing(master[i], detail::format_of(DType::f32).mantissa_bits));
      }
      advance(std::ssize(master));
    });
  }

 private:
  // A user's rule with two moments is taken for Adam.
  bool predicts_updates() const { return m_role_ && (v_role_ || optimizer_); }

  void add_update(TensorSurvey& survey, double m, double corrected_m, double root) const {
    ++survey.live;
    if (!v_role_) {
      survey.direction_squares += squared(survey.usual_direction.value_or(m));
      return;
    }
    const double eps = survey.rates().eps;
    survey.direction_squares += squared(corrected_m / (root + eps));
    survey.direction_squares_without_eps += squared(corrected_m / (root > 0 ? root : eps));
    survey.dead_v += root == 0 && std::abs(m) > eps ? 1 : 0;
  }

  std::optional<double> usual_direction(const TensorSurvey& survey, double updates) const {
    const double beta1 = survey.rates().beta1;
    if (survey.is_adam()) return std::sqrt((1 - beta1) / (1 + beta1));
    if (optimizer_ == OptimizerType::lion) return 1;
    if (optimizer_ == OptimizerType::adagrad) return 1 / std::sqrt(updates);
    const std::optional<detail::MatrixShape> matrix = survey.matrix();
    if (optimizer_ == OptimizerType::muon && matrix) return muon_direction(settings_, *matrix);
    return std::nullopt;
  }

  void read(const TensorRecord& tensor, std::optional<std::size_t> role, const detail::Region& region,
            std::vector<float>& values) const {
    values.resize(region.range.size());
    if (role) read_floats(reader_, tensor, *role, region, values.data());
  }

  const CheckpointReader& reader_;
  detail::GroupSettings settings_;
  std::optional<OptimizerType> optimizer_;
  std::optional<std::size_t> m_role_;
  std::optional<std::size_t> v_role_;
};

}  // namespace

std::vector<TensorSurvey> survey_state(const CheckpointReader& reader, const Config& config) {
  const Manifest& manifest = reader.manifest();
  std::vector<Surveyor> by_group;
  by_group.reserve(manifest.groups.size());
  for (const detail::GroupRecord& group : manifest.groups) by_group.emplace_back(reader, group, config);
  std::vector<TensorSurvey> surveys;
  std::int64_t elements = 0;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (tensor.frozen || tensor.pieces.empty()) continue;
    surveys.push_back({&tensor, &manifest.groups[tensor.group]});
    elements += tensor.stored_size();
  }
  const Advance advance = show_progress("updates", elements);
  detail::run_tasks(surveys.size(), 0, [&](std::size_t index) {
    by_group[surveys[index].tensor->group].run(surveys[index], advance);
  });
  std::erase_if(surveys, [](const TensorSurvey& survey) { return survey.count == 0; });
  return surveys;
}

}  // namespace fp8opt::cli
