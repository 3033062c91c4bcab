#!/usr/bin/env bash
# Unpacks the host's objects, compiles the kernels that have been edited, and links the programs.
# Limit: 300 s
set -euo pipefail

# A kit that was copied over an older one must not run the older one's objects.
if ! cksum <"$KIT/host.tar.gz" | cmp -s - "$BUILD/host.sum"; then
  rm -rf "${BUILD:?}"/{host,bin}
  tar -C "$BUILD" --touch -xzf "$KIT/host.tar.gz"
  cksum <"$KIT/host.tar.gz" >"$BUILD/host.sum"
fi
cmake -S "$KIT" -B "$BUILD" -G Ninja --log-level=WARNING -DVARIANTS="${VARIANTS:-}" >/dev/null
cmake --build "$BUILD"
echo "$(find "$BUILD/bin" -type f | wc -l) programs are up to date"
