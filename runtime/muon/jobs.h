// Which matrices there are, who holds their elements, and who iterates them when. It only computes.
//
// A matrix that is split over ranks is orthogonalized whole: its holders send their shares to one of them,
// the worker, and get the result back. One that a single rank holds is a job with one share, so both take the
// same road.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// The elements of a tensor for which one rank keeps state. It travels as bytes.
struct Holding {
  std::int64_t rank;
  std::int64_t plan;  // on that rank
  Range owned;
  std::int64_t granule;
  Placement placement;
};

struct Share {
  const Holding* holding;
  Range range;  // of its piece
};

// The fewest whole matrices that every holder can update apart from the rest, with one share for each of
// their elements.
struct Job {
  Range elements;  // of the whole tensor
  std::vector<Share> shares;
  std::int64_t worker;  // the rank that iterates; it has a share
};

// `holdings` are in the order of their ranks. The first replicas of all pieces make jobs together, as do the
// second, and so on. Returns none if that leaves a matrix incomplete.
std::optional<std::vector<Job>> jobs_of(const std::vector<Holding>& holdings, std::int64_t matrix_size);

// Chooses each job's worker, and puts the jobs into rounds in which all workers iterate side by side. Unless
// a single job is larger, a round has at most `capacity` elements for a worker, and twice that for a holder.
// `loads` has each rank's work so far, and gains `cost` for each element.
std::vector<std::vector<Job>> into_rounds(std::vector<Job> jobs, std::int64_t capacity, double cost,
                                          std::map<std::int64_t, double>& loads);

}  // namespace fp8opt::detail
