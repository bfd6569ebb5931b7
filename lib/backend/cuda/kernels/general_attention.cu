// Attention in plain fp32 arithmetic, for all that the tensor-core kernels do not take. A block owns 64 rows and walks
// over the other side 64 at a time. Heads pass through shared memory 64 columns at a time, so any card has room.
// Weights are never rounded here, so one sum serves both the log-sum-exp and the output.

#include "backend/cuda/kernels/attention.cuh"

namespace keel::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kSide = 16;  // the threads form a square
constexpr int kThreads = kSide * kSide;
constexpr int kEach = kTile / kSide;
constexpr int kSlices = kMaxHeadSize / kTile;

// The padding puts neighbouring rows in different banks, and keeps them aligned for vectors.
using FloatTile = float[kTile][kTile + 4];

struct Tiles {
  FloatTile left;
  FloatTile right;
};

// A thread's 4 x 4 entries of a tile. Entry (i, j) is in row own_row(i). Among scores it is in column score_col(j),
// and in a slice of a head it is in column slice_col() + j.
using Patch = Floats<kEach>[kEach];
KEEL_DEVICE int own_row(int i) { return thread_index() / kSide + i * kSide; }
KEEL_DEVICE int score_col(int j) { return thread_index() % kSide + j * kSide; }
KEEL_DEVICE int slice_col() { return thread_index() % kSide * kEach; }

// The 64 rows from position `first`.
template <class T>
struct Strip {
  HeadRows<const T> rows;
  int first;
  int size;
};

template <class T>
KEEL_DEVICE void fill(FloatTile& tile, const Strip<T>& strip, int first_col) {
  const int col = thread_index() % kTile;
#pragma unroll 4
  for (int row = thread_index() / kTile; row < kTile; row += kThreads / kTile) {
    const bool present = first_col + col < strip.size && strip.rows.holds(strip.first + row);
    tile[row][col] = present ? load<1>(strip.rows.at(strip.first + row, first_col + col))[0] : 0;
  }
}

// dots += own other'. The terms come in the same order whichever side is `own`, so both passes get the same bits.
template <class T>
KEEL_DEVICE void add_dots(Patch& dots, const Strip<T>& own, const Strip<T>& other) {
  Tiles& tiles = *ptx::shared_memory<Tiles>();
  for (int first_col = 0; first_col < own.size; first_col += kTile) {
    __syncthreads();  // no thread still reads the tiles
    fill(tiles.left, own, first_col);
    fill(tiles.right, other, first_col);
    __syncthreads();
#pragma unroll 1
    for (int col = 0; col < min(kTile, own.size - first_col); col += 4) {
      Floats<4> rights[kEach];
#pragma unroll
      for (int j = 0; j < kEach; ++j) rights[j] = load<4>(&tiles.right[score_col(j)][col]);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const Floats<4> left = load<4>(&tiles.left[own_row(i)][col]);
#pragma unroll
        for (int j = 0; j < kEach; ++j) {
#pragma unroll
          for (int k = 0; k < 4; ++k) dots[i][j] += left[k] * rights[j][k];
        }
      }
    }
  }
}

// sums += weights other.
template <class T>
KEEL_DEVICE void add_weighted_rows(Patch (&sums)[kSlices], const Patch& weights, const Strip<T>& other) {
  Tiles& tiles = *ptx::shared_memory<Tiles>();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    if (slice * kTile >= other.size) break;
    __syncthreads();  // no thread still reads the tiles
#pragma unroll
    for (int entry = 0; entry < kEach * kEach; ++entry) {
      if (slice == 0)
        tiles.left[own_row(entry / kEach)][score_col(entry % kEach)] = weights[entry / kEach][entry % kEach];
    }
    fill(tiles.right, other, slice * kTile);
    __syncthreads();
    if (slice * kTile + slice_col() >= other.size) continue;
    Patch part = {};  // one running sum over thousands of keys would lose digits that delta needs
#pragma unroll 1
    for (int row = 0; row < kTile; row += 4) {
      Floats<kEach> rights[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) rights[k] = load<kEach>(&tiles.right[row + k][slice_col()]);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const Floats<4> left = load<4>(&tiles.left[own_row(i)][row]);
#pragma unroll
        for (int k = 0; k < 4; ++k) part[i] += rights[k] * left[k];
      }
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[slice][i] += part[i];
  }
}

