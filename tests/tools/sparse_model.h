// Safetensors files of any size that take no room, for what reads only their headers.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "checkpoint/format/safetensors.h"
#include "tests/checkpoint/scratch.h"

namespace fp8opt::test {

inline void write_sparse_safetensors(const std::string& path,
                                     const std::vector<detail::SafetensorsEntry>& entries) {
  nlohmann::json header = nlohmann::json::object();
  std::int64_t end = 0;
  for (const detail::SafetensorsEntry& entry : entries) {
    const std::size_t digit = entry.dtype.find_first_of("123456789");
    std::int64_t bits = digit == std::string::npos ? 8 : std::stoi(entry.dtype.substr(digit));
    for (const std::int64_t size : entry.shape) bits *= size;
    header[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {end, end + bits / 8}}};
    end += bits / 8;
  }
  const std::string text = header.dump();
  const std::uint64_t length = text.size();
  write_file(path, std::string(reinterpret_cast<const char*>(&length), sizeof length) + text);
  std::filesystem::resize_file(path, sizeof length + length + end);
}

}  // namespace fp8opt::test
