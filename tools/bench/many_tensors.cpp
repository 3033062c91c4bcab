// Constructs, saves and loads a model of many small matrices, each split by rows over all ranks, and prints a
// line of JSON. checkpoint_scale.py runs it.
#include <fmt/format.h>
#include <malloc.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>

#include "fp8opt/fp8opt.h"
#include "fp8opt/mpi.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/process_memory.h"

namespace {

using fp8opt::DType;

constexpr std::int64_t kColumns = 128;
constexpr int kRounds = 3;

class Experts {
 public:
  Experts(std::int64_t tensors, std::int64_t rows, int rank, int ranks)
      : weights_(tensors * rows * kColumns),
        grads_(weights_.size(), 0x30),
        scales_(tensors),
        initial_(rows * kColumns, 0.02F) {
    constexpr std::array kKinds{"gate", "up", "down"};
    for (std::int64_t index = 0; index < tensors; ++index) {
      const std::int64_t first = index * rows * kColumns;
      parameters.push_back({.name = fmt::format("model.layers.{}.mlp.experts.{}.{}_proj.weight", index / 1152,
                                                index % 1152 / 3, kKinds[index % 3]),
                            .shape = {rows, kColumns},
                            .weight = {&weights_[first], DType::e4m3, &scales_[index]},
                            .grad = {&grads_[first], DType::e5m2},
                            .initial = {initial_.data(), DType::f32}});
      parameters.back().place = {{ranks * rows, kColumns}, {rank * rows, 0}};
    }
  }

  std::vector<fp8opt::Parameter> parameters;

 private:
  std::vector<std::uint8_t> weights_;
  std::vector<std::uint8_t> grads_;
  std::vector<float> scales_;
  std::vector<float> initial_;
};

struct Cost {
  std::vector<double> seconds;
  double bytes = 0;  // the most that it added to a rank's memory

  template <class Work>
  void add(const Work& work) {
    malloc_trim(0);  // or the work could reuse freed memory unseen
    std::ofstream("/proc/self/clear_refs") << "5";
    const std::int64_t before = fp8opt::tools::process_bytes("VmRSS:");
    MPI_Barrier(MPI_COMM_WORLD);
    seconds.push_back(fp8opt::tools::milliseconds(work) / 1000);
    bytes = std::max<double>(bytes, fp8opt::tools::process_bytes("VmHWM:") - before);
    MPI_Allreduce(MPI_IN_PLACE, &bytes, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }

  std::string json() const { return fmt::format("[{}, {}]", fp8opt::tools::median(seconds), bytes); }
};

void run(const std::string& path, std::int64_t tensors, std::int64_t rows) {
  const auto world = fp8opt::mpi_communicator(MPI_COMM_WORLD);
  const Experts model(tensors, rows, world->rank(), world->size());
  const fp8opt::Context context{.threads = 1, .world = world};
  Cost construction;
  Cost save;
  Cost load;
  std::unique_ptr<fp8opt::FP8Optimizer> optimizer;
  construction.add([&] {
    optimizer = std::make_unique<fp8opt::FP8Optimizer>(model.parameters, fp8opt::Config{}, context);
  });
  optimizer->step();
  for (int round = 0; round < kRounds; ++round) {
    if (world->rank() == 0) {
      std::filesystem::remove_all(path);
      sync();
    }
    save.add([&] { optimizer->save(path); });
    load.add([&] { optimizer->load(path); });
  }
  if (world->rank() != 0) return;
  fmt::print("{{\"state\": {}, \"construction\": {}, \"save\": {}, \"load\": {}}}\n",
             optimizer->state_bytes() * world->size(), construction.json(), save.json(), load.json());
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    if (argc != 4 || std::filesystem::exists(argv[1])) {
      throw std::invalid_argument("its arguments are NEW_DIRECTORY TENSORS ROWS_ON_EACH_RANK");
    }
    run(argv[1], std::stoll(argv[2]), std::stoll(argv[3]));
  } catch (const std::exception& error) {
    fmt::print(stderr, "many_tensors: {}\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  MPI_Finalize();
}
