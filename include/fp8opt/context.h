// Where the work runs. The default is one process on the CPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace fp8opt {

class Communicator;
class MatrixProducts;

enum class Backend : std::uint8_t { cpu, cuda };

// All give the same bits. Naming one that the processor lacks is an error.
enum class InstructionSet : std::uint8_t { best, portable, avx2, avx512, neon };

// The backend, the threads or the stream, and the other ranks. A copy is kept.
struct Context {
  Backend backend = Backend::cpu;

  int threads = 0;  // CPU; 0 takes OpenMP's default
  InstructionSet instruction_set = InstructionSet::best;

  int device = 0;          // CUDA
  void* stream = nullptr;  // a borrowed cudaStream_t, on which all work is ordered

  std::shared_ptr<Communicator> world;  // every rank that holds part of the model; null for one process

  // The ranks of `world` that see other data through the same part of the model, whatever experts they hold.
  // Config::zero_stage shards the state over them. Given alone, it is also the world.
  std::shared_ptr<Communicator> data_parallel;
  // Whether a step averages the gradients over `data_parallel`. The loop's gradients are only read, and a
  // replica without one adds zeros. Add the gradients of a weight that is tied across pipeline stages first.
  //
  // If not, the loop supplies means. An expert's is the sum over its replicas, divided by the whole size of
  // `data_parallel`.
  bool reduce_gradients = false;
  // What a rank sends in one round of a reduction or a weight gather, at most. Messages take up to twice as
  // much memory.
  std::int64_t bucket_bytes = std::int64_t{64} << 20;

  // Optional: your own thread pool, in place of OpenMP's, for all work on the CPU. It calls `work` at
  // least once, on up to `threads` threads side by side, and returns when those calls have.
  std::function<void(int threads, const std::function<void()>& work)> run_on_threads{};

  // For Muon, as the library links no BLAS. matrix_products in layers.h makes them; see also products.h.
  std::shared_ptr<MatrixProducts> products{};
};

}  // namespace fp8opt
