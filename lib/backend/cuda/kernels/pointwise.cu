// Kernels in which each vector of a row stands alone: activations, rotary positions and a repeated bias.

#include "backend/cuda/kernels/launch.cuh"

namespace keel::cuda {
namespace {

// A function's value and slope at one point. The compiler drops whichever is not used.
struct Curve {
  float value;
  float slope;
};

KEEL_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

KEEL_DEVICE Curve gelu(float x) {
  constexpr float kRootHalf = 0.70710678118654752F;
  constexpr float kPeakDensity = 0.39894228040143268F;
  const float below = 0.5F + 0.5F * erff(x * kRootHalf);
  return {x * below, below + x * kPeakDensity * fast_exp(-0.5F * x * x)};
}

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and loses nothing where u is negative.
KEEL_DEVICE Curve gelu_tanh(float x) {
  constexpr float kLinear = 2 * 0.79788456080286536F;
  constexpr float kCubic = kLinear * 0.044715F;
  const float gate = sigmoid(x * (kLinear + kCubic * x * x));
  return {x * gate, gate + x * gate * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
}

KEEL_DEVICE Curve silu(float x) {
  const float gate = sigmoid(x);
  return {x * gate, gate + x * gate * (1 - gate)};
}

template <class T, int N>
__global__ void activation_kernel(ActivationKind kind, Matrix<const T> x, Matrix<T> out, int64_t rows, int64_t cols) {
  for_each_cell<N>(rows, cols, [&](int64_t row, int64_t col) {
    Floats<N> values = load<N>(x.at(row, col));
    if (kind == ActivationKind::swiglu) {
      const Floats<N> up = load<N>(x.at(row, cols + col));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = silu(values[i]).value * up[i];
    } else if (kind == ActivationKind::gelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = gelu(values[i]).value;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = gelu_tanh(values[i]).value;
    }
    store(out.at(row, col), values);
  });
}

template <class T, int N>
__global__ void activation_backward_kernel(ActivationKind kind, Matrix<const T> x, Matrix<const T> d_out, Matrix<T> d_x,
                                           int64_t rows, int64_t cols) {
  for_each_cell<N>(rows, cols, [&](int64_t row, int64_t col) {
    const Floats<N> values = load<N>(x.at(row, col));
    Floats<N> gradient = load<N>(d_out.at(row, col));
    if (kind == ActivationKind::swiglu) {
      const Floats<N> up = load<N>(x.at(row, cols + col));
      Floats<N> d_up;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Curve gate = silu(values[i]);
        d_up[i] = gradient[i] * gate.value;
        gradient[i] *= up[i] * gate.slope;
      }
      store(d_x.at(row, cols + col), d_up);
    } else if (kind == ActivationKind::gelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) gradient[i] *= gelu(values[i]).slope;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) gradient[i] *= gelu_tanh(values[i]).slope;
    }
    store(d_x.at(row, col), gradient);
  });
}

template <class T, int N>
__global__ void rope_kernel(Matrix<T> x, int64_t rows, int64_t pairs, Matrix<const float> table, int half,
                            op::TokenRows tokens, float direction) {
  for_each_cell<N>(rows, pairs, [&](int64_t row, int64_t pair) {
    const int angle = static_cast<int>(pair) % half;
    const float* cosines = table.at((tokens.first_token + row) % tokens.seq_length, angle);
    const Floats<N> cosine = load<N>(cosines);
    const Floats<N> sine = load<N>(cosines + half) * direction;
    T* first = x.at(row, 2 * pair - angle);
    const Floats<N> along = load<N>(first);
    const Floats<N> across = load<N>(first + half);
    Floats<N> turned_along;
    Floats<N> turned_across;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      turned_along[i] = along[i] * cosine[i] - across[i] * sine[i];
      turned_across[i] = across[i] * cosine[i] + along[i] * sine[i];
    }
    store(first, turned_along);
    store(first + half, turned_across);
  });
}

template <class T, int N>
__global__ void repeat_row_kernel(const T* values, Matrix<T> out, int64_t rows, int64_t cols) {
  for_each_cell<N>(rows, cols, [&](int64_t row, int64_t col) {
    store(out.at(row, col), values != nullptr ? load_packed<N>(values + col) : Packed<T, N>{});
  });
}

}  // namespace

void run(const Context& context, const op::Activation& activation) {
  const Tensor& out = activation.out;
  with_vectors(out.dtype(), out.cols(), {activation.x, out}, [&]<class T, int N>(T, Width<N>) {
    launch(context.stream, activation_kernel<T, N>, flat_grid(out.size() / N), activation.kind,
           Matrix<const T>(activation.x), Matrix<T>(out), out.rows(), out.cols());
  });
}

void run(const Context& context, const op::ActivationBackward& activation) {
  const Tensor& d_out = activation.d_out;
  with_vectors(d_out.dtype(), d_out.cols(), {activation.x, d_out, activation.d_x}, [&]<class T, int N>(T, Width<N>) {
    launch(context.stream, activation_backward_kernel<T, N>, flat_grid(d_out.size() / N), activation.kind,
           Matrix<const T>(activation.x), Matrix<const T>(d_out), Matrix<T>(activation.d_x), d_out.rows(),
           d_out.cols());
  });
}

void run(const Context& context, const op::Rope& rope) {
  const int half = narrow(rope.table.cols() / 2, "half of a head's size");
  const int64_t pairs = narrow(rope.x.cols() / 2, "the count of rotary pairs");
  with_vectors(rope.x.dtype(), half, {rope.x, rope.table}, [&]<class T, int N>(T, Width<N>) {
    launch(context.stream, rope_kernel<T, N>, flat_grid(rope.x.rows() * pairs / N), Matrix<T>(rope.x), rope.x.rows(),
           pairs, Matrix<const float>(rope.table), half, rope.rows, rope.backward ? -1.0F : 1.0F);
  });
}

void repeat_row(Stream& stream, const Tensor& row, const Tensor& out) {
  with_vectors(out.dtype(), out.cols(), {row, out}, [&]<class T, int N>(T, Width<N>) {
    launch(stream, repeat_row_kernel<T, N>, flat_grid(out.size() / N), row.data<T>(), Matrix<T>(out), out.rows(),
           out.cols());
  });
}

}  // namespace keel::cuda
