#include "runtime/muon/muon_updater.h"

#include <algorithm>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

// The largest need of any batch that this rank iterates.
template <class Need>
std::int64_t most_for_any_cut(const Agenda& agenda, const Need& need) {
  std::int64_t most = 0;
  for (const MuonRound& round : agenda.rounds) {
    if (round.matrices == 0) continue;
    for (const MatrixKind::Cut& cut : agenda.kinds[round.kind].cuts) most = std::max(most, need(cut));
  }
  return most;
}

std::int64_t unfused_floats(const MatrixKind::Cut& cut) { return cut.unfused_floats(); }

std::int64_t iteration_bytes(const MatrixKind::Cut& cut) { return cut.batch.scratch_bytes(); }

std::int64_t staged_floats(const Agenda& agenda) {
  std::int64_t most = 0;
  for (const MuonRound& round : agenda.rounds) most = std::max(most, round.shares.end);
  return most;
}

std::vector<Transfer> transfers_in(float* scratch, const std::vector<MuonRound::Message>& messages) {
  std::vector<Transfer> transfers;
  transfers.reserve(messages.size());
  for (const auto& [rank, offset, count] : messages)
    transfers.push_back({rank, scratch + offset, count * sizeof(float)});
  return transfers;
}

}  // namespace

MuonUpdater::MuonUpdater(const Ranks& ranks, Agenda agenda, StepState& state, Engine& engine)
    : link_(ranks.world_link()),
      state_(state),
      agenda_(std::move(agenda)),
      scratch_(ranks.device(), staged_floats(agenda_), "Muon's matrices"),
      unfused_(ranks.device(), most_for_any_cut(agenda_, unfused_floats), "Muon's split matrices"),
      passes_(engine.make_matrix_passes()),
      iteration_(ranks.context(), ranks.device(), *passes_, most_for_any_cut(agenda_, iteration_bytes)) {
  std::vector<Part> parts;
  for (const MuonRound& round : agenda_.rounds) {
    rounds_.push_back({{std::ssize(parts), std::ssize(parts) + std::ssize(round.parts)},
                       transfers_in(scratch_.data(), round.to_workers),
                       transfers_in(scratch_.data(), round.from_holders)});
    for (const auto& [parameter, range, offset] : round.parts)
      parts.push_back({parameter, range, scratch_.data() + offset});
  }
  parts_ = engine.make_part_updater(std::move(parts));
}

void MuonUpdater::update(Range parameters) {
  if (link_.device->is_host() && state_.plan().scalars->applying == 0) return;
  const std::vector<MuonRound>& all = agenda_.rounds;
  auto first = all.begin();
  auto last = all.end();
  if (state_.config().gradients == GradientMode::released) {
    const auto parameter_of = [](const MuonRound& round) { return round.parts.front().parameter; };
    first = std::ranges::lower_bound(all, parameters.begin, {}, parameter_of);
    last = std::ranges::lower_bound(all, parameters.end, {}, parameter_of);
  }
  state_.changing_state(
      "Muon's matrix products, or its exchange with other ranks, failed in the middle of a step", [&] {
        for (; first != last; ++first) {
          if (!is_idle(*first)) run(*first, rounds_[first - all.begin()]);
        }
      });
}

std::int64_t MuonUpdater::scratch_bytes() const {
  return code_bytes(DType::f32, std::ssize(scratch_) + std::ssize(unfused_)) + iteration_.bytes();
}

// Only the CPU can tell without a wait, and only for matrices that no other rank has part of.
bool MuonUpdater::is_idle(const MuonRound& round) const {
  return link_.device->is_host() && round.shares.empty() &&
         std::ranges::all_of(round.parts, [&](const MuonRound::Staged& part) {
           return state_.plan().states[part.parameter].change == Change::none;
         });
}

void MuonUpdater::run(const MuonRound& round, const Round& addresses) {
  const MatrixKind& kind = agenda_.kinds[round.kind];
  // A piece without a gradient stages nothing, and then counts as zeros beside the others.
  if (!round.shares.empty())
    link_.device->zero(scratch_.data() + round.shares.begin, round.shares.size() * sizeof(float));
  parts_->update(kind.nesterov ? Stage::nesterov_momentum : Stage::momentum, addresses.parts);
  exchange(addresses.to_workers, addresses.from_holders);
  move_shares(round, Toward::whole);
  for (std::int64_t done = 0; done < round.matrices; done += kind.at_once) {
    for (const MatrixKind::Cut& cut : kind.cuts) {
      iterate(cut, scratch_.data() + done * kind.shape.size(), std::min(kind.at_once, round.matrices - done));
    }
  }
  move_shares(round, Toward::piece);
  exchange(addresses.from_holders, addresses.to_workers);
  parts_->update(Stage::descend, addresses.parts);
}

void MuonUpdater::move_shares(const MuonRound& round, Toward toward) {
  for (const auto& [offset, placement, range] : round.placed)
    passes_->move({scratch_.data() + offset, scratch_.data(), placement, range}, toward);
}

void MuonUpdater::iterate(const MatrixKind::Cut& cut, float* matrices, std::int64_t count) {
  if (cut.placements.empty()) return iteration_.run(cut.batch, matrices, count);
  const Range elements{0, count * cut.batch.shape.size()};
  const auto move_all = [&](Toward toward) {
    float* piece = unfused_.data();
    for (const Placement& placement : cut.placements)
      passes_->move({std::exchange(piece, piece + elements.size()), matrices, placement, elements}, toward);
  };
  move_all(Toward::piece);
  iteration_.run(cut.batch, unfused_.data(), count * std::ssize(cut.placements));
  move_all(Toward::whole);
}

void MuonUpdater::exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) const {
  if (!sends.empty() || !receives.empty()) link_.communicator->exchange(sends, receives, link_.stream);
}

}  // namespace fp8opt::detail
