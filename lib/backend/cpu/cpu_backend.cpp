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
  CpuBackend(int threads, Kernels kernels)
      : HostBackend({.kind = DeviceKind::cpu,
                     .name = fmt::format("{} ({})", host::processor_name(), kernels.instructions),
                     .free_bytes = host::available_bytes(),
                     .threads = threads}),
        kernels_(kernels) {}

  void run(const Operation& operation, const Tensor& scratch) override {
    omp_set_num_threads(info().threads);  // for oneDNN too
    kernels_.run(operation, scratch);
  }

 private:
  Kernels kernels_;
};

}  // namespace

std::unique_ptr<Backend> open(int threads, Vectors vectors) {
  return std::make_unique<CpuBackend>(threads, kernels_for(vectors));
}

}  // namespace keel::cpu
