// The names that the library gives its files. It deletes nothing that is named otherwise.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fp8opt::detail {

inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::string_view kLockName = "fp8opt.lock";
// Ends the name of a file that is still being written.
inline constexpr std::string_view kPartSuffix = ".part";
// Names the empty file which says that a rank's data file is whole and durable.
inline constexpr std::string_view kDoneSuffix = ".done";

// A generation counts the saves to one directory, so that a save never touches the files of the last.
enum class SaveFile : std::uint8_t {
  begun,  // empty; ranks that see it share rank 0's directory
  index,
  manifest,   // until it is renamed
  committed,  // empty; stands in for that rename on a file system that has none
};
std::string save_file_name(std::int64_t generation, SaveFile file);
std::string data_file_name(std::int64_t generation, int rank);
// Of a name that those two give, with or without a suffix.
std::optional<std::int64_t> generation_of(std::string_view name);

// A checkpoint in a run directory, and the file beside it which says that the run has left its branch.
std::string step_directory_name(std::int64_t step);
std::string abandoned_name(std::int64_t step);
// Of either.
std::optional<std::int64_t> step_of(std::string_view name);

}  // namespace fp8opt::detail