// Calls write(row, col, value) for the thread's entries of its row i, which stands at `position`.
template <class T, class Write>
KEEL_DEVICE void write_row(const Patch (&sums)[kSlices], int i, float scale, const HeadRows<T>& rows, int position,
                           int size, Write write) {
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int col = slice * kTile + slice_col() + j;
      if (col < size) write(rows.at(position), col, Floats<1>{{sums[slice][i][j] * scale}});
    }
  }
}

// Where a tile of scores lies, and which way round.
struct ScoreTile {
  Head head;
  int first_query;
  int first_key;
  bool rows_are_queries;

  KEEL_DEVICE int query(int i, int j) const { return first_query + (rows_are_queries ? own_row(i) : score_col(j)); }
  KEEL_DEVICE int key(int i, int j) const { return first_key + (rows_are_queries ? score_col(j) : own_row(i)); }
};

class KeptEntries {
 public:
  KEEL_DEVICE KeptEntries(const AttentionShape& shape, const ScoreTile& tile) {
    if (!shape.drops()) return;
#pragma unroll 1
    for (int entry = 0; entry < kEach * kEach; ++entry) {
      const int query = tile.query(entry / kEach, entry % kEach);
      const int key = tile.key(entry / kEach, entry % kEach);
      const PhiloxWords draws = shape.draws(tile.head, query, key);
      // An index into `draws` that is not a constant would send them to local memory.
      uint32_t lost = 0;
#pragma unroll
      for (int word = 0; word < 4; ++word) lost |= uint32_t{draws.word[word] < shape.dropout.threshold} << word;
      dropped_ |= (lost >> attention_word(query, key) & 1) << entry;
    }
  }

  KEEL_DEVICE bool has(int i, int j) const { return (dropped_ >> (i * kEach + j) & 1) == 0; }

 private:
  uint32_t dropped_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    general_forward_kernel(AttentionArguments<T> attention, TileOrder order) {
  const auto [head, rank] = order.place();
  const int first_query = attention.first_tile() + order.query_tile(rank) * kTile;
  const Strip<T> queries{attention.queries(attention.q, head, attention.key_size), first_query, attention.key_size};
  const HeadRows<const T> keys = attention.keys(attention.k, attention.key_head(head), attention.key_size);
  const HeadRows<const T> values = attention.keys(attention.v, attention.key_head(head), attention.value_size);

  Floats<kEach> largest_dot{{-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
  Floats<kEach> total{};  // this thread's share
  Patch out[kSlices] = {};
  for (int key = 0; key < attention.keys_seen_by(first_query, kTile); key += kTile) {
    const ScoreTile tile{head, first_query, key, true};
    const KeptEntries kept(attention, tile);
    Patch scores = {};
    add_dots(scores, queries, Strip<T>{keys, key, attention.key_size});
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float largest = largest_dot[i];
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        if (tile.key(i, j) > attention.last_key_seen_by(tile.query(i, j))) scores[i][j] = -INFINITY;
        largest = fmaxf(largest, scores[i][j]);
      }
      largest = reduce_lanes<kSide>(largest, Max{});
      const float base = attention.logit(largest);
      const float rescale = attention.weight(largest_dot[i], base);
      largest_dot[i] = largest;
      total[i] *= rescale;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) out[slice][i] = out[slice][i] * rescale;
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        const float weight = attention.weight(scores[i][j], base);
        total[i] += weight;
        scores[i][j] = kept.has(i, j) ? weight : 0;
      }
    }
    add_weighted_rows(out, scores, Strip<T>{values, key, attention.value_size});
  }

  const HeadRows<float> log_sum_exp = attention.per_query(attention.log_sum_exp, head);
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float row_total = reduce_lanes<kSide>(total[i], Add{});
    const int query = first_query + own_row(i);
    if (!log_sum_exp.holds(query)) continue;
    if (score_col(0) == 0) *log_sum_exp.at(query) = attention.logit(largest_dot[i]) + log2f(row_total);
    largest = fmaxf(largest, largest_dot[i]);
    write_row(out, i, attention.dropout.keep_scale / row_total,
              attention.queries(attention.out, head, attention.value_size), query, attention.value_size,
              [&](T* row, int col, Floats<1> value) { store_output(attention, row, col, value); });
  }
  raise_max_logit(attention, head, largest);
}

enum class Gradient { queries, keys, values };

