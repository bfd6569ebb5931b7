#pragma once

#include <string_view>

namespace keel::signals {

// A fatal signal then says what the rank was doing, and a closed pipe or a file size limit becomes an error to report.
void explain_crashes();

// SIGTERM, SIGINT and SIGUSR1 then only ask the run to stop. A second SIGINT ends it at once.
void catch_stop_requests();
// The signal that asked, or 0.
int stop_request();

std::string_view name_of(int signal);

}  // namespace keel::signals
