// Times save beside a plain write and fsync of as many bytes, and load from the page cache and from the disk.
// The model is GPT-2 with E4M3 matrices and fp8 state. 12 layers make 124M parameters, and 136 a billion.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <map>
#include <system_error>

#include "fp8opt/fp8opt.h"
#include "tools/bench/paired_times.h"
#include "tools/bench/process_memory.h"
#include "tools/bench/workload.h"

namespace {

namespace fs = std::filesystem;
namespace tools = fp8opt::tools;

tools::Workload gpt2(int layers) {
  auto kinds = tools::kinds_of(tools::gpt2_shapes(layers), fp8opt::DType::e4m3);
  for (tools::TensorKind& kind : kinds) {
    if (kind.shape.size() == 1) kind.weight = fp8opt::DType::f32;
  }
  return tools::Workload(kinds);
}

template <class Result>
Result checked(Result result, const fs::path& path) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), path);
  return result;
}

// From one small buffer that stays in the cache, which is the fastest that a plain writer can be.
void write_plain(const fs::path& path, std::int64_t bytes) {
  const std::vector<float> buffer = tools::random_values(1 << 18, 1);
  const int file = checked(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666), path);
  while (bytes > 0)
    bytes -= checked(write(file, buffer.data(), std::min(bytes, 4 * std::ssize(buffer))), path);
  checked(fsync(file), path);
  close(file);
}

void drop_from_cache(const fs::path& directory) {
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const int file = checked(open(entry.path().c_str(), O_RDONLY), entry.path());
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
  }
}

std::int64_t bytes_in(const fs::path& directory) {
  std::int64_t total = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) total += entry.file_size();
  return total;
}

double peak_mib() { return static_cast<double>(tools::process_bytes("VmHWM:")) / (1 << 20); }

class Timings {
 public:
  void time(const std::string& name, const std::function<void()>& work) {
    std::vector<double>& all = seconds_[name];
    all.push_back(tools::milliseconds(work) / 1000);
    std::ranges::sort(all);
  }

  double median(const std::string& name) const { return tools::median(seconds_.at(name)); }

  void print(std::int64_t bytes) const {
    for (const auto& [name, all] : seconds_) {
      fmt::print("{:<24} {:7.3f} s ({:.3f} to {:.3f})  {:5.2f} GB/s\n", name, median(name), all.front(),
                 all.back(), static_cast<double>(bytes) / median(name) / 1e9);
    }
  }

 private:
  std::map<std::string, std::vector<double>> seconds_;
};

void run(const fs::path& directory, int layers, int rounds) {
  const fs::path checkpoint = directory / "checkpoint";
  const fs::path trial = directory / "trial";
  const tools::Workload model = gpt2(layers);
  fp8opt::FP8Optimizer optimizer(model.parameters(), {});
  optimizer.step();
  const double peak_before = peak_mib();
  optimizer.save(checkpoint);
  optimizer.load(checkpoint);
  const std::int64_t bytes = bytes_in(checkpoint);
  fmt::print("{} parameters in {} bytes; a save and a load raised peak memory by {:.1f} MiB\n",
             model.elements(), bytes, peak_mib() - peak_before);

  Timings timings;
  const auto time_writer = [&](const std::string& name, const std::function<void()>& work) {
    timings.time(name, work);
    optimizer.wait_for_save();
    fs::remove_all(trial);
    sync();
  };
  for (int round = 0; round < rounds; ++round) {
    time_writer("plain write and fsync", [&] { write_plain(trial, bytes); });
    time_writer("save", [&] { optimizer.save(trial); });
    time_writer("save, background: pause", [&] { optimizer.save(trial, {.background = true}); });
    drop_from_cache(checkpoint);
    timings.time("load from disk", [&] { optimizer.load(checkpoint); });
    timings.time("load from cache", [&] { optimizer.load(checkpoint); });
  }
  timings.print(bytes);
  if (rounds > 0) {
    fmt::print("save runs at {:.0f}% of the plain write\n",
               100 * timings.median("plain write and fsync") / timings.median("save"));
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 2 || argc > 4 || argv[1][0] == '-' || !fs::create_directories(argv[1])) {
      fmt::print(stderr,
                 "Usage: checkpoint_bench NEW_DIRECTORY [LAYERS=12] [ROUNDS=7]\nIt leaves "
                 "NEW_DIRECTORY/checkpoint.\n");
      return 2;
    }
    run(argv[1], argc > 2 ? std::stoi(argv[2]) : 12, argc > 3 ? std::stoi(argv[3]) : 7);
  } catch (const std::exception& error) {
    fmt::print(stderr, "checkpoint_bench: {}\n", error.what());
    return 2;
  }
}
