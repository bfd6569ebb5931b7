// The only file that knows oneDNN.

#include "backend/cpu/sgemm.hpp"

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

#include "core/error.hpp"

namespace keel::cpu {

void sgemm(int64_t rows, int64_t cols, int64_t depth, Operand a, Operand b, float* out, int64_t out_stride,
           bool accumulate) {
  const dnnl_status_t status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', rows, cols, depth, 1,
                                          a.data, a.stride, b.data, b.stride, accumulate ? 1 : 0, out, out_stride);
  if (status != dnnl_success) {
    throw RunError("oneDNN failed to multiply {0} x {2} by {2} x {1}: {3}", rows, cols, depth, dnnl_status2str(status));
  }
}

}  // namespace keel::cpu
