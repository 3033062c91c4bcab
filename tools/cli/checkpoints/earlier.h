// The checkpoints that came before one in its run directory. They remember steps that it has forgotten.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {

// Its own history, after as much of theirs as it takes to have `wanted` steps. There are gaps where saves
// were further apart than the history is long.
std::vector<StepReport> history_of_run(const CheckpointReader& reader, std::int64_t wanted);

// The newest of them before this step that is undamaged and finite, and has optimizer state.
std::optional<std::string> sound_checkpoint_before(const CheckpointReader& reader, std::int64_t step);

}  // namespace fp8opt::cli
