#include "core/units.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <initializer_list>

namespace keel {
namespace {

struct Unit {
  std::string_view name;
  long double factor;
};

// A long double holds every 64-bit integer exactly.
std::optional<long double> parse_quantity(std::string_view text, std::initializer_list<Unit> units) {
  std::string plain(text.substr(text.starts_with('+') ? 1 : 0));
  std::erase(plain, '_');
  long double number = 0;
  const auto parsed = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  if (parsed.ec != std::errc() || !std::isfinite(static_cast<double>(number))) return std::nullopt;

  std::string_view suffix = parsed.ptr;
  if (suffix.size() > 1 && suffix.front() == ' ') suffix.remove_prefix(1);
  const auto same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (const Unit& unit : units) {
    if (std::ranges::equal(suffix, unit.name, same_letter)) return number * unit.factor;
  }
  return std::nullopt;
}

std::optional<int64_t> nearest_integer(std::optional<long double> value) {
  if (!value || std::abs(*value) >= 0x1p63L) return std::nullopt;
  return std::llround(*value);
}

}  // namespace

std::optional<int64_t> parse_count(std::string_view text) {
  const auto value = parse_quantity(text, {{"", 1}, {"K", 1e3L}, {"M", 1e6L}, {"B", 1e9L}, {"T", 1e12L}});
  const auto whole = nearest_integer(value);
  // "1.1B" is whole, although 1.1 has no exact binary form.
  if (whole && std::abs(*value - static_cast<long double>(*whole)) > std::abs(*value) * 1e-18L) return std::nullopt;
  return whole;
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  return nearest_integer(parse_quantity(text, {{"", 1},
                                               {"B", 1},
                                               {"KB", 1e3L},
                                               {"MB", 1e6L},
                                               {"GB", 1e9L},
                                               {"TB", 1e12L},
                                               {"KiB", 0x1p10L},
                                               {"MiB", 0x1p20L},
                                               {"GiB", 0x1p30L},
                                               {"TiB", 0x1p40L}}));
}

std::optional<double> parse_seconds(std::string_view text) {
  if (text.ends_with('M')) return std::nullopt;  // "1M" is a million, not a minute
  const auto value = parse_quantity(text, {{"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}});
  return value ? std::optional(static_cast<double>(*value)) : std::nullopt;
}

std::optional<double> parse_real(std::string_view text) {
  // Straight to double: going through long double would round twice, and a saved value must read back exactly.
  std::string plain(text.substr(text.starts_with('+') ? 1 : 0));
  std::erase(plain, '_');
  double number = 0;
  const auto parsed = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != plain.data() + plain.size() || !std::isfinite(number)) {
    return std::nullopt;
  }
  return number;
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::string_view kUnits[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  int unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  for (auto at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string format_seconds(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e15));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d {:02}h", whole / 86400, whole / 3600 % 24);
}

}  // namespace keel
