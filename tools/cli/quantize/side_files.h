// The files of a model's folder other than its weights, such as the tokenizer's.
#pragma once

#include <string>
#include <vector>

namespace fp8opt::cli {

// Names within the folder, sorted. Hidden files are in neither list, nor is config.json.
struct SideFiles {
  std::vector<std::string> kept;
  std::vector<std::string> stale;  // weights, what describes them, and folders that hold either
};

SideFiles side_files_in(const std::string& folder);

// The names that `save_pretrained` gives to safetensors weights and their index.
bool is_usual_weights_file(const std::string& name);

}  // namespace fp8opt::cli
