// Muon's step. In each round it stages the momenta of some matrices, brings each whole to the rank that
// iterates it, takes the results back, and moves the masters.
#pragma once

#include <memory>
#include <vector>

#include "optimizer/engine.h"
#include "runtime/muon/agenda.h"
#include "runtime/state/step_state.h"

namespace fp8opt::detail {

class MuonUpdater final : public Updater {
 public:
  MuonUpdater(const Ranks& ranks, Agenda agenda, StepState& state, Engine& engine);

  // It takes the whole segment, or a released parameter. On a GPU it does not wait: in a skipped step the
  // products run on stale scratch, which nothing then reads.
  void update(Range parameters) override;
  std::int64_t scratch_bytes() const override;

 private:
  struct Round {
    Range parts;
    std::vector<Transfer> to_workers;
    std::vector<Transfer> from_holders;
  };

  bool is_idle(const MuonRound& round) const;
  void run(const MuonRound& round, const Round& addresses);
  void move_shares(const MuonRound& round, Toward toward);
  void iterate(const MatrixKind::Cut& cut, float* matrices, std::int64_t count);
  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) const;

  const Link& link_;
  StepState& state_;
  Agenda agenda_;
  std::vector<Round> rounds_;  // beside the agenda's
  Buffer<float> scratch_;
  Buffer<float> unfused_;  // the matrices of one Cut
  std::unique_ptr<MatrixPasses> passes_;
  Iteration iteration_;
  std::unique_ptr<PartUpdater> parts_;
};

}  // namespace fp8opt::detail