// Adds one tile of scores' share to the rows that the block owns.
template <Gradient kOf, class T>
KEEL_DEVICE void add_gradient(Patch (&sums)[kSlices], const AttentionArguments<T>& attention, Head head,
                              int first_query, int first_key) {
  constexpr bool kOwnsQueries = kOf == Gradient::queries;
  const int key_size = attention.key_size;
  const int value_size = attention.value_size;
  const Strip<T> q{attention.queries(attention.q, head, key_size), first_query, key_size};
  const Strip<T> d_out{attention.queries(attention.d_out, head, value_size), first_query, value_size};
  const Strip<T> k{attention.keys(attention.k, attention.key_head(head), key_size), first_key, key_size};
  const Strip<T> v{attention.keys(attention.v, attention.key_head(head), value_size), first_key, value_size};
  const ScoreTile tile{head, first_query, first_key, kOwnsQueries};
  const KeptEntries kept(attention, tile);

  Patch scores = {};
  Patch d_weights = {};
  add_dots(scores, kOwnsQueries ? q : k, kOwnsQueries ? k : q);
  if constexpr (kOf != Gradient::values) add_dots(d_weights, kOwnsQueries ? d_out : v, kOwnsQueries ? v : d_out);

  const HeadRows<float> log_sum_exp = attention.per_query(attention.log_sum_exp, head);
  const HeadRows<float> delta = attention.per_query(attention.delta, head);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int query = tile.query(i, j);
      const bool present = delta.holds(query);
      const bool seen = present && tile.key(i, j) <= attention.last_key_seen_by(query);
      const float weight = attention.weight(scores[i][j], present ? *log_sum_exp.at(query) : 0);
      const float keep = kept.has(i, j) ? attention.dropout.keep_scale : 0;
      const float factor = kOf == Gradient::values ? keep : d_weights[i][j] * keep - (present ? *delta.at(query) : 0);
      scores[i][j] = seen ? weight * factor : 0;
    }
  }
  add_weighted_rows(sums, scores, kOwnsQueries ? k : kOf == Gradient::keys ? q : d_out);
}

// One gradient at a time: two of the largest head size would not fit in registers.
template <class T, Gradient kOf>
__global__ void __launch_bounds__(kThreads, 1)
    general_backward_kernel(AttentionArguments<T> attention, TileOrder order) {
  const auto [head, rank] = order.place();
  const int size = kOf == Gradient::values ? attention.value_size : attention.key_size;
  Patch sums[kSlices] = {};
  HeadRows<T> rows{};
  int first = 0;
  if constexpr (kOf == Gradient::queries) {
    rows = attention.queries(attention.d_q, head, size);
    first = attention.first_tile() + order.query_tile(rank) * kTile;
    for (int key = 0; key < attention.keys_seen_by(first, kTile); key += kTile) {
      add_gradient<kOf>(sums, attention, head, first, key);
    }
  } else {
    rows = attention.keys(kOf == Gradient::keys ? attention.d_k : attention.d_v, head, size);
    first = rank * kTile;
    for (int reader = head.index * attention.group; reader < (head.index + 1) * attention.group; ++reader) {
      for (int query = max(first, attention.first_query); query < attention.end_query; query += kTile) {
        add_gradient<kOf>(sums, attention, {head.sample, reader}, query, first);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!rows.holds(first + own_row(i))) continue;
    write_row(sums, i, kOf == Gradient::values ? 1 : attention.scale, rows, first + own_row(i), size,
              [](T* row, int col, Floats<1> value) { store(row + col, value); });
  }
}

Grid grid_for(const TileOrder& order) { return {order.blocks(), kThreads, sizeof(Tiles)}; }

}  // namespace

template <class T>
void general_forward(Stream& stream, const AttentionArguments<T>& attention) {
  const TileOrder order(stream.device(), attention.samples, attention.heads, attention.query_tiles(kTile));
  launch(stream, general_forward_kernel<T>, grid_for(order), attention, order);
}

template <class T>
void general_backward(Stream& stream, const AttentionArguments<T>& attention) {
  const DeviceInfo& device = stream.device();
  const TileOrder by_queries(device, attention.samples, attention.heads, attention.query_tiles(kTile));
  const TileOrder by_keys(device, attention.samples, attention.kv_heads, ceil_div(attention.key_length, kTile));
  launch(stream, general_backward_kernel<T, Gradient::queries>, grid_for(by_queries), attention, by_queries);
  launch(stream, general_backward_kernel<T, Gradient::keys>, grid_for(by_keys), attention, by_keys);
  launch(stream, general_backward_kernel<T, Gradient::values>, grid_for(by_keys), attention, by_keys);
}

template void general_forward(Stream&, const AttentionArguments<float>&);
template void general_forward(Stream&, const AttentionArguments<Bf16>&);
template void general_backward(Stream&, const AttentionArguments<float>&);
template void general_backward(Stream&, const AttentionArguments<Bf16>&);

}  // namespace keel::cuda
