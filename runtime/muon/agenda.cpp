#include "runtime/muon/agenda.h"

#include <fmt/ranges.h>

#include <cstring>
#include <map>
#include <numeric>

#include "base/text.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "runtime/muon/jobs.h"

namespace fp8opt::detail {
namespace {

// A GPU needs this many elements at once to be busy. A CPU is better off with what fits its cache.
constexpr std::int64_t kGpuBatchElements = std::int64_t{1} << 23;
constexpr std::int64_t kCpuBatchElements = std::int64_t{1} << 16;

struct KindKey {
  std::int64_t plan;  // if gradients are released, and so come one by one; or else -1
  std::int64_t group;
  MatrixShape shape;

  auto operator<=>(const KindKey&) const = default;
};

struct KindCount {
  KindKey kind;
  std::int64_t elements;
};

struct TensorHolding {
  KindKey kind;
  std::int64_t id;
  Holding holding;
};

using Holdings = std::map<std::pair<KindKey, std::int64_t>, std::vector<Holding>>;  // by kind and id

Holdings by_tensor(const std::vector<TensorHolding>& all) {
  Holdings holdings;
  for (const auto& [kind, id, holding] : all) holdings[{kind, id}].push_back(holding);
  return holdings;
}

template <class Record>
std::vector<Record> from_all_ranks(const HostCollectives& world, const std::vector<Record>& own) {
  std::vector<Record> all;
  const std::string_view own_bytes(reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Record));
  for (const std::string& bytes : world.all_gather(own_bytes)) {
    if (bytes.empty()) continue;
    const std::size_t earlier = all.size();
    all.resize(earlier + bytes.size() / sizeof(Record));
    std::memcpy(static_cast<void*>(&all[earlier]), bytes.data(), bytes.size());
  }
  return all;
}

std::int64_t period_of(const std::vector<std::int64_t>& split) {
  return std::accumulate(split.begin(), split.end(), std::int64_t{0});
}

void require_splittable(const Entry& entry, MatrixShape shape, const std::vector<std::int64_t>& split) {
  if (split.empty() || shape.rows % period_of(split) == 0 || shape.cols % period_of(split) == 0) return;
  fail(
      "{} has matrices of {} x {}, and the split [{}] of its group fills neither their rows nor their "
      "columns. The sum of its sizes must divide one of the two, as that of [768, 768, 768] divides 2304",
      entry.label, shape.rows, shape.cols, fmt::join(split, ", "));
}

// With batches of equal size, for as few as hold `count` matrices.
std::int64_t matrices_at_once(std::int64_t count, std::int64_t most) {
  return ceil_div(count, ceil_div(count, most));
}

// `count` is that of the whole model, so that no product depends on the number of ranks.
MatrixKind make_kind(const GroupSettings& group, MatrixShape shape, std::int64_t count, std::int64_t elements,
                     bool prefers_bf16) {
  const std::int64_t pieces = std::max<std::int64_t>(std::ssize(group.split), 1);
  const std::int64_t most = std::clamp<std::int64_t>(elements / shape.size(), 1, kMostInBatch / pieces);
  MatrixKind kind{shape, group.muon.nesterov, matrices_at_once(count, most), {}};
  const auto cut_for = [&](MatrixShape piece) -> MatrixKind::Cut& {
    auto cut =
        std::ranges::find(kind.cuts, piece, [](const MatrixKind::Cut& known) { return known.batch.shape; });
    if (cut == kind.cuts.end()) {
      const bool in_bf16 = !group.muon.fp32_products && prefers_bf16;
      const Batch batch{piece,
                        0,
                        in_bf16 ? DType::bf16 : DType::f32,
                        coefficients_of(group.muon),
                        group.muon.eps,
                        scale_of(group.muon, piece)};
      cut = kind.cuts.insert(cut, {batch, {}});
    }
    cut->batch.count += kind.at_once;
    return *cut;
  };
  if (group.split.empty()) cut_for(shape);
  const std::int64_t period = period_of(group.split);
  std::int64_t start = 0;
  for (const std::int64_t size : group.split) {
    const bool by_rows = shape.rows % period == 0;
    const std::int64_t unit = by_rows ? shape.cols : 1;
    const MatrixShape piece = by_rows ? MatrixShape{shape.rows / period * size, shape.cols}
                                      : MatrixShape{shape.rows, shape.cols / period * size};
    cut_for(piece).placements.push_back(
        {.base = start * unit, .width = size * unit, .plane_stride = period * unit});
    start += size;
  }
  return kind;
}

MuonRound round_of(const std::vector<Job>& jobs, std::int64_t rank, std::size_t kind,
                   std::int64_t matrix_size) {
  MuonRound round{.kind = kind};
  for (const Job& job : jobs) round.matrices += job.worker == rank ? job.elements.size() / matrix_size : 0;
  round.shares.begin = round.shares.end = in_whole_cache_lines(round.matrices * matrix_size);

  std::int64_t whole = 0;
  for (const Job& job : jobs) {
    const bool works = job.worker == rank;
    for (const auto& [holding, range] : job.shares) {
      const bool holds = holding->rank == rank;
      if (!holds && !works) continue;
      const bool is_all = job.shares.size() == 1;
      const std::int64_t offset = is_all ? whole : round.shares.end;
      if (holds) round.parts.push_back({static_cast<int>(holding->plan), range, offset});
      if (is_all) continue;
      round.shares.end += in_whole_cache_lines(range.size());
      if (!works) round.to_workers.push_back({static_cast<int>(job.worker), offset, range.size()});
      if (!holds) round.from_holders.push_back({static_cast<int>(holding->rank), offset, range.size()});
      if (!works) continue;
      round.placed.push_back({offset, holding->placement, range});
      round.placed.back().placement.base += whole - job.elements.begin;
    }
    if (works) whole += job.elements.size();
  }
  return round;
}

class AgendaBuilder {
 public:
  AgendaBuilder(const Ranks& ranks, const Sharding& sharding, const Config& config)
      : ranks_(ranks),
        sharding_(sharding),
        config_(config),
        is_released_(config.gradients == GradientMode::released) {}

