#pragma once

// Reductions within a warp or a block. Their order is fixed, and every thread gets the same bits.

#include "backend/cuda/kernels/launch.cuh"

namespace keel::cuda {

struct Add {
  template <class V>
  KEEL_DEVICE V operator()(V total, const V& term) const {
    total += term;
    return total;
  }
};

struct Max {
  KEEL_DEVICE float operator()(float first, float second) const { return fmaxf(first, second); }
};

// The value of the lane whose number differs from this one's in the bits of `distance`.
template <class V>
KEEL_DEVICE V exchange(V value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFF, value, distance);
}

KEEL_DEVICE Floats<2> exchange(Floats<2> pair, int distance) {
  return {{exchange(pair[0], distance), exchange(pair[1], distance)}};
}

// Over each group of kLanes neighbouring lanes. The whole warp must call it.
template <int kLanes, class V, class Combine>
KEEL_DEVICE V reduce_lanes(V value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value = combine(value, exchange(value, distance));
  return value;
}

// The shared memory that `reduce_block` needs: one value of up to 8 bytes for each warp.
inline constexpr size_t kReduceBytes = kWarp * sizeof(double);

template <class V, class Combine>
KEEL_DEVICE V reduce_block(V value, Combine combine) {
  value = reduce_lanes<kWarp>(value, combine);
  const int warps = block_threads() / kWarp;
  if (warps == 1) return value;

  V* by_warp = ptx::shared_memory<V>();
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll 4
  for (int warp = 1; warp < warps; ++warp) value = combine(value, by_warp[warp]);
  __syncthreads();  // the next reduction overwrites `by_warp`
  return value;
}

}  // namespace keel::cuda
