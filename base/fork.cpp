#include "base/fork.h"

#include <sys/syscall.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace fp8opt::detail {
namespace {

// The ninth field of /proc/self/stat has the kernel's flags. The second is a name, which may hold anything.
bool kernel_reports_a_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (file == nullptr) return false;
  std::array<char, 256> text{};
  const std::size_t length = std::fread(text.data(), 1, text.size() - 1, file);
  std::fclose(file);
  const char* field = length == 0 ? nullptr : std::strrchr(text.data(), ')');
  for (int number = 2; number < 9 && field != nullptr; ++number) field = std::strchr(field + 1, ' ');
  return field != nullptr && (std::strtoul(field, nullptr, 10) & kForkedWithoutExec) != 0;
}

// A child may load the library after the fork, as Python does on an import.
const bool kLoadedByAChild = kernel_reports_a_fork();
const Process kLoader;

}  // namespace

bool is_forked_child() { return kLoadedByAChild || !kLoader.is_current(); }

bool is_forked_thread() { return is_forked_child() && syscall(SYS_gettid) == getpid(); }

}  // namespace fp8opt::detail
