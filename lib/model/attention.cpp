#include "model/attention.hpp"

#include <cmath>

namespace keel {

Attention::Attention(Catalog& catalog, const std::string& name, const Architecture& model, int64_t layer)
    : layer_(layer),
      head_size_(model.head_size),
      heads_(model.num_heads / catalog.layout().tensor),
      kv_heads_(model.num_kv_heads * catalog.layout().kv_copies / catalog.layout().tensor),
      first_head_(heads_ * catalog.tensor_rank()),
      qkv_(catalog, model.hidden_size,
           {{name + ".query", model.num_heads * head_size_},
            {name + ".key", model.num_kv_heads * head_size_, catalog.layout().kv_copies},
            {name + ".value", model.num_kv_heads * head_size_, catalog.layout().kv_copies}},
           model.bias),
      output_(catalog, name + ".output", model.num_heads * head_size_, model) {}

Tensor Attention::forward(const Pass& pass, const Tensor& x, Saved& saved) const {
  saved.input = x;
  saved.qkv = qkv_.forward(pass, x);
  rotate(pass, saved.qkv, /*backward=*/false);

  const int64_t width = heads_ * head_size_;
  saved.result = {
      .out = pass.empty(pass.tokens(), width),
      .remainder = pass.dtype == DType::fp32 ? Tensor() : pass.device.empty(DType::byte, pass.tokens(), width),
      .log_sum_exp = pass.device.empty(DType::fp32, pass.samples * heads_, pass.seq_length)};
  const Tensor max_logit =
      pass.max_logits ? pass.max_logits.row_range(layer_, 1).col_range(first_head_, heads_) : Tensor();
  pass.device.run(op::Attention{.in = inputs(pass, saved.qkv), .result = saved.result, .max_logit = max_logit});
  return output_.forward(pass, saved.result.out);
}

Tensor Attention::backward(const Pass& pass, Saved saved, const Tensor& d_y) const {
  const Tensor d_qkv = pass.device.empty_like(saved.qkv);
  pass.device.run(op::AttentionBackward{.in = inputs(pass, saved.qkv),
                                        .result = saved.result,
                                        .d_out = output_.backward(pass, saved.result.out, d_y),
                                        .d_q = queries(d_qkv),
                                        .d_k = keys(d_qkv),
                                        .d_v = values(d_qkv),
                                        .deterministic = pass.deterministic});
  saved.qkv = {};
  saved.result = {};
  rotate(pass, d_qkv, /*backward=*/true);
  return qkv_.backward(pass, saved.input, d_qkv);
}

op::AttentionInputs Attention::inputs(const Pass& pass, const Tensor& qkv) const {
  return {.samples = pass.samples,
          .heads = heads_,
          .kv_heads = kv_heads_,
          .first_head = first_head_,
          .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(head_size_))),
          .dropout = pass.dropout(pass.attention_dropout, Purpose::attention_dropout, layer_),
          .q = queries(qkv),
          .k = keys(qkv),
          .v = values(qkv)};
}

void Attention::rotate(const Pass& pass, const Tensor& qkv, bool backward) const {
  if (!pass.rope_table) return;
  pass.device.run(op::Rope{.x = qkv.col_range(0, (heads_ + kv_heads_) * head_size_),
                           .table = pass.rope_table,
                           .rows = {.seq_length = pass.seq_length},
                           .backward = backward});
}

std::vector<float> rope_table(const Architecture& model, int64_t positions) {
  const int64_t half = model.head_size / 2;
  std::vector<float> table(positions * model.head_size);
  for (int64_t pair = 0; pair < half; ++pair) {
    const double frequency = std::pow(model.rope_theta, -static_cast<double>(pair) / static_cast<double>(half));
    for (int64_t position = 0; position < positions; ++position) {
      const double angle = static_cast<double>(position) * frequency;
      table[position * model.head_size + pair] = static_cast<float>(std::cos(angle));
      table[position * model.head_size + half + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace keel
