#include "model/block.hpp"

namespace keel {

Block::Block(Catalog& catalog, const Architecture& model, int64_t layer)
    : Block(catalog, model, layer, "blocks." + std::to_string(layer)) {}

Block::Block(Catalog& catalog, const Architecture& model, int64_t layer, const std::string& name)
    : attention_norm_(catalog, name + ".attention_norm", model, 2 * layer),
      attention_(catalog, name + ".attention", model, layer),
      mlp_norm_(catalog, name + ".mlp_norm", model, 2 * layer + 1),
      mlp_(catalog, name + ".mlp", model),
      bucket_(catalog.close_bucket()) {}

Stream Block::forward(const Pass& pass, Stream stream, Saved& saved) const {
  const auto lease = pass.weights.lease(bucket_);
  Tensor x = attention_norm_.forward(pass, std::move(stream), saved.attention_norm);
  x = attention_.forward(pass, x, saved.attention);
  x = mlp_norm_.forward(pass, {.residual = saved.attention_norm.sum, .branch = x}, saved.mlp_norm);
  return {.residual = saved.mlp_norm.sum, .branch = mlp_.forward(pass, x, saved.mlp)};
}

Stream Block::backward(const Pass& pass, Saved saved, Stream d_stream) const {
  const auto lease = pass.weights.lease(bucket_);
  Tensor d_x = mlp_.backward(pass, std::move(saved.mlp), d_stream.branch);
  d_stream = mlp_norm_.backward(pass, std::move(saved.mlp_norm), d_x, d_stream.residual);
  d_x = attention_.backward(pass, std::move(saved.attention), d_stream.branch);
  d_stream = attention_norm_.backward(pass, std::move(saved.attention_norm), d_x, d_stream.residual);
  pass.finish_gradient(bucket_);
  return d_stream;
}

}  // namespace keel
