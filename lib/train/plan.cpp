#include "train/plan.hpp"

#include <algorithm>
#include <limits>

#include "backend/dry_backend.hpp"
#include "checkpoint/hf_config.hpp"
#include "core/activity.hpp"
#include "core/error.hpp"
#include "core/log.hpp"
#include "core/units.hpp"
#include "data/loader.hpp"

namespace keel {
namespace {

// A token's index within its micro-batch is an int32.
constexpr int64_t kMostTokensPerMicroBatch = std::numeric_limits<int32_t>::max();

class NoSamples final : public MicroBatchSource {
 public:
  const MicroBatch& next() override { return none_; }

 private:
  MicroBatch none_;
};

DType precision_on(const DeviceInfo& device, std::optional<DType> asked) {
  const bool gpu = device.kind == DeviceKind::cuda;
  const bool has_bf16 = !gpu || device.compute_capability >= 80;
  if (asked == DType::bf16 && !has_bf16) throw InputError("the {} has no bf16; use train.precision=fp32", device.name);
  return asked.value_or(gpu && has_bf16 ? DType::bf16 : DType::fp32);
}

// docs/memory.md sets these figures against measurements.
int64_t host_estimate(const Settings& settings, const DeviceInfo& device, int64_t micro_batch_size, int ranks) {
  const int64_t program = device.kind == DeviceKind::cpu ? (40 + 4 * int64_t{device.threads}) << 20 : 1 << 30;
  const int64_t collectives = ranks > 1 ? 16 << 20 : 0;
  // One loader for training and one for validation.
  return program + collectives + 2 * Loader::host_bytes(micro_batch_size, settings.data.seq_length);
}

// NCCL's buffers, for each of a rank's communicators.
int64_t collectives_estimate(const DeviceInfo& device, const Layout& layout) {
  if (device.kind == DeviceKind::cpu) return 0;
  const bool two_axes = layout.tensor > 1 && layout.data() > 1;
  const bool kv_groups = layout.kv_copies > 1 && layout.kv_copies < layout.tensor;
  return ((layout.ranks > 1 ? 1 : 0) + (two_axes ? 2 : 0) + (kv_groups ? 1 : 0)) * (int64_t{768} << 20);
}

std::vector<int64_t> divisors_of(int64_t count) {
  std::vector<int64_t> divisors;
  for (int64_t low = 1; low * low <= count; ++low) {
    if (count % low != 0) continue;
    divisors.push_back(low);
    if (low * low < count) divisors.push_back(count / low);
  }
  std::ranges::sort(divisors);
  return divisors;
}

}  // namespace

Planner::Planner(const Settings& settings, DeviceInfo device, const Layout& layout, int rank)
    : settings_(settings),
      device_(std::move(device)),
      layout_(layout),
      rank_(rank),
      dtype_(precision_on(device_, settings.train.precision)) {}

Plan Planner::plan() const {
  return settings_.train.micro_batch_size ? plan_with(*settings_.train.micro_batch_size) : largest_that_fits();
}

Plan Planner::plan_with(int64_t micro_batch_size) const {
  if (micro_batch_size * settings_.data.seq_length > kMostTokensPerMicroBatch) {
    throw InputError("a micro-batch of {} x {} tokens is beyond the limit of {}; lower train.micro_batch_size",
                     micro_batch_size, settings_.data.seq_length, format_count(kMostTokensPerMicroBatch));
  }
  const Choices choices{dtype_, micro_batch_size};
  DryBackend backend(device_);
  Device device(backend, Arena::kUnlimited);
  const Mesh mesh(layout_, rank_);
  Trainer trainer(device, mesh, settings_, choices);

  // A micro-batch frees all that it takes, so two stand for any number: one that only accumulates, and the last.
  NoSamples samples;
  const auto bytes_sent_with = [&](int64_t micro_batches) {
    const int64_t before = mesh.bytes_sent();
    trainer.step(1, samples, micro_batches, [] { return Requests(); });
    return mesh.bytes_sent() - before;
  };
  const int64_t with_one = bytes_sent_with(1);
  const int64_t each_further = trainer.micro_batches() > 1 ? bytes_sent_with(2) - with_one : 0;
  if (!settings_.data.val.empty() || settings_.data.val_fraction > 0) trainer.evaluate(samples, 1);
  activity::set_phase(activity::Phase::start_up);  // the dry run has moved it on

  return {.device = device_,
          .layout = layout_,
          .choices = choices,
          .parameters = trainer.catalog().parameter_count(),
          .arena = device.usage(),
          .bytes_sent_per_step = with_one + (trainer.micro_batches() - 1) * each_further,
          .reserve_bytes = device_.reserve_bytes + collectives_estimate(device_, layout_),
          .host_bytes = host_estimate(settings_, device_, micro_batch_size, layout_.ranks),
          .limit = settings_.train.memory_limit.value_or(device_.free_bytes)};
}

Plan Planner::largest_that_fits() const {
  Plan best = plan_with(1);
  for (const int64_t size : divisors_of(settings_.train.global_batch_size / layout_.data())) {
    if (size == 1) continue;
    if (size * settings_.data.seq_length > kMostTokensPerMicroBatch) break;
    Plan larger = plan_with(size);
    if (!larger.fits()) break;
    best = std::move(larger);
  }
  return best;
}

void Planner::judge(const Plan& plan) const {
  if (const auto reason = why_not_exportable(settings_.model.architecture); reason && rank_ == 0) {
    log::warn("keel export will refuse this model: {}", *reason);
  }
  if (plan.fits() && plan.needed() > device_.free_bytes && rank_ == 0) {
    log::warn("train.memory_limit admits {}, but only {} is free", format_bytes(plan.needed()),
              format_bytes(device_.free_bytes));
  }
  if (plan.fits()) return;
  const Plan smaller = largest_that_fits();
  const std::string remedy = smaller.fits()
                                 ? fmt::format("it fits with train.micro_batch_size={} ({})",
                                               smaller.choices.micro_batch_size, format_bytes(smaller.needed()))
                                 : "no micro-batch size fits, so use more ranks, a larger parallel.tensor, a shorter "
                                   "data.seq_length or a smaller model";
  throw MemoryError("this recipe needs {} per rank and {} {}; {}", format_bytes(plan.needed()),
                    format_bytes(plan.limit), settings_.train.memory_limit ? "is train.memory_limit" : "is free",
                    remedy);
}

}  // namespace keel
