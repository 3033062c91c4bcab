// NCCL on the emulated GPU, for ranks that are threads. Where breaking a rule would make NCCL hang or corrupt
// data, this returns an error or ends the process with the rule's name.
//
// The rules are: matching calls and counts, groups, in-place offsets, device memory, one thread at a time,
// and one rank for each GPU. As in NCCL's source, a non-blocking call launches from another thread and only
// its caller may poll it, and the end of a communicator waits for its graphs.
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace fp8opt::emulation {

struct Packet;

// What the ranks that started with one id share.
struct Clique {
  std::mutex mutex;
  std::vector<int> devices;  // of the ranks that have joined

  // By sender and receiver. Only a stream's work touches them, and that runs under the emulation's lock.
  std::map<std::pair<int, int>, std::deque<std::shared_ptr<Packet>>> in_flight;
};

}  // namespace fp8opt::emulation

// NOLINTNEXTLINE(readability-identifier-naming): the name is NCCL's.
struct ncclComm {
  int rank = 0;
  int size = 1;
  int device = 0;
  bool blocking = true;
  fp8opt::emulation::Clique* clique = nullptr;

  std::function<bool()> unfinished;  // the rest of a call that returned ncclInProgress
  std::thread::id caller;            // of that call
  bool finalized = false;
  std::atomic<bool> gone = false;
  std::atomic<bool> blocked = false;
  std::atomic<bool> in_use = false;
  std::atomic<int> operations = 0;  // that a stream or a graph still holds
  std::atomic<int> captured = 0;    // those that a graph holds
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace fp8opt::emulation {

void require(bool holds, const char* rule);

// Held during each call on a communicator.
class Call {
 public:
  explicit Call(ncclComm_t comm, bool needs_idle = true);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { comm_->in_use = false; }

 private:
  ncclComm_t comm_;
};

// Ends a call by trying `rest` until it returns true. A non-blocking communicator returns at once, and tries
// it on a new thread each time that it is polled.
ncclResult_t finish(ncclComm_t comm, std::function<bool()> rest);

}  // namespace fp8opt::emulation
