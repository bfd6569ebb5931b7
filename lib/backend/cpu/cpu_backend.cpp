#include <fmt/core.h>
#include <omp.h>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/open.hpp"
#include "backend/host_backend.hpp"
#include "core/host.hpp"

namespace keel::cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  void run(const Operation& operation, const Tensor& scratch) override {
    omp_set_num_threads(info().threads);  // for oneDNN too
    run_kernel(operation, scratch);
  }
};

}  // namespace

std::unique_ptr<Backend> open(int threads) {
  return std::make_unique<CpuBackend>(DeviceInfo{.kind = DeviceKind::cpu,
                                                 .name = fmt::format("{} ({})", host::processor_name(), vector_set()),
                                                 .free_bytes = host::available_bytes(),
                                                 .threads = threads});
}

}  // namespace keel::cpu
