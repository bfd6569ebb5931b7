#include "comm/communicator.hpp"

#include "core/error.hpp"

namespace keel {

Pending Communicator::all_reduce(const Tensor& values, Reduction reduction) {
  return submit(reduction == Reduction::sum ? Collective::sum : Collective::max, values, values,
                2 * (size_ - 1) * values.bytes() / size_);
}

Pending Communicator::reduce_scatter(const Tensor& whole, const Tensor& part) {
  KEEL_CHECK(whole.size() == part.size() * size_);
  return submit(Collective::reduce_scatter, whole, part, (size_ - 1) * part.bytes());
}

Pending Communicator::all_gather(const Tensor& part, const Tensor& whole) {
  KEEL_CHECK(whole.size() == part.size() * size_);
  return submit(Collective::all_gather, part, whole, (size_ - 1) * part.bytes());
}

Pending Communicator::submit(Collective collective, const Tensor& input, const Tensor& output, int64_t bytes) {
  KEEL_CHECK(input.contiguous() && output.contiguous() && input.dtype() == output.dtype());
  if (size_ == 1) {
    KEEL_CHECK(input.data() == output.data());
    return {};
  }
  bytes_sent_ += bytes;
  return {start(collective, input, output), input, output};
}

}  // namespace keel
