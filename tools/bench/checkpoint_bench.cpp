// Times save beside a plain write and fsync of as many bytes, and load from the page cache and from the disk.
// The model is GPT-2 with E4M3 matrices and fp8 state; 12 layers make 124M parameters, and 136 a billion.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <system_error>

#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/fp8opt.h"

namespace {

namespace fs = std::filesystem;
using fp8opt::DType;

// Random bf16 values, of magnitudes from 2^-9 to 2^-5.
// 0x3B00 is 2^-9, and the mask keeps a sign, two bits of exponent and the seven of the mantissa.
std::vector<std::uint16_t> random_values(std::int64_t count) {
  std::vector<std::uint16_t> values(count);
  for (std::int64_t index = 0; index < count; ++index)
    values[index] = 0x3B00 + (fp8opt::detail::mix64(index) & 0x81FF);
  return values;
}

class Gpt2 {
 public:
  explicit Gpt2(int layers) {
    add("wte", {kVocabulary, kWidth});
    add("wpe", {1024, kWidth});
    for (int layer = 0; layer < layers; ++layer) {
      const std::string prefix = fmt::format("h.{}.", layer);
      add_layer(prefix + "ln_1", {kWidth});
      add_layer(prefix + "attn.c_attn", {3 * kWidth, kWidth});
      add_layer(prefix + "attn.c_proj", {kWidth, kWidth});
      add_layer(prefix + "ln_2", {kWidth});
      add_layer(prefix + "mlp.c_fc", {4 * kWidth, kWidth});
      add_layer(prefix + "mlp.c_proj", {kWidth, 4 * kWidth});
    }
    add_layer("ln_f", {kWidth});
  }

  std::vector<fp8opt::Parameter> parameters;
  std::int64_t size = 0;

 private:
  static constexpr std::int64_t kWidth = 768;
  static constexpr std::int64_t kVocabulary = 50257;

  void add_layer(const std::string& name, const std::vector<std::int64_t>& shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape[0]});
  }

  void add(const std::string& name, const std::vector<std::int64_t>& shape) {
    const std::int64_t count = fp8opt::detail::element_count(shape, name);
    const DType dtype = shape.size() == 2 ? DType::e4m3 : DType::f32;
    void* weight = weights_.emplace_back(fp8opt::detail::code_bytes(dtype, count)).data();
    const void* grad = grads_.emplace_back(values_.begin() + 1, values_.begin() + 1 + count).data();
    parameters.push_back(
        {.name = name,
         .shape = shape,
         .weight = {weight, dtype, dtype == DType::e4m3 ? &scales_.emplace_back(1) : nullptr},
         .grad = {grad, DType::bf16},
         .initial = {values_.data(), DType::bf16}});
    size += count;
  }

  std::vector<std::uint16_t> values_ = random_values(kVocabulary * kWidth + 1);
  std::deque<std::vector<std::uint8_t>> weights_;
  std::deque<std::vector<std::uint16_t>> grads_;
  std::deque<float> scales_;
};

template <class Result>
Result checked(Result result, const fs::path& path) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), path);
  return result;
}

// From one small buffer that stays in the cache, which is the fastest that a plain writer can be.
void write_plain(const fs::path& path, std::int64_t bytes) {
  const std::vector<std::uint16_t> buffer = random_values(1 << 19);
  const int file = checked(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666), path);
  while (bytes > 0)
    bytes -= checked(write(file, buffer.data(), std::min(bytes, 2 * std::ssize(buffer))), path);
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

double peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

class Timings {
 public:
  void time(const std::string& name, const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    std::vector<double>& all = seconds_[name];
    all.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    std::ranges::sort(all);
  }

  double median(const std::string& name) const { return seconds_.at(name)[seconds_.at(name).size() / 2]; }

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
  const Gpt2 model(layers);
  fp8opt::FP8Optimizer optimizer(model.parameters, {});
  optimizer.step();
  const double peak_before = peak_mib();
  optimizer.save(checkpoint);
  optimizer.load(checkpoint);
  const std::int64_t bytes = bytes_in(checkpoint);
  fmt::print("{} parameters in {} bytes; a save and a load raised peak memory by {:.1f} MiB\n", model.size,
             bytes, peak_mib() - peak_before);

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
                 "Usage: checkpoint_bench NEW_DIRECTORY [LAYERS=12] [ROUNDS=7]\n"
                 "It leaves NEW_DIRECTORY/checkpoint.\n");
      return 2;
    }
    run(argv[1], argc > 2 ? std::stoi(argv[2]) : 12, argc > 3 ? std::stoi(argv[3]) : 7);
  } catch (const std::exception& error) {
    fmt::print(stderr, "checkpoint_bench: {}\n", error.what());
    return 2;
  }
}
