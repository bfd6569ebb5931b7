// The doctor's measurements: matmul speed, and what needs several ranks.

#include <algorithm>
#include <functional>

#include "backend/device.hpp"
#include "core/activity.hpp"
#include "core/normal.hpp"
#include "core/stopwatch.hpp"
#include "core/units.hpp"
#include "train/devices.hpp"
#include "train/doctor.hpp"

namespace keel {
namespace {

// Synchronous training runs at its slowest rank's pace.
constexpr double kSlowShare = 0.7;

// What rank r holds at element i before a collective. Sums of these are exact in fp32.
float marker(int rank, int64_t index) { return static_cast<float>((rank + 1) * (index % 7 + 1) % 251); }

void wait_for(Device& device, const Tensor& tensor) {
  device.download<std::byte>(tensor.reinterpreted(DType::byte).col_range(0, 1));
}

// The best of a few, since other work on the host only ever adds time.
double seconds_of(int repeats, const std::function<void()>& work) {
  double best = HUGE_VAL;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const Stopwatch clock;
    work();
    best = std::min(best, clock.seconds());
    activity::note_progress();
  }
  return best;
}

class CollectiveChecks {
 public:
  CollectiveChecks(Device& device, Communicator& ranks, World& world, int64_t elements_per_rank)
      : device_(device),
        ranks_(ranks),
        world_(world),
        whole_(device.empty(DType::fp32, 1, elements_per_rank * ranks.size())),
        first_own_(elements_per_rank * ranks.rank()),
        part_(whole_.col_range(first_own_, elements_per_rank)) {}

  std::vector<Finding> run() {
    std::vector<float> sums(7);
    std::vector<float> maxima(7);
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      for (int i = 0; i < 7; ++i) {
        sums[i] += marker(rank, i);
        maxima[i] = std::max(maxima[i], marker(rank, i));
      }
    }
    const auto sum = [&](int64_t i) { return sums[i % 7]; };
    const auto maximum = [&](int64_t i) { return maxima[i % 7]; };
    const auto owners = [&](int64_t i) { return marker(static_cast<int>(i / part_.size()), i); };
    return {check(
                "all_reduce_sum", [&] { return ranks_.all_reduce(whole_); }, sum),
            check(
                "all_reduce_max", [&] { return ranks_.all_reduce(whole_, Reduction::max); }, maximum),
            check(
                "reduce_scatter", [&] { return ranks_.reduce_scatter(whole_, part_); }, sum, /*only_own=*/true),
            check(
                "all_gather", [&] { return ranks_.all_gather(part_, whole_); }, owners)};
  }

 private:
  Finding check(const std::string& name, const std::function<Pending()>& start,
                const std::function<float(int64_t)>& expected, bool only_own = false) {
    std::vector<float> values(whole_.size());
    for (int64_t i = 0; i < whole_.size(); ++i) values[i] = marker(ranks_.rank(), i);
    device_.upload(values, whole_);
    const int64_t sent_before = ranks_.bytes_sent();
    start().wait();
    const int64_t sent = ranks_.bytes_sent() - sent_before;

    values = device_.download<float>(only_own ? part_ : whole_);
    bool right = true;
    for (int64_t i = 0; i < std::ssize(values); ++i) right &= values[i] == expected(i + (only_own ? first_own_ : 0));
    const std::vector<std::string> verdicts = world_.exchange(right ? "" : "wrong");
    if (const auto wrong = std::ranges::find(verdicts, "wrong"); wrong != verdicts.end()) {
      return {"collectives", name, false, fmt::format("rank {} got wrong values", wrong - verdicts.begin())};
    }

    const double seconds = seconds_of(3, [&] {
      start().wait();
      wait_for(device_, whole_);
    });
    return {"collectives", name, true,
            fmt::format("{:.3g} GB/s from each rank, on {}", static_cast<double>(sent) / seconds / 1e9,
                        format_bytes(whole_.bytes()))};
  }

  Device& device_;
  Communicator& ranks_;
  World& world_;
  Tensor whole_;
  int64_t first_own_;
  Tensor part_;
};

}  // namespace

double matmul_speed(Backend& backend) {
  const bool on_gpu = backend.info().kind == DeviceKind::cuda;
  const DType dtype = backend.info().compute_capability >= 80 ? DType::bf16 : DType::fp32;
  Device device(backend, int64_t{256} << 20);
  // Larger sizes until one takes long enough to time. Random values, because a GPU runs faster on zeros.
  for (int64_t size = 256;; size *= 2) {
    std::vector<float> values(size * size);
    fill_normal(stream_key(0, Purpose::self_check, 0), 0, 1, values);
    const Tensor exact = device.empty(DType::fp32, size, size);
    const Tensor x = device.empty(dtype, size, size);
    const Tensor out = device.empty_like(x);
    device.upload(values, exact);
    device.run(op::Round{.x = exact, .out = x});
    const int products = on_gpu ? 8 : 1;
    const double seconds = seconds_of(3, [&] {
      for (int i = 0; i < products; ++i) device.run(op::Matmul{.a = x, .b = x, .transpose_b = true, .out = out});
      wait_for(device, out);
    });
    if (seconds > 0.02 || size == 4096) return 2 * std::pow(static_cast<double>(size), 3) * products / seconds;
  }
}

Finding compare_speeds(const std::vector<double>& speeds, const std::vector<std::string>& hosts) {
  std::vector<double> sorted = speeds;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  std::string slow;
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    if (speeds[rank] >= kSlowShare * median) continue;
    slow += fmt::format("; rank {} on {} runs at {:.0f}% of that", rank, hosts[rank], 100 * speeds[rank] / median);
  }
  return {"ranks", "speed", slow.empty(),
          fmt::format("the median rank multiplies at {:.3g} TFLOP/s{}", median / 1e12, slow)};
}

std::vector<Finding> examine_ranks(Backend& backend, World& world) {
  std::vector<double> speeds;
  for (const std::string& speed : world.exchange(fmt::format("{}", matmul_speed(backend))))
    speeds.push_back(std::stod(speed));

  const int size = world.launch().size;
  const int64_t bytes = backend.info().kind == DeviceKind::cuda ? 128 << 20 : 32 << 20;
  Device device(backend, bytes);
  const Mesh mesh({.ranks = size}, world.launch().rank, collectives_for(backend, world));
  std::vector<Finding> findings =
      CollectiveChecks(device, mesh.all(), world, bytes / size_of(DType::fp32) / size).run();
  findings.push_back(compare_speeds(speeds, world.hosts()));
  world.exchange("");
  return findings;
}

}  // namespace keel
