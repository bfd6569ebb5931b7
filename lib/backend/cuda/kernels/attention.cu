// Chooses attention's kernels, and runs the small ones on either side of backward.

#include "backend/cuda/kernels/attention.cuh"

namespace keel::cuda {
namespace {

constexpr int kDeltaLanes = 8;  // the lanes that share one head of one token

// delta = dO . O, with O as it was before its rounding.
template <class T, int N>
__global__ void delta_kernel(AttentionArguments<T> attention, int64_t count) {
  const int64_t index = whole_grid().member / kDeltaLanes;
  const int64_t token = index / attention.heads;
  const int head = static_cast<int>(index % attention.heads);
  float delta = 0;
  if (index < count) {
    for (int col = lane_index() % kDeltaLanes * N; col < attention.value_size; col += kDeltaLanes * N) {
      const Floats<N> out = load_output<N>(attention, attention.out.at(token, head * attention.value_size + col));
      const Floats<N> d_out = load<N>(attention.d_out.at(token, head * attention.value_size + col));
#pragma unroll
      for (int i = 0; i < N; ++i) delta += out[i] * d_out[i];
    }
  }
  delta = reduce_lanes<kDeltaLanes>(delta, Add{});
  if (index >= count || lane_index() % kDeltaLanes != 0) return;
  const int length = attention.end_query - attention.first_query;
  attention.per_query(attention.delta, {static_cast<int>(token / length), head}).data[token % length] = delta;
}

template <class T>
__global__ void finish_d_q_kernel(Matrix<float> sum, float scale, Matrix<T> d_q, int64_t rows, int64_t cols) {
  for_each_cell<kVector>(
      rows, cols, [&](int64_t row, int64_t col) { store(d_q.at(row, col), load<kVector>(sum.at(row, col)) * scale); });
}

AttentionShape shape_of(const op::AttentionInputs& in) {
  narrow(in.heads * kMaxHeadSize, "heads x the largest head size");
  return {.samples = narrow(in.samples, "the count of samples"),
          .heads = static_cast<int>(in.heads),
          .kv_heads = static_cast<int>(in.kv_heads),
          .group = static_cast<int>(in.heads / in.kv_heads),
          .first_head = static_cast<int>(in.first_head),
          .key_size = static_cast<int>(in.key_size()),
          .value_size = static_cast<int>(in.value_size()),
          .first_query = static_cast<int>(in.mask.query_offset),
          .end_query = narrow(in.mask.query_offset + in.query_length(), "the last query's position"),
          .key_length = narrow(in.key_length(), "the count of keys"),
          .scale = in.scale,
          .scale_log2 = in.scale * kLog2E,
          .dropout = arguments_of(in.dropout)};
}

template <class T>
AttentionArguments<T> shared_arguments(const op::AttentionInputs& in, const op::AttentionOutputs& result) {
  AttentionArguments<T> arguments{shape_of(in)};
  arguments.q = Matrix<const T>(in.q);
  arguments.k = Matrix<const T>(in.k);
  arguments.v = Matrix<const T>(in.v);
  arguments.out = Matrix<T>(result.out);
  arguments.remainder = result.remainder.data<int8_t>();
  arguments.log_sum_exp = result.log_sum_exp.data<float>();
  return arguments;
}

bool takes_flash(const DeviceInfo& device, const op::AttentionInputs& in, const op::AttentionOutputs& result) {
  return suits_flash(device, in) && rows_aligned({in.q, in.k, in.v, result.out, result.remainder});
}

template <class T>
void run_flash_backward(const Context& context, const op::AttentionBackward& attention,
                        AttentionArguments<T> arguments) {
  if (attention.deterministic) return flash_backward(context.stream, arguments);
  const Tensor& d_q = attention.d_q;
  const Tensor sum = context.scratch.col_range(delta_bytes(attention.in), d_q.size() * size_of(DType::fp32))
                         .reinterpreted(DType::fp32)
                         .reshaped(d_q.rows(), d_q.cols());
  arguments.d_q_sum = Matrix<float>(sum);
  context.stream.zero(sum.data(), sum.bytes());
  flash_backward(context.stream, arguments);
  launch(context.stream, finish_d_q_kernel<T>, flat_grid(d_q.size() / kVector), arguments.d_q_sum, arguments.scale,
         arguments.d_q, d_q.rows(), d_q.cols());
}

}  // namespace

void run(const Context& context, const op::Attention& attention) {
  with_element(attention.in.q.dtype(), [&]<class T>(T) {
    AttentionArguments<T> arguments = shared_arguments<T>(attention.in, attention.result);
    arguments.max_logit = attention.max_logit.data<float>();
    if constexpr (sizeof(T) == 2) {
      if (takes_flash(context.device(), attention.in, attention.result))
        return flash_forward(context.stream, arguments);
    }
    general_forward(context.stream, arguments);
  });
}

void run(const Context& context, const op::AttentionBackward& attention) {
  const op::AttentionInputs& in = attention.in;
  const auto delta_inputs = {attention.result.out, attention.result.remainder, attention.d_out};
  with_vectors(in.q.dtype(), in.value_size(), delta_inputs, [&]<class T, int N>(T, Width<N>) {
    AttentionArguments<T> arguments = shared_arguments<T>(in, attention.result);
    arguments.d_out = Matrix<const T>(attention.d_out);
    arguments.d_q = Matrix<T>(attention.d_q);
    arguments.d_k = Matrix<T>(attention.d_k);
    arguments.d_v = Matrix<T>(attention.d_v);
    arguments.delta = context.scratch.data<float>();

    const int64_t deltas = in.q.rows() * in.heads;
    launch(context.stream, delta_kernel<T, N>, {ceil_div(deltas * kDeltaLanes, kFlatThreads), kFlatThreads}, arguments,
           deltas);
    if constexpr (sizeof(T) == 2) {
      if (takes_flash(context.device(), in, attention.result) &&
          rows_aligned({attention.d_out, attention.d_q, attention.d_k, attention.d_v})) {
        return run_flash_backward(context, attention, arguments);
      }
    }
    general_backward(context.stream, arguments);
  });
}

}  // namespace keel::cuda
