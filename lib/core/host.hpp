#pragma once

// What the operating system grants this process, and what it has taken.

#include <cstdint>
#include <string>

namespace keel::host {

// The affinity mask's cores, or the cgroup's CPU quota if that is less.
int usable_cores();
// What the system can still give, or the room under the cgroup's limit if that is less.
int64_t available_bytes();
int64_t resident_bytes();
std::string processor_name();

}  // namespace keel::host
