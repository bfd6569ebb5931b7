#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/launch.hpp"
#include "core/error.hpp"
#include "core/file.hpp"

namespace keel {

struct Failure {
  int rank = 0;  // where the first cause lay
  ExitCode code = ExitCode::failed;
  std::string message;  // whole: the cause, and its rank, host, step and phase
};

struct Meeting {
  Launch launch;
  Path folder;  // the run's `ranks` folder, which all ranks share; created if need be
  // Lines that all ranks must agree on, such as the version and the recipe's values. A difference is named.
  std::vector<std::string> agreement;
  double timeout_seconds = 600;
  // Called once, on the watchdog's thread, when another rank has failed, is lost or hangs. The process ends with the
  // failure's code as soon as it returns, or soon after if it does not.
  std::function<void(const Failure&)> on_failure;
};

// The ranks of one launch, and the connections that carry their start-up data, heartbeats and first failure.
// One rank is a world too: it locks the folder and listens nowhere.
class World {
 public:
  // Returns when all ranks have arrived.
  explicit World(Meeting meeting);
  // Leaves in good order: the other ranks do not take this one's exit for a loss.
  ~World();

  const Launch& launch() const;
  double timeout_seconds() const;
  // By rank.
  const std::vector<std::string>& hosts() const;
  // The address at which the others reach this rank: loopback when all are on one host.
  const std::string& address() const;
  // This rank's part of the cores that it may use, given the other ranks on its host and their affinity masks.
  int share_of_cores() const;

  // Every rank calls it, and gets what each gave, by rank. For small data. It is also a barrier.
  std::vector<std::string> exchange(const std::string& value);

  // Tells all ranks of this one's error, and returns the first cause: a collective's error here may only be the echo
  // of a failure or loss elsewhere. `on_failure` is not called afterwards.
  Failure fail(ExitCode code, const std::string& cause);

  // For a thread that finds a collective broken while the main thread may be stuck behind it: ends every rank through
  // `on_failure`, with this cause unless there is an earlier one.
  void abort(const std::string& cause);

  // For communicators. A rank that waits for others is not blamed for a stall, and the error of one whose collective
  // broke gives way to any other cause.
  void set_waiting(bool waiting);
  void note_broken_collective();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace keel
