#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "core/philox.hpp"

namespace keel {

// Elements `first`, `first + 1`... of the stream's endless sequence of normal values, times `deviation`.
inline void fill_normal(PhiloxKey key, int64_t first, float deviation, std::span<float> out) {
  const auto end = first + static_cast<int64_t>(out.size());
  for (int64_t group = first / 4; group * 4 < end; ++group) {
    const PhiloxWords random = philox(key, static_cast<uint32_t>(group), static_cast<uint32_t>(group >> 32), 0, 0);
    float values[4];
    for (int pair = 0; pair < 4; pair += 2) {  // Box-Muller
      const float uniform = (static_cast<float>(random.word[pair]) + 0.5F) * 0x1p-32F;
      const float angle = static_cast<float>(random.word[pair + 1]) * (0x1p-31F * std::numbers::pi_v<float>);
      const float radius = deviation * std::sqrt(-2 * std::log(uniform));
      values[pair] = radius * std::cos(angle);
      values[pair + 1] = radius * std::sin(angle);
    }
    for (int64_t i = std::max(first, group * 4); i < std::min(end, group * 4 + 4); ++i) out[i - first] = values[i % 4];
  }
}

}  // namespace keel
