#include "backend/cuda/upload_ring.hpp"

#include <algorithm>
#include <cstring>

namespace keel::cuda {

UploadRing::UploadRing(const Stream& stream) : stream_(stream) {
  void* pinned = nullptr;
  check(cudaHostAlloc(&pinned, kSlots * kSlotBytes, cudaHostAllocDefault), "cudaHostAlloc");
  pinned_.reset(pinned);
}

// Queued copies still read the slots.
UploadRing::~UploadRing() { cudaStreamSynchronize(stream_.handle()); }

void UploadRing::upload(std::span<const std::byte> source, std::byte* destination) {
  for (size_t done = 0; done < source.size(); done += kSlotBytes) {
    const size_t bytes = std::min(kSlotBytes, source.size() - done);
    std::byte* slot = static_cast<std::byte*>(pinned_.get()) + next_ * kSlotBytes;
    copied_[next_].wait();
    std::memcpy(slot, source.data() + done, bytes);
    check(cudaMemcpyAsync(destination + done, slot, bytes, cudaMemcpyHostToDevice, stream_.handle()),
          "cudaMemcpyAsync");
    copied_[next_].record(stream_);
    next_ = (next_ + 1) % kSlots;
  }
}

}  // namespace keel::cuda
