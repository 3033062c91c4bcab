#include "tensor/cpu/processor.h"

#include "base/text.h"
#include "tensor/cpu/targets.h"

#include <hwy/targets.h>

namespace fp8opt::detail {
namespace {

constexpr int kMaxThreads = 4096;

InstructionSet resolve(InstructionSet wanted) {
  if (!is_available(wanted)) {
    fail<DeviceError>(
        "this processor lacks the instruction set {}; leave instruction_set at 'best' to have one chosen",
        name_of(wanted));
  }
  if (wanted != InstructionSet::best) return wanted;
  for (const InstructionSet candidate :
       {InstructionSet::avx512, InstructionSet::avx2, InstructionSet::neon}) {
    if (is_available(candidate)) return candidate;
  }
  return InstructionSet::portable;
}

}  // namespace

bool is_available(InstructionSet instruction_set) {
  const std::int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  switch (instruction_set) {
    case InstructionSet::best:
    case InstructionSet::portable: return true;
    case InstructionSet::avx2: return (usable & HWY_AVX2) != 0;
    case InstructionSet::avx512: return (usable & HWY_AVX3) != 0;
    case InstructionSet::neon: return (usable & FP8OPT_NEON_TARGET) != 0;
  }
  return false;
}

std::string_view name_of(InstructionSet instruction_set) {
  return kInstructionSetNames.name(instruction_set);
}

Processor::Processor(const Context& context)
    : team_(context), instruction_set_(resolve(context.instruction_set)) {
  if (context.threads < 0 || context.threads > kMaxThreads) {
    fail("Context::threads is {}; it must be from 0 to {}", context.threads, kMaxThreads);
  }
}

}  // namespace fp8opt::detail
