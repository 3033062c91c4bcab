#include "tools/cli/quantize/convert.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/io/atomic_file.h"
#include "tools/cli/models/json_file.h"
#include "tools/cli/quantize/atomic_folder.h"
#include "tools/cli/quantize/conversion_report.h"
#include "tools/cli/quantize/side_files.h"

namespace fp8opt::cli {
namespace {

using Shard = std::vector<const Conversion*>;
using WriteShard = std::function<WrittenFile(detail::OutputFile&, const Shard&)>;

std::vector<Shard> shards_of(const std::vector<Conversion>& conversions, bool as_in_input) {
  std::vector<Shard> shards(1);
  for (const Conversion& conversion : conversions) {
    const std::size_t shard = as_in_input ? conversion.tensor->shard : 0;
    shards.resize(std::max(shards.size(), shard + 1));
    shards[shard].push_back(&conversion);
  }
  return shards;
}

std::string shard_file_name(std::size_t index, std::size_t count) {
  return count == 1 ? "model.safetensors" : fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, count);
}

std::string index_text(const std::vector<WrittenFile>& files) {
  std::map<std::string, std::string> file_of;
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < files.size(); ++index) {
    for (const detail::SafetensorsEntry& entry : files[index].entries) {
      if (!file_of.try_emplace(entry.name, shard_file_name(index, files.size())).second)
        detail::fail("the tensor name {} is taken by two tensors of the output", detail::quote(entry.name));
      bytes += entry.bytes;
    }
  }
  return json_file_text({{"metadata", {{"total_size", bytes}}}, {"weight_map", file_of}});
}

// transformers would take such a file for the folder's weights, and read its codes by the old config.json.
void require_outside_input(const ConvertArguments& arguments) {
  const std::filesystem::path output = std::filesystem::absolute(arguments.output);
  std::error_code absent;
  if (!is_usual_weights_file(output.filename()) ||
      !std::filesystem::equivalent(output.parent_path(), arguments.input, absent))
    return;
  detail::fail("{} would take the place of the input's own weights; write to another folder",
               detail::quote(arguments.output));
}

WrittenFile write_one_file(const ConvertArguments& arguments, const Shard& all, const WriteShard& write) {
  detail::AtomicFile output(detail::make_posix_file_system(), arguments.output, arguments.force);
  WrittenFile written = write(output.file(), all);
  output.commit();
  return written;
}

std::vector<WrittenFile> write_folder(const ConvertArguments& arguments, const std::string& config,
                                      const SideFiles& side_files, const std::vector<Shard>& shards,
                                      const WriteShard& write) {
  const auto files = detail::make_posix_file_system();
  if (files->exists(arguments.output) && std::filesystem::equivalent(arguments.output, arguments.input))
    detail::fail("{} is the input, which is never replaced", detail::quote(arguments.output));
  const AtomicFolder::MayReplace is_rewritten = [&](const std::string& name) {
    return name == kModelConfigName || is_usual_weights_file(name) ||
           std::ranges::count(side_files.kept, name) != 0;
  };
  AtomicFolder output(arguments.output, arguments.force ? is_rewritten : nullptr);
  for (const std::string& name : side_files.kept) output.copy(detail::join_path(arguments.input, name), name);
  output.write(std::string(kModelConfigName), config);
  std::vector<WrittenFile> written;
  written.reserve(shards.size());
  for (const Shard& shard : shards)
    written.push_back(write(*output.create(shard_file_name(written.size(), shards.size())), shard));
  if (shards.size() > 1) output.write("model.safetensors.index.json", index_text(written));
  output.commit();
  return written;
}

}  // namespace

std::vector<Option> ConvertArguments::options_with(const std::vector<Option>& own) {
  std::vector<Option> options{
      {"IN", &input, "A model's folder, a safetensors file, a checkpoint or a run directory.", true},
      {"OUT", &output,
       "The folder to write, if IN is a folder with a config.json. Otherwise, or if the name ends in "
       ".safetensors, a single file. It appears only once it is complete.",
       true},
      {"--force", &force, "Replace OUT if it exists."},
      {"--unscaled", &unscaled,
       "Accept FP8 tensors in IN that have no scale, and take their values as they are. Use it for a model "
       "that was cast to FP8 without scaling."}};
  options.insert(options.end(), own.begin(), own.end());
  return options;
}

bool ConvertArguments::writes_folder(const Model& model) const {
  const detail::PathKind existing = detail::make_posix_file_system()->kind(output);
  const bool is_folder = output.ends_with('/') || existing >= detail::PathKind::directory;
  if (is_folder && !model.config) {
    detail::fail("{} is a folder, which needs an input folder with a config.json; name a .safetensors file",
                 detail::quote(output));
  }
  return is_folder ||
         (model.config && existing == detail::PathKind::none && !output.ends_with(".safetensors"));
}

void convert(const ConvertArguments& arguments, const Model& model,
             const std::vector<Conversion>& conversions, const nlohmann::json& quantization,
             detail::Device& cpu, Report& report) {
  std::int64_t elements = 0;
  for (const ModelTensor& tensor : model.tensors) elements += detail::element_count(tensor.shape, "a tensor");
  const Advance advance = show_progress("converting", elements);
  const WriteShard write = [&](detail::OutputFile& file, const Shard& shard) {
    return write_weights(file, shard, model.metadata, cpu, advance);
  };

  const bool is_folder = arguments.writes_folder(model);
  const std::vector<Shard> shards = shards_of(conversions, is_folder);
  SideFiles side_files;
  std::vector<WrittenFile> written;
  if (is_folder && model.config) {
    side_files = side_files_in(arguments.input);
    written = write_folder(arguments, model.config->text_with(quantization), side_files, shards, write);
  } else {
    require_outside_input(arguments);
    written.push_back(write_one_file(arguments, shards[0], write));
  }

  report.field("output", arguments.output);
  report_conversions(written, report);
  report.line();
  for (const std::string& notice : model.notices) report.notice(notice);
  std::erase_if(side_files.stale, is_usual_weights_file);
  if (!side_files.stale.empty())
    report.notice(
        fmt::format("not copied, as they go with the old weights: {}", fmt::join(side_files.stale, ", ")));
}

}  // namespace fp8opt::cli
