#pragma once

#include <utility>

#include "backend/backend.hpp"

namespace keel {

// The memory half of a backend that computes on the host.
class HostBackend : public Backend {
 public:
  explicit HostBackend(DeviceInfo info) : info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }
  std::byte* allocate(int64_t bytes) override;
  void release(std::byte* data) noexcept override;
  void upload(std::span<const std::byte> source, const Tensor& destination) override;
  void download(const Tensor& source, std::span<std::byte> destination) override;

 private:
  DeviceInfo info_;
};

}  // namespace keel
