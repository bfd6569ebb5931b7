#pragma once

#include <string>
#include <vector>

#include "model/pass.hpp"
#include "recipe/settings.hpp"

namespace keel {

// From the residual stream to several outputs side by side, in one matmul. Each tensor rank makes some of each
// output's columns, for all tokens.
class ColumnLinear {
 public:
  struct Output {
    std::string name;
    int64_t size = 0;
    int copies = 1;  // see Split
  };

  ColumnLinear(Catalog& catalog, int64_t inputs, const std::vector<Output>& outputs, bool biased);

  Tensor forward(const Pass& pass, const Tensor& x) const;
  Tensor backward(const Pass& pass, const Tensor& x, const Tensor& d_y) const;

 private:
  Slot weight_;
  Slot bias_;
};

// Back to the residual stream. Each tensor rank holds some of the input's columns, and their products are summed.
class RowLinear {
 public:
  RowLinear(Catalog& catalog, const std::string& name, int64_t inputs, const Architecture& model);

  Tensor forward(const Pass& pass, const Tensor& x) const;
  Tensor backward(const Pass& pass, const Tensor& x, const Tensor& d_y) const;

 private:
  Slot weight_;
  Slot bias_;
};

}  // namespace keel
