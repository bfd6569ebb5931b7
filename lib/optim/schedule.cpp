#include "optim/schedule.hpp"

#include <cmath>
#include <numbers>

namespace keel {
namespace {

double ratio(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

// Falls from 1 to 0 as `progress` goes from 0 to 1.
double decay(CooldownShape shape, double progress) {
  switch (shape) {
    case CooldownShape::cosine: return (1 + std::cos(std::numbers::pi * progress)) / 2;
    case CooldownShape::sqrt: return 1 - std::sqrt(progress);
    case CooldownShape::linear: break;
  }
  return 1 - progress;
}

}  // namespace

double learning_rate(const OptimizerSettings& settings, int64_t step) {
  if (step <= settings.warmup_steps) return settings.lr * ratio(step, settings.warmup_steps);
  if (settings.schedule == Schedule::constant) return settings.lr;
  const int64_t end = settings.decay_end_step;
  if (step >= end) return settings.min_lr;

  int64_t start = settings.warmup_steps;
  CooldownShape shape = settings.schedule == Schedule::cosine ? CooldownShape::cosine : CooldownShape::linear;
  if (settings.schedule == Schedule::wsd) {
    start = end - settings.cooldown_steps.value();
    shape = settings.cooldown_shape;
  }
  if (step <= start) return settings.lr;
  return settings.min_lr + (settings.lr - settings.min_lr) * decay(shape, ratio(step - start, end - start));
}

}  // namespace keel
