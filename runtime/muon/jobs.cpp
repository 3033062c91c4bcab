#include "runtime/muon/jobs.h"

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/reshard/overlap.h"

namespace fp8opt::detail {
namespace {

// The first owned element that lies at or after this one of the whole.
std::int64_t first_from(const Holding& holding, std::int64_t whole_index) {
  return Region{holding.placement, holding.owned}.first_from(whole_index);
}

// From the first matrix that it has part of, to the last.
Range matrices_of(const Holding& holding, std::int64_t matrix_size) {
  return {holding.placement.whole_index(holding.owned.begin) / matrix_size,
          holding.placement.whole_index(holding.owned.end - 1) / matrix_size + 1};
}

// The matrices that begin inside a granule of some holder, and so have to go with the one before.
std::set<std::int64_t> joined_matrices(const std::vector<Holding>& holdings, std::int64_t matrix_size) {
  std::set<std::int64_t> joined;
  for (const Holding& holding : holdings) {
    const Range matrices = matrices_of(holding, matrix_size);
    for (std::int64_t matrix = matrices.begin + 1; matrix < matrices.end; ++matrix) {
      if (first_from(holding, matrix * matrix_size) % holding.granule != 0) joined.insert(matrix);
    }
  }
  return joined;
}

// What a rank has in the latest round in which it takes part.
struct Seat {
  std::size_t round = 0;
  std::int64_t worked = 0;
  std::int64_t held = 0;

  Seat in(std::size_t later) const { return later == round ? *this : Seat{later}; }
};

}  // namespace

std::optional<std::vector<Job>> jobs_of(const std::vector<Holding>& holdings, std::int64_t matrix_size) {
  const std::set<std::int64_t> joined = joined_matrices(holdings, matrix_size);
  std::map<std::int64_t, int> replicas;                 // by a share's first element in the whole
  std::map<std::pair<std::int64_t, int>, Job> by_team;  // and by the job's
  for (const Holding& holding : holdings) {
    const Range matrices = matrices_of(holding, matrix_size);
    Range run{matrices.begin, matrices.begin};
    while (joined.contains(run.end)) --run.end;
    while (run.end < matrices.end) {
      run = {run.end, run.end + 1};
      while (joined.contains(run.end)) ++run.end;
      const Range elements{run.begin * matrix_size, run.end * matrix_size};
      const Range range{first_from(holding, elements.begin), first_from(holding, elements.end)};
      if (range.empty()) continue;
      Job& job = by_team[{elements.begin, replicas[holding.placement.whole_index(range.begin)]++}];
      job.elements = elements;
      job.shares.push_back({&holding, range});
    }
  }
  std::vector<Job> jobs;
  for (auto& [team, job] : by_team) {
    std::int64_t held = 0;
    for (const Share& share : job.shares) held += share.range.size();
    if (held != job.elements.size()) return std::nullopt;
    jobs.push_back(std::move(job));
  }
  return jobs;
}

std::vector<std::vector<Job>> into_rounds(std::vector<Job> jobs, std::int64_t capacity, double cost,
                                          std::map<std::int64_t, double>& loads) {
  std::vector<std::vector<Job>> rounds;
  std::map<std::int64_t, Seat> seats;
  for (Job& job : jobs) {
    std::size_t round = 0;
    for (const Share& share : job.shares) round = std::max(round, seats[share.holding->rank].round);
    const auto seat_of = [&](const Share& share) { return seats[share.holding->rank].in(round); };
    const auto least_busy = [&] {
      return std::ranges::min(job.shares, {}, [&](const Share& share) {
        return std::pair(seat_of(share).worked, loads[share.holding->rank]);
      });
    };
    const auto is_full = [&](const Share& share) {
      return seat_of(share).held != 0 && seat_of(share).held + share.range.size() > 2 * capacity;
    };
    const std::int64_t worked = seat_of(least_busy()).worked;
    if ((worked != 0 && worked + job.elements.size() > capacity) || std::ranges::any_of(job.shares, is_full))
      ++round;

    job.worker = least_busy().holding->rank;
    for (const Share& share : job.shares) {
      seats[share.holding->rank] = seat_of(share);
      seats[share.holding->rank].held += share.range.size();
    }
    seats[job.worker].worked += job.elements.size();
    loads[job.worker] += cost * static_cast<double>(job.elements.size());
    rounds.resize(std::max(rounds.size(), round + 1));
    rounds[round].push_back(std::move(job));
  }
  return rounds;
}

}  // namespace fp8opt::detail
