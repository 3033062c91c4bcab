// The index: the part of a manifest that grows with the model, the ranks and the run.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

// Finishes the file.
void write_index(const Manifest& manifest, OutputFile& file);

// Fills in that part. Throws CheckpointError if the file is malformed.
void read_index(std::shared_ptr<const InputFile> file, const std::string& path, Manifest& manifest);

}  // namespace fp8opt::detail
