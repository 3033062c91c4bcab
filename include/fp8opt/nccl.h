// The NCCL transport, for the CUDA backend. Link fp8opt::nccl.
//
// NCCL itself waits for ever, so a thread watches the queued work. On an error, or when no operation has
// finished for as long as the deadline, the NCCL communicator is aborted in the background. That frees the
// stream, and every later call is a CommunicationError. That time includes your own kernels ahead on the
// stream. Replays of a captured step have no deadline.
//
// NCCL ends a communicator only when the CUDA graphs that use it are gone, so destroy those first. Otherwise
// the destructor waits for up to the deadline and ten seconds, and then leaves the rest to the background.
#pragma once

#include <nccl.h>

#include <chrono>
#include <memory>

#include "fp8opt/communicator.h"
#include "fp8opt/detail/macros.h"

namespace fp8opt {

// Borrows `comm`, which must outlive the result. It is gone once the result's work has failed or has missed
// the deadline, which the result's check() tells you. Prefer one made with ncclConfig_t::blocking = 0: NCCL
// does not promise that a blocked call can be aborted safely.
//
// Use `comm` yourself between calls of the result and of its optimizer, but not during them. Only those calls
// poll it for errors, so an error that comes while you wait for the stream frees that at the deadline.
FP8OPT_API std::shared_ptr<Communicator> nccl_communicator(
    ncclComm_t comm, std::chrono::duration<double> deadline = kDefaultDeadline);

// Starts NCCL on the ranks of a CPU communicator, such as mpi_communicator's. Every rank calls this, each
// with a GPU of its own.
FP8OPT_API std::shared_ptr<Communicator> nccl_communicator_from(
    const std::shared_ptr<Communicator>& host, int device,
    std::chrono::duration<double> deadline = kDefaultDeadline);

}  // namespace fp8opt
