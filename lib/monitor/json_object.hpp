#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace keel {

// Writes one line of JSON, keys in the order given. A number is the shortest text that reads back as the same value
// of its own type, and null if it is not finite.
class JsonObject {
 public:
  template <class T>
  JsonObject& add(std::string_view key, const T& value) {
    members_ += (members_.empty() ? "" : ",") + encode(key) + ":" + encode(value);
    return *this;
  }
  JsonObject& add_all(const JsonObject& other);

  std::string text() const { return "{" + members_ + "}"; }

 private:
  static std::string encode(double value);
  static std::string encode(float value);
  static std::string encode(std::string_view value);
  static std::string encode(const JsonObject& value) { return value.text(); }

  template <std::integral T>
  static std::string encode(T value) {
    if constexpr (std::same_as<T, bool>) return value ? "true" : "false";
    return std::to_string(value);
  }

  template <class T>
  static std::string encode(const std::vector<T>& values) {
    std::string items;
    for (const T& value : values) items += (items.empty() ? "" : ",") + encode(value);
    return "[" + items + "]";
  }

  std::string members_;
};

}  // namespace keel
