#pragma once

#include "model/attention.hpp"
#include "model/mlp.hpp"
#include "model/norm.hpp"

namespace keel {

class Block {
 public:
  struct Saved {
    Norm::Saved attention_norm;
    Attention::Saved attention;
    Norm::Saved mlp_norm;
    Mlp::Saved mlp;
  };

  Block(Catalog& catalog, const Architecture& model, int64_t layer);

  Stream forward(const Pass& pass, Stream stream, Saved& saved) const;
  Stream backward(const Pass& pass, Saved saved, Stream d_stream) const;

 private:
  Block(Catalog& catalog, const Architecture& model, int64_t layer, const std::string& name);

  Norm attention_norm_;
  Attention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
  int bucket_;
};

}  // namespace keel