  void add(const Entry& entry, const ParameterPlan& plan) {
    const MatrixShape shape = matrices_in(entry.whole_shape()).value();
    require_splittable(entry, shape, settings_of_group(config_, entry.group).split);
    if (plan.owned.empty()) return;
    const KindKey kind{is_released_ ? entry.plan : -1, entry.group, shape};
    if (plan.counts_in_norm || is_released_) own_elements_[kind] += plan.owned.size();
    const Holding holding{ranks_.world().rank(), entry.plan, plan.owned, granule_of(plan), plan.placement};
    const bool has_whole_matrices = plan.placement.width == 0 && plan.owned.size() % shape.size() == 0 &&
                                    plan.placement.whole_index(plan.owned.begin) % shape.size() == 0;
    (has_whole_matrices ? own_wholes_ : own_pieces_).push_back({kind, plan.id, holding});
  }

  Agenda build() {
    const HostCollectives alone;
    const HostCollectives& world = is_released_ ? alone : ranks_.world();
    std::vector<KindCount> own_counts;
    own_counts.reserve(own_elements_.size());
    for (const auto& [kind, elements] : own_elements_) own_counts.push_back({kind, elements});
    for (const auto& [kind, elements] : from_all_ranks(world, own_counts)) elements_[kind] += elements;

    const Holdings holdings[] = {by_tensor(from_all_ranks(world, own_pieces_)), by_tensor(own_wholes_)};
    std::map<KindKey, std::vector<Job>> shared;
    std::map<KindKey, std::vector<Job>> own;
    for (const Holdings& of_tensors : holdings) {
      for (const auto& [tensor, of_one] : of_tensors) {
        for (Job& job : jobs_or_refuse(tensor.first.shape, tensor.second, of_one)) {
          if (job.shares.size() > 1) {
            shared[tensor.first].push_back(std::move(job));
          } else if (job.shares[0].holding->rank == ranks_.world().rank()) {
            own[tensor.first].push_back(std::move(job));
          }
        }
      }
    }
    add_rounds(std::move(shared));
    add_rounds(std::move(own));
    return std::move(agenda_);
  }

