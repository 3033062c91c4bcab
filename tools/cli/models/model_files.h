// Chooses and opens the safetensors files of a model. Only their headers are read.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/format/safetensors.h"

namespace fp8opt::cli {

struct FileEntry {
  std::shared_ptr<const detail::SafetensorsReader> file;
  detail::SafetensorsEntry entry;

  void read(std::int64_t offset, void* data, std::size_t bytes) const {
    file->read(entry, offset, data, bytes);
  }
};

struct ModelFiles {
  std::vector<std::string> paths;            // none for a checkpoint, a run, or a folder without safetensors
  std::map<std::string, FileEntry> entries;  // of all of them, by name
  detail::SafetensorsMetadata metadata;      // the first file that has a key gives its value
  std::vector<std::string> ignored;          // the names of the folder's other safetensors files
  bool is_one_shard = false;                 // the path was a file like model-00001-of-00003.safetensors
};

// A file stands for itself. Of a folder it takes the first that there is of these, the first three as
// transformers does:
//   - the file or the index that config.json names as "transformers_weights";
//   - model.safetensors;
//   - the shards of model.safetensors.index.json;
//   - the shards of the other indexes;
//   - every safetensors file, but adapters and consolidated copies only if there is nothing else.
// A missing shard or tensor, and a tensor in two files, is a CheckpointError.
ModelFiles open_model_files(const std::string& path);

}  // namespace fp8opt::cli
