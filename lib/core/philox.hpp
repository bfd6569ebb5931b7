#pragma once

// Every random number in Keel is a pure function of the seed, a purpose and global coordinates.

#include <cstdint>

#include "core/portable.hpp"

namespace keel {

struct PhiloxKey {
  uint32_t low = 0;
  uint32_t high = 0;
};

struct PhiloxWords {
  uint32_t word[4];
};

// Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3".
KEEL_HOST_DEVICE PhiloxWords philox(PhiloxKey key, uint32_t c0, uint32_t c1, uint32_t c2, uint32_t c3) {
#if defined(__GNUC__) && !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * c0;
    const uint64_t second = uint64_t{0xCD9E8D57} * c2;
    c0 = static_cast<uint32_t>(second >> 32) ^ c1 ^ key.low;
    c1 = static_cast<uint32_t>(second);
    c2 = static_cast<uint32_t>(first >> 32) ^ c3 ^ key.high;
    c3 = static_cast<uint32_t>(first);
    key.low += 0x9E3779B9;
    key.high += 0xBB67AE85;
  }
  return {{c0, c1, c2, c3}};
}

// The values decide every run's numbers: add to them, never change them.
enum class Purpose : uint32_t {
  initial_weights = 1,
  branch_dropout = 2,
  attention_dropout = 3,
  sample_order = 4,
  random_tokens = 5,
  self_check = 6,
};

// The key of an independent stream. `index` tells apart the streams of one purpose: layers, parameters, epochs.
KEEL_HOST_DEVICE PhiloxKey stream_key(uint64_t seed, Purpose purpose, uint64_t index) {
  const PhiloxWords words =
      philox({static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}, static_cast<uint32_t>(purpose),
             static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32), 0);
  return {words.word[0], words.word[1]};
}

}  // namespace keel
