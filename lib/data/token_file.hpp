#pragma once

#include <cstdint>

#include "core/file.hpp"
#include "recipe/settings.hpp"

namespace keel {

// Text is a byte for each token, and then an end of document that the file does not hold.
enum class Encoding { text, uint16, uint32, int32 };

constexpr int64_t token_bytes(Encoding encoding) {
  return encoding == Encoding::text ? 1 : encoding == Encoding::uint16 ? 2 : 4;
}

// Where a file's tokens lie.
struct TokenFile {
  Path path;
  Encoding encoding{};
  int64_t offset = 0;  // bytes before the first
  int64_t tokens = 0;
  bool looks_binary = false;  // taken for text, although it has zero bytes
};

// Reads only the start of the file. Throws InputError for one that is damaged or of a kind that Keel cannot read.
TokenFile examine(const Source& source, const Path& path);

}  // namespace keel
