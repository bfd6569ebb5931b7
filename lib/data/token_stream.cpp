#include "data/token_stream.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/log.hpp"
#include "recipe/source_files.hpp"

namespace keel {
namespace {

// Turns the narrow values that fill the start of `tokens` into its elements, last first so that none is overwritten.
template <class Narrow>
void widen(std::span<int32_t> tokens) {
  const auto* bytes = reinterpret_cast<const std::byte*>(tokens.data());
  for (size_t i = tokens.size(); i-- > 0;) {
    Narrow value;
    std::memcpy(&value, bytes + i * sizeof(Narrow), sizeof(Narrow));
    tokens[i] = value;
  }
}

[[noreturn]] void refuse_missing(const Source& source) {
  std::error_code ignored;
  if (std::filesystem::is_directory(source.path, ignored)) throw InputError("the folder {} has no files", source.path);
  if (std::filesystem::exists(source.path + ".idx", ignored)) {
    throw InputError("{} is the prefix of a Megatron .bin/.idx pair, which Keel does not read", source.path);
  }
  throw InputError("no file matches {}; set it to the path of a file, a folder or a glob", source.path);
}

}  // namespace

void OpenFiles::read_at(const Path& path, int64_t offset, std::span<std::byte> out) {
  const std::lock_guard lock(mutex_);
  auto file = std::ranges::find_if(files_, [&](const File& open) { return open.path().native() == path.native(); });
  if (file == files_.end() && files_.size() < kMostOpen) {
    file = files_.insert(file, File::open(path));
  } else if (file == files_.end()) {
    file = files_.begin() + static_cast<ptrdiff_t>(oldest_++ % kMostOpen);
    *file = File::open(path);
  }
  file->read_at(offset, out);
}

TokenStream::TokenStream(const Source& source, int64_t vocab_size, std::shared_ptr<OpenFiles> open_files)
    : starts_{0}, vocab_size_(vocab_size), open_files_(std::move(open_files)) {
  const std::vector<Path> paths = list_files(source);
  if (paths.empty()) refuse_missing(source);
  for (const Path& path : paths) {
    const TokenFile& file = files_.emplace_back(examine(source, path));
    if ((file.encoding == Encoding::text) != is_text()) {
      throw InputError("{} holds both text and token files, such as {} and {}; pick one kind with a glob", source.path,
                       paths.front().string(), path.string());
    }
    starts_.push_back(size() + file.tokens);
  }
  if (const auto odd = std::ranges::find_if(files_, &TokenFile::looks_binary); odd != files_.end()) {
    log::warn("{} is read as text, although it has zero bytes; if it holds token ids, give the source a dtype",
              odd->path.string());
  }
}

void TokenStream::read(int64_t position, std::span<int32_t> tokens) const {
  KEEL_CHECK(position >= 0 && std::ssize(tokens) <= size() - position);
  for (auto index = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1; !tokens.empty(); ++index) {
    const int64_t count = std::min<int64_t>(std::ssize(tokens), starts_[index + 1] - position);
    read_within(files_[index], position - starts_[index], tokens.first(count));
    tokens = tokens.subspan(count);
    position += count;
  }
}

void TokenStream::read_within(const TokenFile& file, int64_t position, std::span<int32_t> tokens) const {
  std::span<int32_t> stored = tokens;
  if (file.encoding == Encoding::text && position + std::ssize(tokens) == file.tokens) {
    tokens.back() = kByteEndOfDocument;
    stored = tokens.first(tokens.size() - 1);
  }
  const int64_t width = token_bytes(file.encoding);
  open_files_->read_at(file.path, file.offset + position * width,
                       std::as_writable_bytes(stored).first(stored.size() * width));
  if (width == 1) widen<uint8_t>(stored);
  if (width == 2) widen<uint16_t>(stored);

  const auto bad = std::ranges::find_if(tokens, [this](int32_t id) { return id < 0 || id >= vocab_size_; });
  if (bad != tokens.end()) {
    throw InputError(
        "{}: token {} has the id {}, outside the vocabulary of {}; check model.vocab_size and the source's dtype",
        file.path.string(), position + (bad - tokens.begin()),
        file.encoding == Encoding::int32 ? int64_t{*bad} : int64_t{static_cast<uint32_t>(*bad)}, vocab_size_);
  }
}

}  // namespace keel
