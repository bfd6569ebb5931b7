#include "optim/schedule.hpp"

#include <gmock/gmock.h>

namespace keel {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;

void expect_rates(const OptimizerSettings& settings, const std::vector<double>& expected) {
  std::vector<double> rates;
  for (int64_t step = 1; step <= std::ssize(expected); ++step) rates.push_back(learning_rate(settings, step));
  EXPECT_THAT(rates, Pointwise(DoubleNear(1e-4), expected));
}

OptimizerSettings with(Schedule schedule) {
  return {.lr = 10, .schedule = schedule, .warmup_steps = 2, .decay_end_step = 6, .min_lr = 2};
}

TEST(Schedule, Cosine) { expect_rates(with(Schedule::cosine), {5, 10, 8.8284, 6, 3.1716, 2, 2}); }
TEST(Schedule, Linear) { expect_rates(with(Schedule::linear), {5, 10, 8, 6, 4, 2, 2}); }
TEST(Schedule, Constant) { expect_rates(with(Schedule::constant), {5, 10, 10, 10, 10, 10, 10}); }

TEST(Schedule, WarmupStableDecay) {
  OptimizerSettings settings = with(Schedule::wsd);
  settings.decay_end_step = 8;
  settings.cooldown_steps = 4;
  expect_rates(settings, {5, 10, 10, 10, 8, 6, 4, 2, 2});
  settings.cooldown_shape = CooldownShape::cosine;
  expect_rates(settings, {5, 10, 10, 10, 8.8284, 6, 3.1716, 2, 2});
  settings.cooldown_shape = CooldownShape::sqrt;
  expect_rates(settings, {5, 10, 10, 10, 6, 4.3431, 3.0718, 2, 2});
}

TEST(Schedule, ARunMayEndWithinItsWarmup) {
  expect_rates({.lr = 10, .warmup_steps = 10, .decay_end_step = 2, .min_lr = 1}, {1, 2});
}

}  // namespace
}  // namespace keel
