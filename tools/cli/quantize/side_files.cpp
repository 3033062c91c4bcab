#include "tools/cli/quantize/side_files.h"

#include <algorithm>
#include <filesystem>

#include "base/spelling.h"
#include "checkpoint/file_system.h"
#include "tools/cli/quantize/model_config.h"

namespace fp8opt::cli {
namespace {

bool describes_old_weights(const std::string& name) {
  static const detail::Words endings = detail::split(
      ".safetensors .bin .pt .pth .ckpt .h5 .keras .msgpack .onnx .onnx_data .onnx.data .ot .tflite .gguf "
      ".mlmodel .pb .nemo .index.json .part hf_quant_config.json quantize_config.json recipe.yaml "
      "adapter_config.json",
      " ");
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

SideFiles sort_out(detail::FileSystem& files, const std::string& folder) {
  SideFiles found;
  std::vector<std::string> names = files.list(folder);
  std::ranges::sort(names);
  for (const std::string& name : names) {
    if (name.starts_with('.') || name == "__pycache__") continue;
    const std::string path = detail::join_path(folder, name);
    const detail::PathKind kind = files.kind(path);
    if (kind == detail::PathKind::directory) {
      const SideFiles inner = sort_out(files, path);
      if (inner.stale.empty()) {
        for (const std::string& file : inner.kept) found.kept.push_back(detail::join_path(name, file));
      } else {
        found.stale.push_back(name + "/");
      }
    } else if (kind == detail::PathKind::linked_directory || describes_old_weights(name)) {
      found.stale.push_back(name);
    } else if (kind == detail::PathKind::none || std::filesystem::is_regular_file(path)) {
      found.kept.push_back(name);  // a broken link is an error when it is copied
    }
  }
  return found;
}

}  // namespace

SideFiles side_files_in(const std::string& folder) {
  SideFiles found = sort_out(*detail::make_posix_file_system(), folder);
  std::erase(found.kept, kModelConfigName);
  return found;
}

bool is_usual_weights_file(const std::string& name) {
  return name == "model.safetensors" || name == "model.safetensors.index.json" ||
         (name.starts_with("model-") && name.find("-of-") != std::string::npos &&
          name.ends_with(".safetensors"));
}

}  // namespace fp8opt::cli
