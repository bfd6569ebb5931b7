#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "core/error.hpp"
#include "core/file.hpp"

namespace keel {

// `text` must hold an object. Errors name `origin`.
nlohmann::json parse_json(std::string_view text, const Path& origin);
nlohmann::json read_json(const Path& path);

// Runs `read`, and makes a missing or mistyped field an error that names the file.
template <class Read>
auto reading_json(const Path& origin, Read read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    throw InputError("{} is malformed: {}", origin.string(), what.substr(what.find(' ') + 1));
  }
}

}  // namespace keel
