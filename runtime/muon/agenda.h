// What this rank does for Muon in each step, with places in its scratch as offsets in floats.
//
// A batch is one matrix, or as many of one shape as suit the backend. Its size depends on the whole model
// alone, and a rank that has fewer matrices pads it, because a vendor's products may round otherwise in a
// batch of another size. So the number of ranks changes no bit.
//
// The scratch does not grow with the model. For each element of a batch it takes up to 16 bytes with bf16
// products or 28 with fp32 ones, 4 more with a split, and up to 12 more where ranks share matrices.
#pragma once

#include <cstdint>
#include <vector>

#include "optimizer/muon/iteration.h"
#include "runtime/state/state_store.h"

namespace fp8opt::detail {

// Matrices of one shape in one group.
struct MatrixKind {
  // Those of the fused matrices that have one shape.
  struct Cut {
    Batch batch;
    std::vector<Placement> placements;  // of each, through matrices of this kind that lie end to end

    std::int64_t unfused_floats() const { return placements.empty() ? 0 : batch.count * batch.shape.size(); }
  };

  MatrixShape shape;
  bool nesterov;
  std::int64_t at_once;
  std::vector<Cut> cuts;  // one without placements, unless ParameterGroup::split applies
};

// The matrices that this rank iterates lie at the start of the scratch, and the shares of split ones after
// them.
struct MuonRound {
  struct Staged {
    int parameter;
    Range range;
    std::int64_t offset;
  };
  // A share of a matrix that this rank iterates.
  struct Placed {
    std::int64_t offset;
    Placement placement;  // in the scratch
    Range range;
  };
  struct Message {
    int rank;
    std::int64_t offset;
    std::int64_t count;
  };

  std::size_t kind = 0;
  std::int64_t matrices = 0;
  Range shares{};
  std::vector<Staged> parts{};
  std::vector<Placed> placed{};
  std::vector<Message> to_workers{};  // the results come back the same way
  std::vector<Message> from_holders{};
};

struct Agenda {
  std::vector<MatrixKind> kinds;
  // Ranks that share a matrix meet its round in the same order. If gradients are released, a round has one
  // parameter, and they are in order.
  std::vector<MuonRound> rounds;
};

// Matrices that may be batched together.
struct MatrixCount {
  int group;
  MatrixShape shape;
  std::int64_t count;
};

// What a GPU's scratch will take, for planning. Where ranks share matrices it is an upper bound.
std::int64_t gpu_scratch_bytes(const Config& config, const std::vector<MatrixCount>& counts,
                               bool shares_matrices);

// Every rank calls it together, with its plans under Muon. Throws ArgumentError for a tensor that cannot be
// iterated.
Agenda make_agenda(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding,
                   const StateStore& store, const Config& config, Range plans);

}  // namespace fp8opt::detail
