// How ranks reach one another. mpi.h and nccl.h make one; subclass it for any other transport.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"

namespace fp8opt {

// How long the built-in transports wait for a peer, unless they are told otherwise.
inline constexpr std::chrono::minutes kDefaultDeadline{10};

// Bytes that go to, or come from, another rank.
struct Transfer {
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
};

// Exchanges on the CPU that go on while the caller computes, one at a time. They match only those of the same
// channel on other ranks, so the communicator and its other channels may be used in between.
class FP8OPT_API Channel {
 public:
  // It does not wait for an exchange that is under way. The library then never frees that exchange's memory.
  virtual ~Channel() = default;

  // As Communicator::exchange, but it does not wait. The lists need not outlive the call.
  virtual void start(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) = 0;
  // Moves the exchange on, and returns whether it is over. With `wait` it returns only when it is.
  virtual bool finish(bool wait) = 0;
};

// All ranks make the same calls in the same order, from one thread at a time. Counts may exceed 2^31.
//
// On the CPU a call returns with its result, and ignores `stream`. On a GPU it queues the work on `stream`, a
// cudaStream_t, and does not wait. Either way, a peer that stays away must become a CommunicationError and
// must not block the caller, or the stream, for ever.
class FP8OPT_API Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Whose memory the calls below take.
  virtual Backend backend() const { return Backend::cpu; }

  // All-reduces, in place. The sum wraps around.
  virtual void sum(std::uint64_t* values, std::size_t count, void* stream) = 0;
  virtual void max(std::uint32_t* values, std::size_t count, void* stream) = 0;

  // Sends and receives that progress together; only the ranks that they name take part. The transfers between
  // two ranks match in the order of the lists. None is empty, and none names the caller.
  virtual void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                        void* stream) = 0;

  // In place: rank r supplies the r-th of size() parts. The default is one exchange.
  virtual void all_gather(void* parts, std::size_t bytes_per_part, void* stream);

  // Throws CommunicationError if queued work has failed. It does not wait.
  virtual void check() {}

  // On the CPU, held gradients travel over this during the backward pass. It does not communicate, and the
  // communicator outlives it. Without one, take_grad waits for each exchange.
  virtual std::unique_ptr<Channel> open_channel() { return nullptr; }
};

}  // namespace fp8opt
