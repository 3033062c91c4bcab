#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "comm/deadline.h"
#include "comm/membership.h"
#include "fp8opt/mpi.h"

namespace fp8opt {
namespace {

using detail::Seconds;

// MPI counts in ints, so longer messages go in parts.
constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 30;
constexpr std::size_t kMaxReduceBytes = std::size_t{16} << 20;
constexpr int kEveryone = -1;

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm comm, Seconds deadline) : deadline_(deadline) {
    require(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
    require(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
    require(MPI_Comm_idup(comm, &lent_->comm, request_for(kEveryone)), "MPI_Comm_idup");
    finish("the creation of a communicator");
    require(MPI_Comm_set_errhandler(lent_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  ~MpiCommunicator() override {
    if (process_.is_current() && failure_.empty() && mpi_is_running()) MPI_Comm_free(&lent_->comm);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void sum(std::uint64_t* values, std::size_t count, void* /*stream*/) override {
    all_reduce(values, count, MPI_UINT64_T, MPI_SUM);
  }
  void max(std::uint32_t* values, std::size_t count, void* /*stream*/) override {
    all_reduce(values, count, MPI_UINT32_T, MPI_MAX);
  }

  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                void* /*stream*/) override {
    begin();
    for (const Transfer& transfer : receives) post(transfer, MPI_Irecv, "MPI_Irecv");
    receive_count_ = requests_.size();
    for (const Transfer& transfer : sends) post(transfer, MPI_Isend, "MPI_Isend");
    finish("an exchange");
  }

  void check() override {
    if (!failure_.empty()) throw CommunicationError(failure_);
  }

 private:
  // A collective cannot be cancelled, so it works on this memory, which stays with MPI after a failure.
  struct Lent {
    MPI_Comm comm = MPI_COMM_NULL;
    std::vector<std::byte> values;
  };

  template <class T>
  void all_reduce(T* values, std::size_t count, MPI_Datatype type, MPI_Op op) {
    constexpr std::size_t kPart = kMaxReduceBytes / sizeof(T);
    for (std::size_t done = 0; done < count; done += kPart) {
      begin();
      const std::size_t part = std::min(kPart, count - done);
      lent_->values.resize(part * sizeof(T));
      std::memcpy(lent_->values.data(), values + done, part * sizeof(T));
      require(MPI_Iallreduce(MPI_IN_PLACE, lent_->values.data(), static_cast<int>(part), type, op,
                             lent_->comm, request_for(kEveryone)),
              "MPI_Iallreduce");
      finish("an all-reduce");
      std::memcpy(values + done, lent_->values.data(), part * sizeof(T));
    }
  }

  template <class Start>
  void post(const Transfer& transfer, Start start, const char* call) {
    for (std::size_t done = 0; done < transfer.bytes; done += kMaxMessageBytes) {
      const auto part = static_cast<int>(std::min(kMaxMessageBytes, transfer.bytes - done));
      std::byte* data = static_cast<std::byte*>(transfer.data) + done;
      require(start(data, part, MPI_BYTE, transfer.peer, 0, lent_->comm, request_for(transfer.peer)), call);
    }
  }

  void begin() {
    detail::require_same_process(process_);
    check();
    if (!mpi_is_running()) throw CommunicationError("the communicator was used after MPI_Finalize");
    requests_.clear();
    peers_.clear();
    receive_count_ = 0;
  }

  MPI_Request* request_for(int peer) {
    peers_.push_back(peer);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  void finish(const char* operation) {
    std::size_t next = 0;
    const auto all_complete = [&] {
      for (; next < requests_.size(); ++next) {
        int complete = 0;
        require(MPI_Test(&requests_[next], &complete, MPI_STATUS_IGNORE), operation);
        if (complete == 0) return false;
      }
      return true;
    };
    if (detail::poll_until(deadline_, all_complete)) return;
    const std::string peer = peers_[next] == kEveryone ? "a peer" : fmt::format("rank {}", peers_[next]);
    give_up(fmt::format("rank {} of {} waited {} s for {} in {}; it is dead, stalled or in another call",
                        rank_, size_, deadline_.count(), peer, operation));
  }

  void require(int code, const char* operation) {
    if (code == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    text.resize(length);
    give_up(fmt::format("{} failed on rank {} of {}: {}", operation, rank_, size_, text));
  }

  [[noreturn]] void give_up(std::string reason) {
    for (std::size_t index = 0; index < receive_count_; ++index) {
      if (requests_[index] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[index]);
    }
    [[maybe_unused]] const Lent* left_to_mpi = lent_.release();
    failure_ = std::move(reason);
    throw CommunicationError(failure_);
  }

  Seconds deadline_;
  int rank_ = 0;
  int size_ = 1;
  detail::Process process_;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  std::vector<MPI_Request> requests_;  // of the call in progress, receives first
  std::vector<int> peers_;
  std::size_t receive_count_ = 0;
  std::string failure_;
};

}  // namespace

std::shared_ptr<Communicator> mpi_communicator(MPI_Comm comm, std::chrono::duration<double> deadline) {
  if (!mpi_is_running()) throw ArgumentError("call mpi_communicator between MPI_Init and MPI_Finalize");
  if (comm == MPI_COMM_NULL) throw ArgumentError("mpi_communicator was given MPI_COMM_NULL");
  return std::make_shared<MpiCommunicator>(comm, detail::checked_deadline(deadline));
}

}  // namespace fp8opt
