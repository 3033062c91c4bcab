// What stands behind an FP8Optimizer: a chain of values, each complete when its constructor returns and made
// only from those before it. None of them knows this class.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/float_mode.h"
#include "runtime/resume/resume.h"

namespace fp8opt::detail {

// What a framework asks for that owns the model and its settings.
struct Hosting {
  // Its users write weights without a word, so no master may be kept apart from a 16-bit one.
  bool masters_in_weights = false;
};

class Runtime {
 public:
  // Every rank calls it together, holding an IeeeMode. `choice` is what the constructor was given, if any.
  Runtime(const std::vector<Parameter>& parameters, Config config, const Context& context,
          const OptimizerChoice& choice, Start start, const Hosting& hosting = {});
  Runtime(const Runtime&) = delete;  // its parts refer to one another
  Runtime& operator=(const Runtime&) = delete;

  // Holds IEEE arithmetic for the length of a public call.
  struct Call {
    Runtime* runtime;
    IeeeMode ieee;
    Runtime* operator->() const { return runtime; }
  };
  Call enter() {
    ranks.require_usable_here();
    return {this, {}};
  }

  void save(const std::string& path, const SaveOptions& options) {
    stepper.require_nothing_taken("save");
    save_checkpoint({ranks, algorithms, table, sharding, store, state, stepper}, resume, path, options);
  }
  LoadReport load(const std::string& path, const LoadOptions& options, Start start) {
    stepper.require_nothing_taken("load");
    return load_checkpoint({ranks, algorithms, table, sharding, store, state, stepper, masters}, resume, path,
                           options, start);
  }

  // In summary.cpp: one line; one for each group, if they have several optimizers; and a few.
  std::string describe_state() const;
  std::vector<std::string> describe_members() const;
  std::string summary();

  const Ranks ranks;
  const Algorithms algorithms;
  ParameterTable table;
  const Sharding sharding;
  StateStore store;
  StepState state;
  Stepper stepper;
  Masters masters;
  ResumeState resume;  // last, so that a background save ends first
};

}  // namespace fp8opt::detail
