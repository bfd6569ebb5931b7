#include "core/host.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "core/file.hpp"
#include "core/portable.hpp"

namespace keel::host {
namespace {

// The rest of the file's first line that starts with `prefix`.
std::optional<std::string> text_after(const Path& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return std::nullopt;
}

std::optional<int64_t> number_after(const Path& path, std::string_view prefix = "") {
  int64_t number = 0;
  if (std::istringstream(text_after(path, prefix).value_or("")) >> number) return number;
  return std::nullopt;
}

// This process's version 2 cgroup and those above it: a limit on any of them binds.
std::vector<Path> cgroups() {
  std::vector<Path> folders = {"/sys/fs/cgroup"};
  for (const Path& name : Path(text_after("/proc/self/cgroup", "0::/").value_or(""))) {
    folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  int64_t cores =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  for (const Path& group : cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period) cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t available_bytes() {
  const auto kibibytes = number_after("/proc/meminfo", "MemAvailable:");
  int64_t available = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const Path& group : cgroups()) {
    if (const auto limit = number_after(group / "memory.max")) {
      // Only anonymous memory counts: the kernel drops cached files before it kills.
      available = std::min(available, *limit - number_after(group / "memory.stat", "anon ").value_or(0));
    }
  }
  return std::max<int64_t>(available, 0);
}

int64_t resident_bytes() {
  int64_t total_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

std::string processor_name() { return text_after("/proc/cpuinfo", "model name\t: ").value_or("CPU"); }

}  // namespace keel::host
