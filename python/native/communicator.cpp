#include "python/native/communicator.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"

namespace fp8opt::python {
namespace {

std::vector<std::tuple<int, std::uintptr_t, std::size_t>> listed(const std::vector<Transfer>& transfers) {
  std::vector<std::tuple<int, std::uintptr_t, std::size_t>> list;
  list.reserve(transfers.size());
  for (const Transfer& transfer : transfers)
    list.emplace_back(transfer.peer, address_of(transfer.data), transfer.bytes);
  return list;
}

// A Python object that is called, and let go, without the GIL. After one failure the ranks are out of step,
// so every later call that shares `failure` fails too.
class Callee {
 public:
  Callee(nb::object object, std::string& failure) : object_(std::move(object)), failure_(failure) {}
  Callee(const Callee&) = delete;
  Callee& operator=(const Callee&) = delete;

  ~Callee() {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  template <class Result = void, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    check();
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object result = object_.attr(method)(arguments...);
      if constexpr (std::is_void_v<Result>) {
        return;
      } else {
        return nb::cast<Result>(result);
      }
    } catch (const nb::python_error& error) {
      failure_ = "torch.distributed failed: " + detail::printable(nb::repr(error.value()).c_str());
      if (!error.matches(PyExc_Exception)) throw;  // such as KeyboardInterrupt
    }
    throw CommunicationError(failure_);
  }

  void check() const {
    if (!failure_.empty()) throw CommunicationError(failure_);
  }

 private:
  nb::object object_;
  std::string& failure_;
};

class PythonChannel final : public Channel {
 public:
  PythonChannel(nb::object channel, std::string& failure) : channel_(std::move(channel), failure) {}

  void start(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    channel_.call("start", listed(sends), listed(receives));
  }
  bool finish(bool wait) override { return channel_.call<bool>("finish", wait); }

 private:
  Callee channel_;
};

class PythonCommunicator final : public Communicator {
 public:
  PythonCommunicator(nb::object transport, Backend backend)
      : backend_(backend),
        rank_(nb::cast<int>(transport.attr("rank"))),
        size_(nb::cast<int>(transport.attr("size"))),
        transport_(std::move(transport), failure_) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Backend backend() const override { return backend_; }

  void sum(std::uint64_t* values, std::size_t count, void* /*stream*/) override {
    transport_.call("sum", address_of(values), count * sizeof *values);
  }
  void max(std::uint32_t* values, std::size_t count, void* /*stream*/) override {
    transport_.call("max", address_of(values), count * sizeof *values);
  }
  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                void* stream) override {
    if (sends.empty() && receives.empty()) return;
    transport_.call("exchange", listed(sends), listed(receives), address_of(stream));
  }
  void check() override { transport_.check(); }

  std::unique_ptr<Channel> open_channel() override {
    const nb::gil_scoped_acquire gil;
    auto channel = transport_.call<nb::object>("open_channel");
    return channel.is_none() ? nullptr : std::make_unique<PythonChannel>(std::move(channel), failure_);
  }

 private:
  Backend backend_;
  int rank_;
  int size_;
  std::string failure_;
  Callee transport_;
};

}  // namespace

std::shared_ptr<Communicator> communicator_over(nb::object transport, Backend backend) {
  return std::make_shared<PythonCommunicator>(std::move(transport), backend);
}

}  // namespace fp8opt::python
