#include "train/step_record.hpp"

#include <cmath>
#include <cstring>

namespace keel {
namespace {

constexpr int64_t kSumBytes = 2 * sizeof(double);
constexpr int64_t kRequests = 2;

}  // namespace

StepRecord::StepRecord(Device& device, int64_t layers, int64_t heads)
    : device_(device),
      bytes_(device.empty(DType::byte, 1, kSumBytes + (kRequests + layers * heads) * size_of(DType::fp32))),
      sums_(bytes_.col_range(0, kSumBytes).reinterpreted(DType::fp64)),
      maxima_(bytes_.col_range(kSumBytes, bytes_.size() - kSumBytes).reinterpreted(DType::fp32)) {
  if (layers > 0) max_logits_ = maxima_.col_range(kRequests, layers * heads).reshaped(layers, heads);
}

void StepRecord::clear() {
  device_.run(op::Fill{.out = sums_});
  device_.run(op::Fill{.out = maxima_, .value = -INFINITY});
}

StepRecord::Values StepRecord::reduce_and_read(Communicator& ranks, Requests requests) {
  device_.upload(std::vector<float>{requests.save ? 1.0F : 0.0F, static_cast<float>(requests.stop_signal)},
                 maxima_.col_range(0, kRequests));
  Pending summing = ranks.all_reduce(sums_);
  ranks.all_reduce(maxima_, Reduction::max).wait();
  summing.wait();

  const std::vector<float> words = device_.download<float>(bytes_);
  double sums[2];
  std::memcpy(sums, words.data(), kSumBytes);
  const float* maxima = words.data() + kSumBytes / sizeof(float);
  Values values{.loss_sum = sums[0], .squared_norm = sums[1], .requests = {maxima[0] > 0, static_cast<int>(maxima[1])}};
  for (int64_t layer = 0; layer < max_logits_.rows(); ++layer) {
    const float* heads = maxima + kRequests + layer * max_logits_.cols();
    values.max_logits.emplace_back(heads, heads + max_logits_.cols());
  }
  return values;
}

}  // namespace keel
