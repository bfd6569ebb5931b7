#include "optim/optimizer.hpp"

#include <algorithm>
#include <cmath>

namespace keel {

Optimizer::Optimizer(Device& device, Weights& weights, const OptimizerSettings& settings)
    : device_(device), weights_(weights), settings_(settings) {
  for (int bucket = 0; bucket < std::ssize(weights.buckets()); ++bucket) {
    const auto zeros = [&] { return device.zeros(DType::fp32, 1, weights.share(bucket).size(), Part::optimizer); };
    state_.push_back({rounded_copy(bucket) ? zeros() : weights.working_share(bucket), zeros(), zeros()});
  }
}

Tensor Optimizer::rounded_copy(int bucket) const {
  const Tensor working = weights_.working_share(bucket);
  return working.dtype() == DType::fp32 ? Tensor() : working;
}

Tensor Optimizer::state(int bucket, StateKind kind, Range range) const {
  return state_[bucket][static_cast<size_t>(kind)].col_range(range.begin - weights_.share(bucket).begin, range.size());
}

void Optimizer::adopt_state(int64_t updates) {
  updates_ = updates;
  for (int bucket = 0; bucket < std::ssize(state_); ++bucket) {
    if (const Tensor working = rounded_copy(bucket)) {
      device_.run(op::Round{.x = state(bucket, StateKind::weight, weights_.share(bucket)), .out = working});
    }
    weights_.start_gather(bucket);
  }
}

void Optimizer::add_squared_norm(const Tensor& total) {
  // In the order of backward, so that these sums overlap the reductions still under way.
  for (int bucket = static_cast<int>(state_.size()) - 1; bucket >= 0; --bucket) {
    for (const Range counted : weights_.buckets()[bucket].ranges_of([](const Parameter& p) { return p.first_copy; })) {
      const Range own = overlap(counted, weights_.slice(bucket));
      if (own.size() == 0) continue;
      device_.run(op::Sum{.x = weights_.reduced_gradient(bucket, own), .squares = true, .total = total});
    }
  }
}

void Optimizer::update(double lr, double gradient_norm) {
  const auto count = static_cast<double>(++updates_);
  const auto single = [](double value) { return static_cast<float>(value); };
  const double clip = settings_.clip_grad > 0 ? std::min(1.0, settings_.clip_grad / (gradient_norm + 1e-6)) : 1;
  const op::AdamW::Factors factors{.gradient_scale = single(clip),
                                   .beta1 = single(settings_.beta1),
                                   .one_minus_beta1 = single(1 - settings_.beta1),
                                   .beta2 = single(settings_.beta2),
                                   .one_minus_beta2 = single(1 - settings_.beta2),
                                   .decay = single(1 - lr * settings_.weight_decay),
                                   .step_size = single(lr / (1 - std::pow(settings_.beta1, count))),
                                   .second_correction = single(1 / std::sqrt(1 - std::pow(settings_.beta2, count))),
                                   .eps = single(settings_.eps)};
  for (int bucket = 0; bucket < std::ssize(state_); ++bucket) {
    const Range share = weights_.share(bucket);
    device_.run(op::AdamW{.gradient = weights_.reduced_gradient(bucket, share),
                          .master = state(bucket, StateKind::weight, share),
                          .first_moment = state(bucket, StateKind::first_moment, share),
                          .second_moment = state(bucket, StateKind::second_moment, share),
                          .working = rounded_copy(bucket),
                          .decayed = overlap(share, {0, weights_.buckets()[bucket].matrix_elements}).size(),
                          .factors = factors});
    weights_.start_gather(bucket);
    weights_.clear_gradient(bucket, share);
  }
}

void Optimizer::skip() {
  for (int bucket = 0; bucket < std::ssize(state_); ++bucket) weights_.clear_gradient(bucket);
}

}  // namespace keel
