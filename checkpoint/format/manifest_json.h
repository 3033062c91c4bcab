// The text of manifest.json.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

inline constexpr std::int64_t kManifestVersion = 2;
inline constexpr std::int64_t kMaxManifestBytes = std::int64_t{256} << 20;

// Sealed with its checksum.
std::string manifest_text(const Manifest& manifest);
// Whether text that starts like this is a manifest of any version, sound or not.
bool looks_like_manifest(std::string_view start);
bool claims_newer_version(std::string_view start);
// Whether it ends with its own checksum, as a manifest of any version does.
bool is_sealed(std::string_view text);
// Checks the signature, version, seal and types. Throws CheckpointError, starting with `what`. Only version
// 1, which has no index, gives the tensors too.
Manifest parse_manifest(std::string_view text, std::string_view what);

}  // namespace fp8opt::detail
