#pragma once

#include "model/linear.hpp"

namespace keel {

class Mlp {
 public:
  struct Saved {
    Tensor input;
    Tensor preactivation;
    Tensor hidden;
  };

  Mlp(Catalog& catalog, const std::string& name, const Architecture& model);

  Tensor forward(const Pass& pass, const Tensor& x, Saved& saved) const;
  Tensor backward(const Pass& pass, Saved saved, const Tensor& d_y) const;

 private:
  ActivationKind kind_;
  ColumnLinear up_;  // for SwiGLU, gate and up
  RowLinear down_;
};

}  // namespace keel
