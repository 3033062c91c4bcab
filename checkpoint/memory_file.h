#pragma once

#include <cstring>
#include <string>

#include "base/huge_pages.h"
#include "checkpoint/file_system.h"

namespace fp8opt::detail {

// A file in host memory: a message between ranks, or the copy that a background save writes out.
class MemoryFile final : public InputFile, public OutputFile {
 public:
  explicit MemoryFile(std::string bytes = {}) : bytes_(std::move(bytes)) {}

  std::int64_t size() const override { return std::ssize(bytes_); }
  void read(std::int64_t offset, void* data, std::size_t bytes) const override {
    bytes_.copy(static_cast<char*>(data), bytes, offset);
  }

  void reserve(std::int64_t bytes) override {
    bytes_.reserve(bytes);
    prefer_huge_pages(bytes_.data(), bytes_.capacity());
  }
  std::size_t write_some(const void* data, std::size_t bytes) override {
    bytes_.append(static_cast<const char*>(data), bytes);
    return bytes;
  }
  void finish() override {}

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

}  // namespace fp8opt::detail
