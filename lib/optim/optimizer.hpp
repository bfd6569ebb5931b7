#pragma once

#include <array>
#include <vector>

#include "model/weights.hpp"
#include "recipe/settings.hpp"

namespace keel {

// The fp32 values that a run keeps for each element of a parameter.
enum class StateKind { weight, first_moment, second_moment };
inline constexpr std::array kStateKinds = {StateKind::weight, StateKind::first_moment, StateKind::second_moment};

// AdamW on this rank's share of each bucket.
class Optimizer {
 public:
  Optimizer(Device& device, Weights& weights, const OptimizerSettings& settings);

  // Waits for the gradients. Summed over all ranks, what it adds is the square of the global norm.
  void add_squared_norm(const Tensor& total);
  // Both leave the gradients zero.
  void update(double lr, double gradient_norm);
  void skip();

  // `range` of a bucket, within this rank's share.
  Tensor state(int bucket, StateKind kind, Range range) const;
  // Remakes the working weights from the state, once that has been filled.
  void adopt_state(int64_t updates);
  // Those applied so far, which skipped steps are not.
  int64_t updates() const { return updates_; }

 private:
  // In fp32 the master weights are the working copy itself, and this is left out.
  Tensor rounded_copy(int bucket) const;

  Device& device_;
  Weights& weights_;
  OptimizerSettings settings_;
  std::vector<std::array<Tensor, kStateKinds.size()>> state_;
  int64_t updates_ = 0;
};

}  // namespace keel
