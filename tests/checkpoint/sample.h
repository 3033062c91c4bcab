// A small checkpoint whose every value is its step, written without an optimizer.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/io/data_writer.h"
#include "checkpoint/io/run_directory.h"
#include "checkpoint/reshard/transfer.h"
#include "fp8opt/error.h"

namespace fp8opt::test {

inline detail::Manifest sample_manifest(std::int64_t step, std::int64_t size = 200) {
  detail::Manifest manifest{.groups = {{.optimizer = "sgd", .slots = {{"m", SlotKind::momentum}}}}};
  manifest.counts.applied = step;
  manifest.ranks.resize(1);
  const detail::Piece piece{
      detail::CutPool().share({{size}, {}, {0, size}, {{DType::f32}, {DType::f16, Scaling::flat_128}}})};
  manifest.tensors.push_back({.name = "w", .shape = {size}, .pieces = {piece}});
  return manifest;
}

inline void save_sample(const std::shared_ptr<detail::FileSystem>& files,
                        const detail::Destination& destination, std::int64_t size = 200) {
  detail::Manifest manifest = sample_manifest(destination.step, size);
  const std::string note = std::to_string(destination.step);
  manifest.user_data = detail::blob_for(note);
  const std::vector<float> values(size, static_cast<float>(destination.step));
  write_checkpoint(files, destination, manifest, [&](detail::DataWriter& writer) {
    writer.write(manifest.user_data, note);
    detail::Piece& piece = manifest.tensors[0].pieces[0];
    for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
      detail::HostChunk chunk;
      chunk.reset(piece.cut->layout(piece.cut->arrays[role]), piece.cut->range);
      chunk.encode(values.data());
      writer.write(piece, role, chunk);
    }
  });
}

inline detail::Manifest read_manifest(const std::string& directory) {
  return detail::CheckpointReader(detail::make_posix_file_system(), directory).manifest();
}

inline constexpr std::int64_t kNoSample = 0;
inline constexpr std::int64_t kDamagedSample = -1;

// The step of the newest checkpoint at the path, which has to be whole.
inline std::int64_t sample_step(const std::shared_ptr<detail::FileSystem>& files, const std::string& path) {
  const std::vector<std::string> found = checkpoints_at(*files, path);
  if (found.empty()) return kNoSample;
  try {
    const detail::CheckpointReader reader(files, found.front());
    const detail::Manifest& manifest = reader.manifest();
    reader.verify_all(1);
    std::vector<float> values(manifest.tensors[0].size());
    read_floats(reader, manifest.tensors[0], 1, {{}, {0, std::ssize(values)}}, values.data());
    const bool one_step =
        std::ranges::count(values, static_cast<float>(manifest.step())) == std::ssize(values) &&
        reader.read_bytes(manifest.user_data) == std::to_string(manifest.step());
    return one_step ? manifest.step() : kDamagedSample;
  } catch (const CheckpointError&) {
    return kDamagedSample;
  }
}

}  // namespace fp8opt::test
