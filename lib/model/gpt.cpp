#include "model/gpt.hpp"

#include "core/activity.hpp"

namespace keel {
namespace {

std::vector<Block> make_blocks(Catalog& catalog, const Architecture& model) {
  std::vector<Block> blocks;
  blocks.reserve(model.num_layers);
  for (int64_t layer = 0; layer < model.num_layers; ++layer) blocks.emplace_back(catalog, model, layer);
  return blocks;
}

}  // namespace

Gpt::Gpt(const Architecture& model, const Layout& layout, int tensor_rank)
    : catalog_(layout, tensor_rank),
      embedding_(catalog_, model),
      blocks_(make_blocks(catalog_, model)),
      head_(catalog_, model, embedding_) {}

void Gpt::run(const Pass& pass, const Tokens& tokens) const {
  using activity::Phase;
  const Phase forward = pass.training() ? Phase::forward : Phase::evaluation;
  std::vector<Block::Saved> saved(blocks_.size());

  activity::set_phase(forward);
  Stream stream{.branch = embedding_.forward(pass, tokens)};
  for (int64_t layer = 0; layer < std::ssize(blocks_); ++layer) {
    activity::set_phase(forward, layer);
    stream = blocks_[layer].forward(pass, std::move(stream), saved[layer]);
    if (!pass.training()) saved[layer] = {};
  }
  activity::set_phase(forward);
  Stream d_stream = head_.forward_and_backward(pass, std::move(stream), tokens.targets);
  if (!pass.training()) return;

  for (int64_t layer = std::ssize(blocks_) - 1; layer >= 0; --layer) {
    activity::set_phase(Phase::backward, layer);
    d_stream = blocks_[layer].backward(pass, std::move(saved[layer]), std::move(d_stream));
  }
  activity::set_phase(Phase::backward);
  embedding_.backward(pass, tokens, d_stream.branch);
}

double flops_per_token(const Architecture& model, int64_t seq_length) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const int64_t projections = 2 * (model.num_heads + model.num_kv_heads) * model.head_size +
                              (model.activation == ActivationKind::swiglu ? 3 : 2) * model.ffn_hidden_size;
  const double block =
      real(model.hidden_size) * real(projections) + real(model.num_heads * model.head_size) * real(seq_length);
  return 6 * (real(model.num_layers) * block + real(model.hidden_size) * real(model.vocab_size));
}

}  // namespace keel
