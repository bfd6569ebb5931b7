#pragma once

// Quantities as people type and read them.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace keel {

// "10_000", "1e9", "2.5M", "10B": K, M, B and T are powers of 1,000. Nothing unless it is a whole 64-bit number.
std::optional<int64_t> parse_count(std::string_view text);
// "4096", "32GiB", "1.5 GB".
std::optional<int64_t> parse_bytes(std::string_view text);
// "90s", "30m", "4h", "2d". The unit is required.
std::optional<double> parse_seconds(std::string_view text);
// "0.1", "1e-4", "1_000.5". Nothing unless it is finite.
std::optional<double> parse_real(std::string_view text);

std::string format_bytes(int64_t bytes);     // "41.2 GiB"
std::string format_count(int64_t count);     // "124,439,808"
std::string format_seconds(double seconds);  // "1h 02m"

}  // namespace keel
