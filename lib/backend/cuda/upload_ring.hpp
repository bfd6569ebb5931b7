#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "backend/cuda/stream.hpp"

namespace keel::cuda {

// Copies to the device through a ring of pinned slots. The host waits only when it is a whole ring ahead.
class UploadRing {
 public:
  static constexpr size_t kSlots = 64;
  static constexpr size_t kSlotBytes = size_t{256} << 10;

  explicit UploadRing(const Stream& stream);
  ~UploadRing();

  // The caller may reuse `source` at once.
  void upload(std::span<const std::byte> source, std::byte* destination);

 private:
  const Stream& stream_;
  std::unique_ptr<void, decltype(&cudaFreeHost)> pinned_{nullptr, cudaFreeHost};
  std::array<Event, kSlots> copied_;
  size_t next_ = 0;
};

}  // namespace keel::cuda
