#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

namespace keel::cpu {

struct Share {
  int64_t begin;
  int64_t end;
  int index;  // below the count of threads
};

// Splits [0, count) evenly and calls `work(share)` on a thread for each part. The split depends only on the arguments
// and the count of threads, so sums by share are repeatable. Returns the count of shares.
template <class Work>
int in_shares(int64_t count, int64_t elements_each, Work work) {
  constexpr int64_t kWorthAThread = 8192;  // elements
  const int64_t worthwhile = std::min(count, count * elements_each / kWorthAThread);
  const int shares = static_cast<int>(std::clamp<int64_t>(worthwhile, 1, omp_get_max_threads()));
  // Always the whole team: OpenMP ends and starts threads when its size changes.
#pragma omp parallel for schedule(static) if (shares > 1)
  for (int index = 0; index < shares; ++index) {
    work(Share{count * index / shares, count * (index + 1) / shares, index});
  }
  return shares;
}

}  // namespace keel::cpu
