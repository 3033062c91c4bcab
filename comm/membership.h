#pragma once

#include "fp8opt/detail/base/process.h"
#include "fp8opt/error.h"

namespace fp8opt::detail {

// A forked child shares its parent's connections, so the peers would take its messages for the parent's.
inline void require_same_process(const Process& rank) {
  if (rank.is_current()) return;
  throw CommunicationError("this process was forked from a rank, and cannot take that rank's part");
}

}  // namespace fp8opt::detail
