#pragma once

#include <vector>

#include "model/linear.hpp"

namespace keel {

// Causal self-attention. Each tensor rank has some of the heads.
class Attention {
 public:
  struct Saved {
    Tensor input;
    Tensor qkv;  // after RoPE
    op::AttentionOutputs result;
  };

  Attention(Catalog& catalog, const std::string& name, const Architecture& model, int64_t layer);

  Tensor forward(const Pass& pass, const Tensor& x, Saved& saved) const;
  Tensor backward(const Pass& pass, Saved saved, const Tensor& d_y) const;

 private:
  Tensor queries(const Tensor& qkv) const { return qkv.col_range(0, heads_ * head_size_); }
  Tensor keys(const Tensor& qkv) const { return qkv.col_range(heads_ * head_size_, kv_heads_ * head_size_); }
  Tensor values(const Tensor& qkv) const {
    return qkv.col_range((heads_ + kv_heads_) * head_size_, kv_heads_ * head_size_);
  }
  op::AttentionInputs inputs(const Pass& pass, const Tensor& qkv) const;
  void rotate(const Pass& pass, const Tensor& qkv, bool backward) const;

  int64_t layer_;
  int64_t head_size_;
  int64_t heads_;  // this rank's, as are the next two
  int64_t kv_heads_;
  int64_t first_head_;
  ColumnLinear qkv_;
  RowLinear output_;
};

// The contents of op::Rope's table. Angles are float64: in fp32, position 131,071 would be off by a hundredth.
std::vector<float> rope_table(const Architecture& model, int64_t positions);

}  // namespace keel
