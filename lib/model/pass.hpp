#pragma once

#include <utility>

#include "backend/device.hpp"
#include "comm/mesh.hpp"
#include "model/weights.hpp"

namespace keel {

// A tensor that a collective is still filling.
class [[nodiscard]] Arriving {
 public:
  explicit Arriving(Tensor tensor, Pending pending = {}) : tensor_(std::move(tensor)), pending_(std::move(pending)) {}

  Tensor wait() {
    pending_.wait();
    return std::move(tensor_);
  }

 private:
  Tensor tensor_;
  Pending pending_;
};

// int32 [tokens] each, as in a MicroBatch.
struct Tokens {
  Tensor inputs;
  Tensor targets;
  Tensor by_id;
};

// What one micro-batch's trip through the model needs beyond the model itself.
//
// The residual stream holds all of the micro-batch's tokens on every tensor rank; with sequence parallelism, only this
// rank's run of them. Layers move between the stream and their own split work through `gather` and `reduce` alone.
struct Pass {
  Device& device;
  const Mesh& mesh;
  Weights& weights;
  DType dtype;
  int64_t samples = 0;
  int64_t seq_length = 0;
  Tensor rope_table;  // for rotary positions
  Tensor loss_sum;    // fp64 [1]: the tokens' losses are added to it

  // The rest is for training.
  Tensor state;  // a PassState; left out in evaluation
  uint64_t seed = 0;
  float branch_dropout = 0;
  float attention_dropout = 0;
  bool deterministic = false;
  bool last_of_step = false;
  Tensor max_logits;  // optional, fp32 [layers, all heads]

  bool training() const { return static_cast<bool>(state); }
  int64_t tokens() const { return samples * seq_length; }
  Tensor empty(int64_t rows, int64_t cols) const { return device.empty(dtype, rows, cols); }

  op::TokenRows stream_rows() const;
  op::Dropout dropout(float probability, Purpose purpose, int64_t site) const;

  // This pass adds no more to the bucket's gradient.
  void finish_gradient(int bucket) const {
    if (last_of_step) weights.start_reduction(bucket);
  }

  // All tokens, from the stream.
  Arriving gather(const Tensor& stream) const;
  // The stream, from every tensor rank's term for all tokens. It uses up `partial`.
  Arriving reduce(const Tensor& partial) const;
};

}  // namespace keel
