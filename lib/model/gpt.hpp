#pragma once

#include <vector>

#include "model/block.hpp"
#include "model/embedding.hpp"
#include "model/head.hpp"

namespace keel {

// The model's structure, as one rank sees it. It needs no device: values live in Weights.
class Gpt {
 public:
  explicit Gpt(const Architecture& model, const Layout& layout = {}, int tensor_rank = 0);

  const Catalog& catalog() const { return catalog_; }

  // Adds the micro-batch's losses to the pass's sum and, in training, its gradients to the weights'.
  void run(const Pass& pass, const Tokens& tokens) const;

 private:
  Catalog catalog_;
  Embedding embedding_;
  std::vector<Block> blocks_;
  Head head_;
};

// Forward and backward, counting the causal half of attention, as Megatron-LM does.
double flops_per_token(const Architecture& model, int64_t seq_length);

}  // namespace keel
