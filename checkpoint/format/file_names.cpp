#include "checkpoint/format/file_names.h"

#include <fmt/format.h>

#include <array>
#include <charconv>

namespace fp8opt::detail {
namespace {

constexpr std::array kSaveFileEndings{"begun", "index.safetensors", "manifest.json", "committed"};

// Of the first digits after the first `marker`.
std::optional<std::int64_t> number_after(std::string_view name, std::string_view marker) {
  constexpr std::int64_t kLargest = std::int64_t{1} << 62;
  const std::size_t at = name.find(marker);
  if (at == std::string_view::npos) return std::nullopt;
  std::int64_t number = -1;
  std::from_chars(name.data() + at + marker.size(), name.data() + name.size(), number);
  return number >= 0 && number <= kLargest ? std::optional(number) : std::nullopt;
}

}  // namespace

std::string data_file_name(std::int64_t generation, int rank) {
  return fmt::format("fp8opt-{:06}-rank{:05}.safetensors", generation, rank);
}

std::string save_file_name(std::int64_t generation, SaveFile file) {
  return fmt::format("fp8opt-{:06}-{}", generation, kSaveFileEndings.at(static_cast<std::size_t>(file)));
}

std::optional<std::int64_t> generation_of(std::string_view name) {
  for (const std::string_view suffix : {kPartSuffix, kDoneSuffix}) {
    if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  }
  const std::optional<std::int64_t> generation = number_after(name, "fp8opt-");
  if (!generation) return std::nullopt;
  bool ours = name == data_file_name(*generation, static_cast<int>(number_after(name, "-rank").value_or(0)));
  for (std::size_t file = 0; !ours && file < kSaveFileEndings.size(); ++file) {
    ours = name == save_file_name(*generation, static_cast<SaveFile>(file));
  }
  return ours ? generation : std::nullopt;
}

std::string step_directory_name(std::int64_t step) { return fmt::format("step-{:08}", step); }

std::string abandoned_name(std::int64_t step) { return step_directory_name(step) + ".abandoned"; }

std::optional<std::int64_t> step_of(std::string_view name) {
  const std::optional<std::int64_t> step = number_after(name, "step-");
  return step && (name == step_directory_name(*step) || name == abandoned_name(*step)) ? step : std::nullopt;
}

}  // namespace fp8opt::detail
