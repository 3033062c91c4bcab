// A model's buffers in a checkpoint. They may have any type and differ between ranks, so their bytes travel
// in rank_data. An empty frozen parameter stands for each, so that a load matches them before any change.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "fp8opt/detail/torch/records.h"
#include "fp8opt/detail/torch/tensors.h"

namespace fp8opt::detail {

class TorchBuffers {
 public:
  explicit TorchBuffers(const NamedTensors& named) {
    for (const auto& item : named) {
      const torch::Tensor& buffer = item.value();
      if (!buffer.defined()) continue;
      if (buffer.layout() != torch::kStrided) throw ArgumentError("buffer '" + item.key() + "' is sparse");
      buffers_["buffer " + item.key() + kind_of(buffer)] = buffer;
    }
  }

  void add_stand_ins(std::vector<Parameter>& parameters) const {
    for (const auto& [key, buffer] : buffers_) {
      Parameter& stand_in = parameters.emplace_back();
      stand_in.name = key;
      stand_in.shape = {0};
      stand_in.frozen = true;
    }
  }

  void require_unchanged() const {
    for (const auto& [key, buffer] : buffers_) {
      const std::string kind = kind_of(buffer);
      if (key.size() < kind.size() || key.compare(key.size() - kind.size(), kind.size(), kind) != 0) {
        throw ArgumentError(key + " has become" + kind + " since the optimizer was made");
      }
    }
  }

  // The mark, the caller's bytes, and each buffer's key and bytes.
  std::string pack(const std::string& rank_data) const {
    if (buffers_.empty()) return rank_data;
    std::vector<std::string> records{rank_data};
    for (const auto& [key, buffer] : buffers_) {
      const torch::Tensor host = buffer.cpu().contiguous();
      records.push_back(key);
      records.emplace_back(static_cast<const char*>(host.data_ptr()), host.nbytes());
    }
    return std::string(kMark) + join_records(records);
  }

  // Leaves the callers' own bytes. A rank takes its own buffers if it saved any, and else the lowest rank's.
  void unpack(std::vector<std::string>& rank_data, std::size_t own_rank) const {
    std::map<std::string, std::string> saved;
    for (std::size_t rank = 0; rank < rank_data.size(); ++rank) {
      if (rank_data[rank].compare(0, kMark.size(), kMark) != 0) continue;
      std::vector<std::string> records =
          split_records(std::string_view(rank_data[rank]).substr(kMark.size()));
      for (std::size_t i = 1; i + 1 < records.size(); i += 2) {
        if (rank == own_rank || saved.count(records[i]) == 0) saved[records[i]] = std::move(records[i + 1]);
      }
      rank_data[rank] = records.empty() ? "" : std::move(records[0]);
    }
    for (const auto& [key, buffer] : buffers_) {
      const auto found = saved.find(key);
      if (found == saved.end()) continue;  // a partial load has reported it
      std::string& bytes = found->second;
      if (bytes.size() != buffer.nbytes())
        throw CheckpointError(c10::str(key, " has ", bytes.size(), " bytes"));
      assign(buffer.detach(), torch::from_blob(bytes.data(), buffer.sizes(), buffer.scalar_type()));
    }
  }

 private:
  static std::string kind_of(const torch::Tensor& buffer) {
    return std::string(" ") + c10::toString(buffer.scalar_type()) + sizes_text(buffer);
  }

  // An expanded buffer, such as one of position ids, is written only where it has memory of its own.
  static void assign(torch::Tensor buffer, torch::Tensor values) {
    for (std::int64_t dimension = 0; dimension < buffer.dim(); ++dimension) {
      if (buffer.stride(dimension) != 0 || buffer.size(dimension) == 0) continue;
      buffer = buffer.narrow(dimension, 0, 1);
      values = values.narrow(dimension, 0, 1);
    }
    buffer.copy_(values);
  }

  static constexpr std::string_view kMark = "fp8opt torch buffers 1\n";

  std::map<std::string, torch::Tensor> buffers_;  // by name, type and shape
};

}  // namespace fp8opt::detail
