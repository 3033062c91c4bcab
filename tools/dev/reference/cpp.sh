#!/usr/bin/env bash
# Generates build-reference/cpp/ from the public headers. A comment that Doxygen cannot read is an error.
set -euo pipefail
cd "$(dirname "$0")/../../.."
rm -rf build-reference/cpp
mkdir -p build-reference
doxygen tools/dev/reference/Doxyfile
echo "Wrote build-reference/cpp/index.html"
