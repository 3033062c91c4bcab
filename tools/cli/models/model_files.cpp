#include "tools/cli/models/model_files.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/spelling.h"
#include "base/text.h"
#include "checkpoint/format/json_text.h"
#include "checkpoint/io/run_directory.h"
#include "tools/cli/models/json_file.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;

using FileNames = std::set<std::string>;

constexpr std::string_view kWeightsSuffix = ".safetensors";
constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

// A name like model-00001-of-00003.safetensors.
struct ShardName {
  std::string prefix;  // "model-"
  std::string suffix;  // "-of-00003.safetensors"
  std::size_t digits;
  std::int64_t number;
  std::int64_t count;

  std::string with_number(std::int64_t other) const {
    return fmt::format("{}{:0{}}{}", prefix, other, digits, suffix);
  }
};

std::optional<ShardName> as_shard_name(const std::string& name) {
  constexpr std::string_view kOf = "-of-";
  constexpr const char* kDigits = "0123456789";
  const std::size_t of = name.rfind(kOf);
  if (of == std::string::npos || of == 0) return std::nullopt;
  const std::size_t start = name.find_last_not_of(kDigits, of - 1) + 1;
  const std::string rest = name.substr(of + kOf.size());
  const auto number = detail::parse_count(name.substr(start, of - start));
  const auto count = detail::parse_count(rest.substr(0, rest.find_first_not_of(kDigits)));
  if (!number || !count || *number > *count) return std::nullopt;
  return ShardName{name.substr(0, start), name.substr(of), of - start, *number, *count};
}

// Without an index, only the names tell that a download is incomplete.
void require_every_shard(const std::string& folder, const FileNames& names) {
  std::map<std::pair<std::string, std::string>, std::map<std::int64_t, ShardName>> series;
  for (const std::string& name : names) {
    if (const auto shard = as_shard_name(name))
      series[{shard->prefix, shard->suffix}].emplace(shard->number, *shard);
  }
  for (const auto& [pattern, shards] : series) {
    const ShardName& first = shards.begin()->second;
    const std::int64_t start = first.number == 0 ? 0 : 1;  // some publishers count from zero
    for (std::int64_t i = 0; i < first.count; ++i) {
      if (shards.contains(start + i)) continue;
      fail<CheckpointError>("{} lacks the shard {}", quote(folder), quote(first.with_number(start + i)));
    }
  }
}

// The files that hold a folder's model, and the tensors that an index promises in them.
class Selection {
 public:
  struct Promise {
    std::string index;
    std::string shard;
  };

  Selection(detail::FileSystem& files, std::string folder) : files_(files), folder_(std::move(folder)) {
    FileNames indexes;
    for (const std::string& name : files_.list(folder_)) {
      if (name.starts_with("._")) continue;  // macOS keeps a file's attributes under such a name
      if (name.ends_with(kWeightsSuffix)) present_.insert(name);
      if (name.ends_with(kIndexSuffix)) indexes.insert(name);
    }
    if (add_as_transformers_does()) return;
    for (const std::string& index : indexes) {
      const std::string whole = index.substr(0, index.rfind(".index.json"));
      add(is_file(whole) ? whole : index);
    }
    if (chosen_.empty()) add_loose_files();
  }

  std::string path_of(const std::string& name) const { return detail::join_path(folder_, name); }
  const FileNames& present() const { return present_; }
  const FileNames& chosen() const { return chosen_; }
  const std::map<std::string, Promise>& promised() const { return promised_; }

 private:
  bool is_file(const std::string& name) const { return files_.kind(path_of(name)) == detail::PathKind::file; }

