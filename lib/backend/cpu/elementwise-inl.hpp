// Fills, sums, RoPE and the optimizer's update.

template <class T>
void run(const op::Fill& op, const Tensor& /*scratch*/) {
  const int64_t width = size_of(op.out.dtype());
  in_shares(op.out.size(), 1, [&](Share share) {
    if (op.value == 0) {
      std::memset(op.out.data() + share.begin * width, 0, (share.end - share.begin) * width);
    } else {
      std::fill(op.out.data<float>() + share.begin, op.out.data<float>() + share.end, op.value);
    }
  });
}

template <class T>
void run(const op::Round& op, const Tensor& /*scratch*/) {
  in_shares(op.x.size(), 1, [&](Share share) HWY_ATTR {
    convert(op.x.data<float>() + share.begin, op.out.data<T>() + share.begin, share.end - share.begin);
  });
}

template <class T>
void run(const op::Sum& op, const Tensor& scratch) {
  constexpr int64_t kBlock = 32 * kLanes;  // short sums in fp32, and theirs in fp64
  const float* x = op.x.data<float>();
  const int shares = in_shares(op.x.size(), 1, [&](Share share) HWY_ATTR {
    double total = 0;
    for (int64_t block = share.begin; block < share.end; block += kBlock) {
      Vec sum = splat(0);
      each_vector(block, std::min(block + kBlock, share.end),
                  [&](Lanes at) HWY_ATTR { sum = hn::MulAdd(at.get(x), op.squares ? at.get(x) : splat(1), sum); });
      total += sum_of(sum);
    }
    scratch.data<double>()[share.index] = total;
  });
  for (int share = 0; share < shares; ++share) *op.total.data<double>() += scratch.data<double>()[share];
}

template <class T>
void run(const op::BiasGradient& op, const Tensor& scratch) {
  const int64_t cols = op.d_out.cols();
  const int shares = in_shares(op.d_out.rows(), cols, [&](Share share) HWY_ATTR {
    float* sums = scratch.data<float>() + share.index * sums_stride(cols);
    std::fill_n(sums, cols, 0.0F);
    for (int64_t row = share.begin; row < share.end; ++row) {
      const T* d_out = op.d_out.row<T>(row);
      each_vector(0, cols, [&](Lanes at) HWY_ATTR { at.add(sums, at.get(d_out)); });
    }
  });
  add_shares(scratch.data<float>(), shares, sums_stride(cols), op.d_bias);
}

template <class T>
void run(const op::Rope& op, const Tensor& /*scratch*/) {
  const int64_t half = op.table.cols() / 2;
  each_row(op.x.rows(), op.x.cols(), [&](int64_t row) HWY_ATTR {
    const float* cosines = op.table.row<float>((op.rows.first_token + row) % op.rows.seq_length);
    const Vec direction = splat(op.backward ? -1 : 1);
    for (T *head = op.x.row<T>(row), *end = head + op.x.cols(); head < end; head += 2 * half) {
      each_vector(0, half, [&](Lanes at) HWY_ATTR {
        const Vec cosine = at.get(cosines);
        const Vec sine = at.get(cosines + half) * direction;
        const Vec x = at.get(head);
        const Vec y = at.get(head + half);
        at.set(head, hn::NegMulAdd(y, sine, x * cosine));
        at.set(head + half, hn::MulAdd(x, sine, y * cosine));
      });
    }
  });
}

template <class T>
void update(const op::AdamW& op, int64_t begin, int64_t end, float decay) {
  const op::AdamW::Factors f = op.factors;
  auto* gradient = op.gradient.data<float>();
  auto* master = op.master.data<float>();
  auto* first_moment = op.first_moment.data<float>();
  auto* second_moment = op.second_moment.data<float>();
  T* working = op.working.data<T>();
  // The moments of a row that gets no gradient decay for ever, and arithmetic on subnormals is many times slower.
  const auto flushed = [](Vec v) HWY_ATTR { return hn::IfThenZeroElse(hn::Abs(v) < splat(1e-36F), v); };
  each_vector(begin, end, [&](Lanes at) HWY_ATTR {
    const Vec g = at.get(gradient) * splat(f.gradient_scale);
    const Vec m = hn::MulAdd(at.get(first_moment), splat(f.beta1), g * splat(f.one_minus_beta1));
    const Vec v = hn::MulAdd(at.get(second_moment), splat(f.beta2), g * g * splat(f.one_minus_beta2));
    const Vec direction = m / hn::MulAdd(hn::Sqrt(v), splat(f.second_correction), splat(f.eps));
    const Vec weight = hn::NegMulAdd(direction, splat(f.step_size), at.get(master) * splat(decay));
    at.set(gradient, splat(0));
    at.set(first_moment, flushed(m));
    at.set(second_moment, flushed(v));
    at.set(master, weight);
    if (working != nullptr) at.set(working, weight);
  });
}

template <class T>
void run(const op::AdamW& op, const Tensor& /*scratch*/) {
  in_shares(op.master.size(), 4, [&](Share share) HWY_ATTR {
    const int64_t boundary = std::clamp(op.decayed, share.begin, share.end);
    update<T>(op, share.begin, boundary, op.factors.decay);
    update<T>(op, boundary, share.end, 1);
  });
}
