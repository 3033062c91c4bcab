#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "base/huge_pages.h"
#include "base/text.h"
#include "fp8opt/detail/tensor/scales.h"
#include "tensor/cpu/caster.h"
#include "tensor/cpu/processor.h"
#include "tensor/cpu/tasks.h"
#include "tensor/device.h"
#include "tensor/written_weight.h"

namespace fp8opt::detail {
namespace {

constexpr std::size_t kAlignment = 256;

void* map_pages(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  prefer_huge_pages(memory, bytes);
  return memory;
}

void* allocate_zeroed(std::size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, kAlignment, bytes) == 0 ? std::memset(memory, 0, bytes) : nullptr;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Context& context) : processor_(context), caster_(processor_.instruction_set()) {}

  bool is_host() const override { return true; }

  void* allocate(std::size_t bytes, std::string_view purpose, Memory /*where*/) override {
    void* memory = bytes >= kHugePage ? map_pages(bytes) : allocate_zeroed(bytes);
    if (memory == nullptr) {
      fail<DeviceError>("out of host memory: {} needed for {}", bytes_text(static_cast<double>(bytes)),
                        purpose);
    }
    return memory;
  }

  void release(void* memory, std::size_t bytes, Memory /*where*/) noexcept override {
    if (bytes >= kHugePage) {
      munmap(memory, bytes);
    } else {
      std::free(memory);
    }
  }

  void check_pointer(const void* /*pointer*/, std::string_view /*what*/) override {}

  void upload(void* destination, const void* host, std::size_t bytes) override {
    copy(destination, host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override { copy(host, source, bytes); }

  void copy(void* destination, const void* source, std::size_t bytes) override {
    if (bytes != 0) std::memcpy(destination, source, bytes);
  }

  void zero(void* memory, std::size_t bytes) override {
    if (bytes != 0) std::memset(memory, 0, bytes);
  }

  void wait() override {}
  bool can_wait() const override { return true; }

  void amax(const TensorRef& source, Range range, std::uint32_t* amax_bits) override {
    for_each_task(range, kStateBlock,
                  [&](Range task) { raise_atomically(*amax_bits, caster_.amax_bits(source, task)); });
  }

  void arranged_amax(const TensorRef& source, Arrangement arrangement, std::uint32_t* amax_bits) override {
    for_each_task(source.all(), panel_granule(source, arrangement), [&](Range task) {
      raise_atomically(*amax_bits, caster_.arranged_amax_bits(source, task, arrangement));
    });
  }

  void run(const ScaleTask& task) override {
    const IeeeMode ieee;
    run_scale_task(task);
  }

  void cast(const TensorRef& source, const TensorRef& destination, Range range,
            const CastSettings& settings) override {
    const Arrangement arrangement = settings.arrangement;
    const std::int64_t granule =
        arrangement.any() ? panel_granule(source, arrangement) : granule_of(destination);
    for_each_task(range, granule, [&](Range task) { caster_.cast(source, destination, task, settings); });
  }

  void follow_weight(const TensorRef& weight, const TensorRef& master, Range range) override {
    for_each_task(range, kStateBlock, [&](Range task) {
      for_each_tile(task, [&](TileSpan span) {
        if (rounds_to(master, weight, span)) return;
        for (int i = 0; i < span.count; ++i) follow_element(weight, master, span.begin + i);
      });
    });
  }

 private:
  template <class Body>
  void for_each_task(Range range, std::int64_t granule, const Body& body) const {
    const Tasks tasks(range, granule);
    processor_.for_each(tasks.count(), [&](std::int64_t task, int /*thread*/) { body(tasks[task]); });
  }

  // Most tiles of a written weight are as they were, which vectors find out much sooner.
  bool rounds_to(const TensorRef& master, const TensorRef& weight, TileSpan span) const {
    alignas(64) float values[kTile];
    alignas(64) std::uint16_t codes[kTile];
    alignas(64) std::uint16_t remainder[kTile];
    const TensorRef rounded{.data = codes,
                            .remainder = remainder,
                            .first = span.begin,
                            .dtype = weight.dtype,
                            .kept = is_among(master.kept, kSplitStorages) ? master.kept : Storage::none};
    caster_.load(master, span, 1, values);
    caster_.tiles().store(rounded, span, {}, values);
    return std::memcmp(codes, weight.codes_at(span.begin), span.count * sizeof codes[0]) == 0;
  }

  Processor processor_;
  Caster caster_;
};

}  // namespace

std::shared_ptr<Device> make_cpu_device(const Context& context) {
  return std::make_shared<CpuDevice>(context);
}

}  // namespace fp8opt::detail