  // The name is judged as it is written, because the files of Hugging Face's cache are links that lead out.
  std::string listed_file(const std::string& lister, const std::string& name) const {
    const std::filesystem::path path(name);
    if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end() ||
        name.find('\0') != std::string::npos) {
      fail<CheckpointError>("{} lists {}, which is not a name inside its folder", quote(path_of(lister)),
                            detail::excerpt(name));
    }
    if (!is_file(name)) {
      fail<CheckpointError>("{} lists {}, which is not beside it in its folder", quote(path_of(lister)),
                            quote(name));
    }
    return path.lexically_normal().string();
  }

  void add_index(const std::string& name) {
    const std::string path = path_of(name);
    const detail::JsonDocument index = read_json_file(path);
    const auto shard_of = index->find("weight_map");
    if (shard_of == index->end() || !shard_of->is_object() || shard_of->empty())
      fail<CheckpointError>("{} is no index of shards: it has no tensors under 'weight_map'", quote(path));
    FileNames shards;
    for (const auto& [tensor, shard] : shard_of->items()) {
      if (!shard.is_string())
        fail<CheckpointError>("{} is no index of shards: it names no file for {}", quote(path),
                              quote(tensor));
      shards.insert(shard.get<std::string>());
      promised_[tensor] = {path, shard.get<std::string>()};
    }
    for (const std::string& shard : shards) chosen_.insert(listed_file(name, shard));
  }

  void add(const std::string& name) {
    if (name.ends_with(kIndexSuffix)) {
      add_index(name);
    } else {
      chosen_.insert(name);
    }
  }

  std::optional<std::string> named_by_config() const {
    if (!is_file("config.json")) return std::nullopt;
    detail::JsonDocument config;
    try {
      config = read_json_file(path_of("config.json"));
    } catch (const CheckpointError&) {
      return std::nullopt;  // the weights can be read without it
    }
    const auto name = config->find("transformers_weights");
    if (name == config->end() || !name->is_string()) return std::nullopt;
    return listed_file("config.json", name->get<std::string>());
  }

  bool add_as_transformers_does() {
    std::optional<std::string> name = named_by_config();
    for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
      if (!name && is_file(usual)) name = usual;
    }
    if (name) add(*name);
    return name.has_value();
  }

  void add_loose_files() {
    chosen_ = present_;
    std::erase_if(chosen_, [](const std::string& name) {
      return name.starts_with("consolidated") || name.starts_with("adapter_model");
    });
    if (chosen_.empty()) chosen_ = present_;
    require_every_shard(folder_, chosen_);
  }

  detail::FileSystem& files_;
  std::string folder_;
  FileNames present_;
  FileNames chosen_;
  std::map<std::string, Promise> promised_;
};

ModelFiles read_headers(detail::FileSystem& files, const std::vector<std::string>& paths) {
  ModelFiles model;
  model.paths = paths;
  std::map<const detail::SafetensorsReader*, std::string> path_of;
  for (const std::string& path : paths) {
    const auto file = std::make_shared<const detail::SafetensorsReader>(files, path);
    path_of[file.get()] = path;
    model.metadata.insert(file->metadata().begin(), file->metadata().end());
    for (const detail::SafetensorsEntry& entry : file->entries()) {
      const auto [earlier, is_new] = model.entries.try_emplace(entry.name, FileEntry{file, entry});
      if (is_new) continue;
      fail<CheckpointError>("{} repeats the tensor {} of {}", quote(path), quote(entry.name),
                            quote(path_of[earlier->second.file.get()]));
    }
  }
  return model;
}

ModelFiles open_folder(detail::FileSystem& files, const std::string& folder) {
  const Selection selection(files, folder);
  std::vector<std::string> paths;
  for (const std::string& name : selection.chosen()) paths.push_back(selection.path_of(name));
  ModelFiles model = read_headers(files, paths);
  for (const auto& [tensor, promise] : selection.promised()) {
    if (model.entries.contains(tensor)) continue;
    fail<CheckpointError>("{} puts the tensor {} in {}, but no shard has it", quote(promise.index),
                          quote(tensor), quote(promise.shard));
  }
  std::ranges::set_difference(selection.present(), selection.chosen(), std::back_inserter(model.ignored));
  return model;
}

}  // namespace

ModelFiles open_model_files(const std::string& path) {
  const auto files = detail::make_posix_file_system();
  if (files->is_directory(path))
    return detail::checkpoints_at(*files, path).empty() ? open_folder(*files, path) : ModelFiles{};
  ModelFiles model = read_headers(*files, {path});
  const std::optional<ShardName> shard = as_shard_name(std::filesystem::path(path).filename().string());
  model.is_one_shard = shard && shard->count > 1;
  return model;
}

}  // namespace fp8opt::cli
