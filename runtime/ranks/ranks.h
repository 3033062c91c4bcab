// This process's device, and its links to the other ranks. With one process, all that uses them comes to
// nothing.
#pragma once

#include <memory>
#include <optional>
#include <type_traits>

#include "comm/host_collectives.h"
#include "comm/reduce/job_runner.h"
#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/detail/base/process.h"

namespace fp8opt::detail {

class Ranks {
 public:
  // Throws DeviceError if the backend is not there, and ArgumentError if the communicators do not suit it.
  explicit Ranks(const Context& context);

  const Context& context() const { return context_; }
  const std::shared_ptr<Device>& device() const { return world_link_.device; }

  // For the host's data.
  const HostCollectives& world() const { return world_; }
  const HostCollectives& data_parallel() const { return data_parallel_; }
  // For the backend's.
  const Link& world_link() const { return world_link_; }
  const Link& data_parallel_link() const { return data_parallel_link_; }

  bool alone() const { return world_.size() == 1; }
  // Whether the library averages the gradients.
  bool reduces() const { return context_.reduce_gradients && data_parallel_.size() > 1; }
  // Whether it does so during the backward pass.
  bool streams_gradients(const Config& config) const {
    return reduces() && config.gradients == GradientMode::held;
  }

  // Returns what `make` does, unless it throws on any rank: then all throw.
  template <class Make>
  std::invoke_result_t<Make> together(const Make& make) const {
    std::optional<std::invoke_result_t<Make>> result;
    world_.together([&] { result.emplace(make()); });
    return std::move(*result);
  }

  // Over the world, in the backend's memory.
  void max(std::uint32_t* values, std::size_t count) const;

  // Throws CommunicationError if work that was queued has failed, so that its results mean nothing.
  void check() const;
  // Throws in a forked child, unless the backend is the CPU and there are no other ranks.
  void require_usable_here() const;

 private:
  Context context_;
  Process process_;
  Link world_link_;
  Link data_parallel_link_;
  HostCollectives world_;
  HostCollectives data_parallel_;
};

}  // namespace fp8opt::detail