 private:
  std::vector<Job> jobs_or_refuse(MatrixShape shape, std::int64_t id,
                                  const std::vector<Holding>& holdings) const {
    std::optional<std::vector<Job>> jobs = jobs_of(holdings, shape.size());
    if (jobs) return std::move(*jobs);
    const TensorLayout& tensor = sharding_.layout().tensors[id];
    fail(
        "Muon needs whole matrices, so the ranks of Context::world have to hold all of parameter {} between "
        "them, with the same number of replicas of each part. Check Context::world and each Parameter::place",
        tensor_text(tensor.name, tensor.expert));
  }

  void add_rounds(std::map<KindKey, std::vector<Job>> jobs_by_kind) {
    for (auto& [key, jobs] : jobs_by_kind) {
      const std::int64_t size = key.shape.size();
      const auto [known, is_new] = kind_numbers_.try_emplace(key, agenda_.kinds.size());
      if (is_new) {
        agenda_.kinds.push_back(make_kind(settings_of_group(config_, static_cast<int>(key.group)), key.shape,
                                          ceil_div(elements_.at(key), size),
                                          ranks_.device()->is_host() ? kCpuBatchElements : kGpuBatchElements,
                                          ranks_.context().products->prefers_bf16()));
      }
      const std::int64_t capacity = agenda_.kinds[known->second].at_once * size;
      const auto cost = static_cast<double>(key.shape.shorter());
      for (const std::vector<Job>& together : into_rounds(std::move(jobs), capacity, cost, loads_)) {
        MuonRound round = round_of(together, ranks_.world().rank(), known->second, size);
        if (!round.parts.empty()) agenda_.rounds.push_back(std::move(round));
      }
    }
  }

  const Ranks& ranks_;
  const Sharding& sharding_;
  const Config& config_;
  bool is_released_;
  std::map<KindKey, std::int64_t> own_elements_;  // for which this rank answers
  std::map<KindKey, std::int64_t> elements_;
  std::vector<TensorHolding> own_wholes_;  // which concern no other rank
  std::vector<TensorHolding> own_pieces_;
  std::map<KindKey, std::size_t> kind_numbers_;
  std::map<std::int64_t, double> loads_;
  Agenda agenda_;
};

}  // namespace

std::int64_t gpu_scratch_bytes(const Config& config, const std::vector<MatrixCount>& counts,
                               bool shares_matrices) {
  std::int64_t staged = 0;
  std::int64_t unfused = 0;
  std::int64_t iteration = 0;
  for (const auto& [group, shape, count] : counts) {
    const MatrixKind kind =
        make_kind(settings_of_group(config, group), shape, count, kGpuBatchElements, true);
    staged = std::max(staged, in_whole_cache_lines(kind.at_once * shape.size()));
    for (const MatrixKind::Cut& cut : kind.cuts) {
      unfused = std::max(unfused, cut.unfused_floats());
      iteration = std::max(iteration, cut.batch.scratch_bytes());
    }
  }
  // Beside a batch lie its shares, and up to twice as many for other workers.
  if (shares_matrices) staged *= 4;
  return code_bytes(DType::f32, staged + unfused) + iteration;
}

Agenda make_agenda(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding,
                   const StateStore& store, const Config& config, Range plans) {
  if (!ranks.context().products) {
    fail(
        "Muon needs matrix products. Link fp8opt::layers, and set Context::products to "
        "fp8opt::matrix_products(context)");
  }
  AgendaBuilder builder(ranks, sharding, config);
  for (std::int64_t plan = plans.begin; plan < plans.end; ++plan)
    builder.add(*table.trained()[plan], store.plans()[plan]);
  return builder.build();
}

}  // namespace fp8opt::detail
