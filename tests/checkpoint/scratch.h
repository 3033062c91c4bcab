#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>

namespace fp8opt::test {

// A temporary directory, removed with all that it holds.
class Scratch {
 public:
  Scratch() : root_(std::filesystem::temp_directory_path() / "fp8opt-XXXXXX") {
    if (mkdtemp(root_.data()) == nullptr) throw std::runtime_error("cannot create " + root_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  std::string operator/(const std::string& name) const { return root_ + "/" + name; }

 private:
  std::string root_;
};

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::set<std::string> names_in(const std::string& directory) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(directory))
    names.insert(entry.path().filename());
  return names;
}

// Damages the first byte of data in a checkpoint's first data file.
inline void corrupt_data(const std::string& checkpoint) {
  const std::set<std::string> names = names_in(checkpoint);
  const auto is_data = [](const std::string& name) { return name.ends_with("rank00000.safetensors"); };
  const std::string path = checkpoint + "/" + *std::ranges::find_if(names, is_data);
  std::string bytes = read_file(path);
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), sizeof header_bytes);
  bytes.at(sizeof header_bytes + header_bytes) ^= 1;
  write_file(path, bytes);
}

}  // namespace fp8opt::test
