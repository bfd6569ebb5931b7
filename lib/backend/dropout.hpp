#pragma once

// Dropout masks as functions of global coordinates. Every backend draws them from here.

#include <cstdint>

#include "core/philox.hpp"

namespace keel {

// The values that change from pass to pass. They live in device memory, so that a pass can be replayed as a graph.
struct PassState {
  uint32_t step = 0;
  uint32_t first_sample = 0;  // the micro-batch's first, within the step's global batch
  float gradient_scale = 1;   // multiplies the gradient of each token's loss
};

inline constexpr int kBranchDropoutGroup = 8;

// The draws for features 8 * group to 8 * group + 7 of one token, 16 bits each.
KEEL_HOST_DEVICE PhiloxWords branch_draws(PhiloxKey key, uint32_t step, uint32_t sample, uint32_t position,
                                          uint32_t group) {
  return philox(key, group, position, sample, step);
}

KEEL_HOST_DEVICE bool branch_keeps(const PhiloxWords& draws, int feature_in_group, uint32_t threshold) {
  return ((draws.word[feature_in_group / 2] >> (feature_in_group % 2 * 16)) & 0xFFFF) >= threshold >> 16;
}

// The draws for queries {q, q + 8} by keys {k, k + 8}, where q and k are `query` and `key` with bit 3 cleared. That
// block is what one thread holds of an `mma` tile, whichever way round the tile lies. An entry is kept if its word
// is at least the threshold.
KEEL_HOST_DEVICE PhiloxWords attention_draws(PhiloxKey stream, uint32_t step, uint32_t sample, uint32_t head,
                                             uint32_t query, uint32_t key) {
  return philox({stream.low + head, stream.high}, key & ~8U, query & ~8U, sample, step);
}

KEEL_HOST_DEVICE int attention_word(uint32_t query, uint32_t key) {
  return static_cast<int>(((query >> 2) & 2) | ((key >> 3) & 1));
}

}  // namespace keel
