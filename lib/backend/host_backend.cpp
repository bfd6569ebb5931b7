#include "backend/host_backend.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"
#include "core/units.hpp"

namespace keel {

std::byte* HostBackend::allocate(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : Arena::kAlignment, bytes) != 0) {
    throw MemoryError("the system refused {} of memory", format_bytes(bytes));
  }
  // A matmul walks down columns, and with small pages would miss the TLB on every row.
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

void HostBackend::release(std::byte* data) noexcept { std::free(data); }

void HostBackend::upload(std::span<const std::byte> source, const Tensor& destination) {
  std::ranges::copy(source, destination.data());
}

void HostBackend::download(const Tensor& source, std::span<std::byte> destination) {
  std::copy_n(source.data(), destination.size(), destination.begin());
}

}  // namespace keel
