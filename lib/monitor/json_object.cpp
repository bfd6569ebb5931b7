#include "monitor/json_object.hpp"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace keel {
namespace {

template <class T>
std::string real(T value) {
  if (!std::isfinite(value)) return "null";
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";  // so that a column has one type
  return text;
}

}  // namespace

JsonObject& JsonObject::add_all(const JsonObject& other) {
  members_ += (members_.empty() || other.members_.empty() ? "" : ",") + other.members_;
  return *this;
}

std::string JsonObject::encode(double value) { return real(value); }
std::string JsonObject::encode(float value) { return real(value); }

std::string JsonObject::encode(std::string_view value) {
  // A path need not be UTF-8.
  return nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace keel
