// Collectives on the host's data, over a communicator of either backend. They all wait.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fp8opt/communicator.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// Marks an error that every rank is throwing, or one after which they cannot talk.
class KnownToAll {};

class HostCollectives {
 public:
  // One process.
  HostCollectives() = default;
  // A null communicator is one process. The device and its stream carry data to a communicator on a GPU.
  HostCollectives(std::shared_ptr<Communicator> communicator, std::shared_ptr<Device> device, void* stream);

  int rank() const { return communicator_ ? communicator_->rank() : 0; }
  int size() const { return communicator_ ? communicator_->size() : 1; }

  // Element by element, wrapping around.
  std::vector<std::uint64_t> sum(std::vector<std::uint64_t> values) const;
  void barrier() const;

  // Each rank's bytes, in rank order. The cost follows their total length, not the longest.
  std::vector<std::string> all_gather(std::string_view bytes) const;
  // The same on rank 0, and nothing elsewhere.
  std::vector<std::string> gather(std::string_view bytes) const;
  // Hands the bytes of ranks 1 and up to `receive` on rank 0, in order, and holds only a few of them at once.
  void gather_in_turn(std::string_view bytes, const std::function<void(std::string)>& receive) const;
  // Rank 0's bytes.
  std::string broadcast(std::string_view bytes) const;

  // Runs `action`. If it throws on any rank, all throw the lowest such rank's error, with its type, and with
  // "rank N: " before the message unless every rank had the same.
  //
  // It may communicate, but only through this object. Each collective here allocates what it needs and then
  // asks whether a rank has failed, and a rank that has left `action` early answers that question from here.
  template <class Action>
  void together(const Action& action) const {
    if (size() == 1) return action();
    std::exception_ptr failure;
    try {
      action();
    } catch (const KnownToAll&) {
      throw;
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    agree(failure);
  }

 private:
  bool on_device() const { return communicator_->backend() != Backend::cpu; }

  // Throws if any rank gives a failure. Until then it allocates nothing.
  void agree(const std::exception_ptr& failure = nullptr) const;
  // `staged` is the device's memory for as many values, if the communicator needs it.
  void sum_in_place(std::uint64_t* values, std::size_t count, std::uint64_t* staged) const;

  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Device> device_;
  void* stream_ = nullptr;
  std::shared_ptr<std::uint64_t> staged_votes_;
};

}  // namespace fp8opt::detail
