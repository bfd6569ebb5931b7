#include "checkpoint/json_file.hpp"

namespace keel {

nlohmann::json parse_json(std::string_view text, const Path& origin) {
  nlohmann::json parsed = reading_json(origin, [&] { return nlohmann::json::parse(text); });
  if (!parsed.is_object()) throw InputError("{} is malformed: it does not hold a JSON object", origin.string());
  return parsed;
}

nlohmann::json read_json(const Path& path) { return parse_json(read_file(path, 64 << 20), path); }

}  // namespace keel
