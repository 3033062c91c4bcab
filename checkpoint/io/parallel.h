// The threads that read and write checkpoints.
// They are not OpenMP's, which ends the process when it cannot start one.
#pragma once

#include <cstddef>
#include <functional>
#include <thread>

namespace fp8opt::detail {

// The thread leaves the process's signals to the program's own. Throws DeviceError if it cannot start.
std::jthread start_thread(std::function<void()> work);

// Runs task(0) to task(count - 1) on up to that many threads, or OpenMP's default number for 0. After a
// failure it starts no later task, and throws the error of the earliest that failed.
void run_tasks(std::size_t count, int threads, const std::function<void(std::size_t)>& task);

}  // namespace fp8opt::detail
