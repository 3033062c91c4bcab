#include "python/native/communicator.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"

namespace fp8opt::python {
namespace {

class PythonCommunicator final : public Communicator {
 public:
  PythonCommunicator(nb::object transport, Backend backend)
      : transport_(std::move(transport)),
        backend_(backend),
        rank_(nb::cast<int>(transport_.attr("rank"))),
        size_(nb::cast<int>(transport_.attr("size"))) {}
  PythonCommunicator(const PythonCommunicator&) = delete;
  PythonCommunicator& operator=(const PythonCommunicator&) = delete;

  ~PythonCommunicator() override {
    const nb::gil_scoped_acquire gil;
    transport_.reset();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Backend backend() const override { return backend_; }

  void sum(std::uint64_t* values, std::size_t count, void* /*stream*/) override {
    call("sum", address_of(values), count * sizeof *values);
  }
  void max(std::uint32_t* values, std::size_t count, void* /*stream*/) override {
    call("max", address_of(values), count * sizeof *values);
  }
  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                void* /*stream*/) override {
    if (!sends.empty() || !receives.empty()) call("exchange", listed(sends), listed(receives));
  }

 private:
  static std::vector<std::tuple<int, std::uintptr_t, std::size_t>> listed(
      const std::vector<Transfer>& transfers) {
    std::vector<std::tuple<int, std::uintptr_t, std::size_t>> list;
    list.reserve(transfers.size());
    for (const Transfer& transfer : transfers)
      list.emplace_back(transfer.peer, address_of(transfer.data), transfer.bytes);
    return list;
  }

  // After one failure the ranks are out of step, so every later call fails too.
  template <class... Arguments>
  void call(const char* method, const Arguments&... arguments) {
    check();
    const nb::gil_scoped_acquire gil;
    try {
      transport_.attr(method)(arguments...);
    } catch (const nb::python_error& error) {
      failure_ = "torch.distributed failed: " + detail::printable(nb::repr(error.value()).c_str());
      if (!error.matches(PyExc_Exception)) throw;  // such as KeyboardInterrupt
    }
    check();
  }

  void check() override {
    if (!failure_.empty()) throw CommunicationError(failure_);
  }

  nb::object transport_;
  Backend backend_;
  int rank_;
  int size_;
  std::string failure_;
};

}  // namespace

std::shared_ptr<Communicator> communicator_over(nb::object transport, Backend backend) {
  return std::make_shared<PythonCommunicator>(std::move(transport), backend);
}

}  // namespace fp8opt::python
