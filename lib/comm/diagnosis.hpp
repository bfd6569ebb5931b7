#pragma once

// What is known of each rank, and the words for each way in which a run can break.

#include <optional>
#include <string>
#include <vector>

#include "comm/link.hpp"
#include "comm/world.hpp"

namespace keel::comm {

// A heartbeat's content.
struct Status {
  int rank = 0;
  std::string process;  // "node07, pid 4121"
  std::string activity = "start-up";
  int64_t step = 0;
  int64_t progress = 0;
  int64_t peak_bytes = 0;
  bool waiting = false;  // for other ranks

  static Status current(int rank, const std::string& process, bool waiting);
  Message encode() const;
  static Status decode(const Message& message);
};

Message encode(Kind kind, const Failure& failure);
Failure decode_failure(const Message& message);

// Shorter than the timeout, so that a frozen rank is named before the others' wait for it counts as a stall.
inline double longest_silence(double timeout_seconds) { return 0.8 * timeout_seconds; }

Failure failed(const Status& status, int ranks, ExitCode code, const std::string& cause);
Failure lost(const Status& status);
Failure silent(const Status& status, double seconds);
Failure left_early(const Status& status);
Failure absent(const std::vector<int>& ranks, double seconds);
Failure stalled(const std::vector<Status>& statuses, double seconds);
// Each rank's lines, by rank. Nothing if they agree.
std::optional<Failure> disagreement(const std::vector<std::vector<std::string>>& agreements);

}  // namespace keel::comm
