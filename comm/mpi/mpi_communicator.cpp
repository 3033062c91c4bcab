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
constexpr int kLargestTag = 32767;  // that every MPI has

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

// Those of one call, receives first.
struct Requests {
  std::vector<MPI_Request> all;
  std::vector<int> peers;
  std::size_t receive_count = 0;
  std::size_t next = 0;  // those before it are complete

  void clear() {
    all.clear();
    peers.clear();
    receive_count = next = 0;
  }

  MPI_Request* add(int peer) {
    peers.push_back(peer);
    return &all.emplace_back(MPI_REQUEST_NULL);
  }

  void cancel_receives() {
    for (std::size_t index = 0; index < receive_count; ++index) {
      if (all[index] != MPI_REQUEST_NULL) MPI_Cancel(&all[index]);
    }
  }
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm comm, Seconds deadline) : deadline_(deadline) {
    require(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
    require(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
    require(MPI_Comm_idup(comm, &lent_->comm, requests_.add(kEveryone)), "MPI_Comm_idup");
    finish(requests_, "the creation of a communicator");
    require(MPI_Comm_set_errhandler(lent_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  ~MpiCommunicator() override {
    if (is_usable()) MPI_Comm_free(&lent_->comm);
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
    start_exchange(sends, receives, 0, requests_);
    finish(requests_, "an exchange");
  }

  void check() override {
    if (!failure_.empty()) throw CommunicationError(failure_);
  }

  std::unique_ptr<Channel> open_channel() override {
    last_tag_ = last_tag_ % kLargestTag + 1;
    return std::make_unique<TaggedChannel>(*this, last_tag_);
  }

 private:
  class TaggedChannel final : public Channel {
   public:
    TaggedChannel(MpiCommunicator& owner, int tag) : owner_(owner), tag_(tag) {}
    TaggedChannel(const TaggedChannel&) = delete;
    TaggedChannel& operator=(const TaggedChannel&) = delete;

    // Peers may still finish their part, so what is under way is left to MPI.
    ~TaggedChannel() override {
      if (!owner_.is_usable()) return;
      for (MPI_Request& request : requests_.all) {
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
      }
    }

    void start(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
      owner_.start_exchange(sends, receives, tag_, requests_);
    }

    bool finish(bool wait) override {
      constexpr const char* kOperation = "an exchange of held gradients";
      owner_.require_usable();
      if (wait) owner_.finish(requests_, kOperation);
      return owner_.are_complete(requests_, kOperation);
    }

   private:
    MpiCommunicator& owner_;
    int tag_;
    Requests requests_;
  };

  // A collective cannot be cancelled, so it works on this memory, which stays with MPI after a failure.
  struct Lent {
    MPI_Comm comm = MPI_COMM_NULL;
    std::vector<std::byte> values;
  };

  template <class T>
  void all_reduce(T* values, std::size_t count, MPI_Datatype type, MPI_Op op) {
    constexpr std::size_t kPart = kMaxReduceBytes / sizeof(T);
    for (std::size_t done = 0; done < count; done += kPart) {
      require_usable();
      requests_.clear();
      const std::size_t part = std::min(kPart, count - done);
      lent_->values.resize(part * sizeof(T));
      std::memcpy(lent_->values.data(), values + done, part * sizeof(T));
      require(MPI_Iallreduce(MPI_IN_PLACE, lent_->values.data(), static_cast<int>(part), type, op,
                             lent_->comm, requests_.add(kEveryone)),
              "MPI_Iallreduce");
      finish(requests_, "an all-reduce");
      std::memcpy(values + done, lent_->values.data(), part * sizeof(T));
    }
  }

  void start_exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives, int tag,
                      Requests& requests) {
    require_usable();
    requests.clear();
    const auto post = [&](const Transfer& transfer, auto start, const char* call) {
      for (std::size_t done = 0; done < transfer.bytes; done += kMaxMessageBytes) {
        const auto part = static_cast<int>(std::min(kMaxMessageBytes, transfer.bytes - done));
        std::byte* data = static_cast<std::byte*>(transfer.data) + done;
        require(start(data, part, MPI_BYTE, transfer.peer, tag, lent_->comm, requests.add(transfer.peer)),
                call, &requests);
      }
    };
    for (const Transfer& transfer : receives) post(transfer, MPI_Irecv, "MPI_Irecv");
    requests.receive_count = requests.all.size();
    for (const Transfer& transfer : sends) post(transfer, MPI_Isend, "MPI_Isend");
  }

  bool is_usable() const { return process_.is_current() && failure_.empty() && mpi_is_running(); }

  void require_usable() {
    detail::require_same_process(process_);
    check();
    if (!mpi_is_running()) throw CommunicationError("the communicator was used after MPI_Finalize");
  }

  bool are_complete(Requests& requests, const char* operation) {
    for (; requests.next < requests.all.size(); ++requests.next) {
      int complete = 0;
      require(MPI_Test(&requests.all[requests.next], &complete, MPI_STATUS_IGNORE), operation, &requests);
      if (complete == 0) return false;
    }
    return true;
  }

  void finish(Requests& requests, const char* operation) {
    if (detail::poll_until(deadline_, [&] { return are_complete(requests, operation); })) return;
    const int late = requests.peers[requests.next];
    requests.cancel_receives();
    give_up(fmt::format("rank {} of {} waited {} s for {} in {}; it is dead, stalled or in another call",
                        rank_, size_, deadline_.count(),
                        late == kEveryone ? "a peer" : fmt::format("rank {}", late), operation));
  }

  void require(int code, const char* operation, Requests* pending = nullptr) {
    if (code == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    text.resize(length);
    if (pending != nullptr) pending->cancel_receives();
    give_up(fmt::format("{} failed on rank {} of {}: {}", operation, rank_, size_, text));
  }

  [[noreturn]] void give_up(std::string reason) {
    [[maybe_unused]] const Lent* left_to_mpi = lent_.release();
    failure_ = std::move(reason);
    throw CommunicationError(failure_);
  }

  Seconds deadline_;
  int rank_ = 0;
  int size_ = 1;
  int last_tag_ = 0;
  detail::Process process_;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  Requests requests_;  // of the call in progress
  std::string failure_;
};

}  // namespace

std::shared_ptr<Communicator> mpi_communicator(MPI_Comm comm, std::chrono::duration<double> deadline) {
  if (!mpi_is_running()) throw ArgumentError("call mpi_communicator between MPI_Init and MPI_Finalize");
  if (comm == MPI_COMM_NULL) throw ArgumentError("mpi_communicator was given MPI_COMM_NULL");
  return std::make_shared<MpiCommunicator>(comm, detail::checked_deadline(deadline));
}

}  // namespace fp8opt
