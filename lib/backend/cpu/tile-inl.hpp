// Products of fp32 tiles that fit the first-level cache, where a library call would spend its time packing.

// A left operand. Its elements are broadcast one by one, so a transposed tile costs nothing more.
struct Strided {
  const float* data;
  int64_t row_step;
  int64_t depth_step;
};

inline Strided plain(const float* data, int64_t stride) { return {data, stride, 1}; }
inline Strided transposed(const float* data, int64_t stride) { return {data, 1, stride}; }

struct TileProduct {
  float* out;  // [rows, cols]
  Strided a;
  const float* b;  // [depth, cols]
  int64_t rows;
  int64_t cols;  // a multiple of kQueryTile
  int64_t depth;
  bool accumulate = false;
};

// Six rows by two vectors of sums, and three operands, are AVX2's sixteen registers.
template <int Rows>
HWY_INLINE void multiply_strip(const TileProduct& product, int64_t first_row) {
  const int64_t cols = product.cols;
  const int64_t row_step = product.a.row_step;
  for (int64_t col = 0; col < cols; col += 2 * kLanes) {
    float* out = product.out + first_row * cols + col;
    const float* a = product.a.data + first_row * row_step;
    const float* b = product.b + col;
    Vec sums[2 * Rows];
#pragma GCC unroll 12
    for (int i = 0; i < 2 * Rows; ++i) sums[i] = splat(0);
    for (int64_t k = 0; k < product.depth; ++k, a += product.a.depth_step, b += cols) {
      const Vec left = load(b);
      const Vec right = load(b + kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < Rows; ++row) {
        const Vec factor = splat(a[row * row_step]);
        sums[2 * row] = hn::MulAdd(factor, left, sums[2 * row]);
        sums[2 * row + 1] = hn::MulAdd(factor, right, sums[2 * row + 1]);
      }
    }
    // Added last: one running sum over thousands of keys would lose digits that delta needs.
#pragma GCC unroll 12
    for (int i = 0; i < 2 * Rows; ++i) {
      float* to = out + i / 2 * cols + i % 2 * kLanes;
      store(product.accumulate ? load(to) + sums[i] : sums[i], to);
    }
  }
}

HWY_NOINLINE inline void multiply(const TileProduct product) {
  int64_t row = 0;
  // Four rows still hide the latency of a multiply-add; two do not, so eight are done as four and four.
  for (; product.rows - row >= 6 && product.rows - row != 8; row += 6) multiply_strip<6>(product, row);
  for (; product.rows - row >= 4; row += 4) multiply_strip<4>(product, row);
  for (; row < product.rows; ++row) multiply_strip<1>(product, row);
}

// to[c][r] = from[r][c]
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                      int64_t cols) {
  for (int64_t r = 0; r < rows; ++r) {
#pragma GCC unroll 8
    for (int64_t c = 0; c < cols; ++c) to[c * to_stride + r] = from[r * from_stride + c];
  }
}
