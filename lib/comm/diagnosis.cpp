#include "comm/diagnosis.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <tuple>

#include "core/activity.hpp"
#include "core/units.hpp"

namespace keel::comm {
namespace {

std::string name_of(const Status& status) { return fmt::format("rank {} ({})", status.rank, status.process); }

// "rank 3", or "ranks 1, 4-7".
std::string name_of(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

std::string last_report(const Status& status) {
  if (status.peak_bytes == 0) return "it had sent no report yet";
  return fmt::format("its last report was from {}, with a peak of {} of host memory", status.activity,
                     format_bytes(status.peak_bytes));
}

// A line that is there only because the list lacks one of the `others` is not the difference.
std::string line_at(size_t index, const std::vector<std::string>& lines, const std::vector<std::string>& others) {
  const bool lacking =
      index >= lines.size() || (lines.size() < others.size() && std::ranges::count(others, lines[index]) > 0);
  return lacking ? "no such line" : fmt::format("'{}'", lines[index]);
}

}  // namespace

Status Status::current(int rank, const std::string& process, bool waiting) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return {rank,
          process,
          std::string(activity::describe().text()),
          activity::step(),
          static_cast<int64_t>(activity::progress()),
          usage.ru_maxrss * 1024,
          waiting};
}

Message Status::encode() const {
  return {Kind::beat,
          {std::to_string(rank), process, activity, std::to_string(step), std::to_string(progress),
           std::to_string(peak_bytes), waiting ? "1" : "0"}};
}

Status Status::decode(const Message& message) {
  return {static_cast<int>(message.number(0)),
          message.text(1),
          message.text(2),
          message.number(3),
          message.number(4),
          message.number(5),
          message.number(6) == 1};
}

Message encode(Kind kind, const Failure& failure) {
  return {kind, {std::to_string(failure.rank), std::to_string(static_cast<int>(failure.code)), failure.message}};
}

Failure decode_failure(const Message& message) {
  return {static_cast<int>(message.number(0)), static_cast<ExitCode>(message.number(1)), message.text(2)};
}

Failure failed(const Status& status, int ranks, ExitCode code, const std::string& cause) {
  if (ranks == 1 && status.activity.ends_with("start-up")) return {status.rank, code, cause};
  const std::string subject = ranks == 1 ? "" : name_of(status) + " failed ";
  const char gap = cause.find('\n') == std::string::npos ? ' ' : '\n';
  return {status.rank, code, fmt::format("{}in {}:{}{}", subject, status.activity, gap, cause)};
}

Failure lost(const Status& status) {
  return {status.rank, ExitCode::failed,
          fmt::format("{} was killed, crashed or lost its connection; {}", name_of(status), last_report(status))};
}

Failure silent(const Status& status, double seconds) {
  return {
      status.rank, ExitCode::failed,
      fmt::format("{} stopped answering {} ago; {}", name_of(status), format_seconds(seconds), last_report(status))};
}

Failure left_early(const Status& status) {
  return {status.rank, ExitCode::failed,
          fmt::format("{} left the run in {}, while other ranks still needed it", name_of(status), status.activity)};
}

Failure absent(const std::vector<int>& ranks, double seconds) {
  return {ranks.front(), ExitCode::failed,
          fmt::format("{} did not arrive within {}; all ranks must start, see the same run.dir and reach rank 0's host",
                      name_of(ranks), format_seconds(seconds))};
}

Failure stalled(const std::vector<Status>& statuses, double seconds) {
  const Status& culprit = *std::ranges::min_element(
      statuses, {}, [](const Status& status) { return std::tuple(status.waiting, status.step, status.progress); });
  std::string who = "the run is stuck";
  if (statuses.size() > 1) {
    const bool alone = std::ranges::count(statuses, false, &Status::waiting) == 1;
    who = name_of(culprit) + (alone ? " keeps the others waiting," : " is furthest behind,");
  }
  return {culprit.rank, ExitCode::failed,
          fmt::format("no progress for {}: {} in {}; if that work is only slow, raise run.stall_timeout",
                      format_seconds(seconds), who, culprit.activity)};
}

std::optional<Failure> disagreement(const std::vector<std::vector<std::string>>& agreements) {
  const std::vector<std::string>& ours = agreements.front();
  const auto theirs = std::ranges::find_if(agreements, [&](const auto& lines) { return lines != ours; });
  if (theirs == agreements.end()) return std::nullopt;
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(agreements); ++rank) {
    if (agreements[rank] == *theirs) ranks.push_back(rank);
  }
  const size_t line = std::ranges::mismatch(ours, *theirs).in1 - ours.begin();
  return Failure{ranks.front(), ExitCode::bad_input,
                 fmt::format("all ranks need the same version and recipe, but rank 0 has {} where {} {} {}",
                             line_at(line, ours, *theirs), name_of(ranks), ranks.size() == 1 ? "has" : "have",
                             line_at(line, *theirs, ours))};
}

}  // namespace keel::comm
