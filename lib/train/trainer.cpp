#include "train/trainer.hpp"

#include <cmath>

#include "checkpoint/checkpoint.hpp"
#include "core/activity.hpp"
#include "optim/schedule.hpp"

namespace keel {

using activity::Phase;

Trainer::Trainer(Device& device, const Mesh& mesh, const Settings& settings, Choices choices)
    : device_(device),
      mesh_(mesh),
      settings_(settings),
      choices_(choices),
      rank_batch_size_(settings.train.global_batch_size / mesh.data().size()),
      gpt_(settings.model.architecture, mesh.layout(), mesh.tensor().rank()),
      weights_(device, mesh, gpt_.catalog(), choices.dtype),
      optimizer_(device, weights_, settings.optimizer),
      pass_state_(device.empty(DType::byte, 1, sizeof(PassState))),
      record_(device, settings.stability.log_max_logit ? settings.model.architecture.num_layers : 0,
              settings.model.architecture.num_heads) {
  const Architecture& model = settings.model.architecture;
  const int64_t seq_length = settings.data.seq_length;
  const auto ids = [&] { return device.empty(DType::int32, 1, choices.micro_batch_size * seq_length); };
  tokens_ = {ids(), ids(), ids()};
  if (model.positions == Positions::rope) rope_table_ = device.empty(DType::fp32, seq_length, model.head_size);
}

void Trainer::load(StateSource& source, std::span<const StateKind> kinds, int64_t updates) {
  if (rope_table_) device_.upload(rope_table(settings_.model.architecture, rope_table_.rows()), rope_table_);
  load_state(source, kinds, device_, weights_, optimizer_);
  optimizer_.adopt_state(updates);
}

void Trainer::save(const Path& folder) { write_rank_file(folder, mesh_.all().rank(), device_, weights_, optimizer_); }

StepResult Trainer::step(int64_t step, MicroBatchSource& source, int64_t micro_batches,
                         const std::function<Requests()>& requests) {
  const auto step_tokens = static_cast<double>(settings_.train.global_batch_size * settings_.data.seq_length);
  Pass pass = evaluation_pass();
  pass.state = pass_state_;
  pass.seed = settings_.run.seed;
  pass.branch_dropout = static_cast<float>(settings_.model.dropout);
  pass.attention_dropout = static_cast<float>(settings_.model.attention_dropout);
  pass.deterministic = settings_.run.deterministic;
  pass.max_logits = record_.max_logits();

  record_.clear();
  for (int64_t index = 0; index < micro_batches; ++index) {
    const int64_t first_sample = mesh_.data().rank() * rank_batch_size_ + index * choices_.micro_batch_size;
    const PassState state{.step = static_cast<uint32_t>(step),
                          .first_sample = static_cast<uint32_t>(first_sample),
                          .gradient_scale = static_cast<float>(1 / step_tokens)};
    device_.upload(std::as_bytes(std::span(&state, 1)), pass_state_);
    upload_next(source);
    pass.last_of_step = index == micro_batches - 1;
    gpt_.run(pass, tokens_);
  }

  activity::set_phase(Phase::update);
  optimizer_.add_squared_norm(record_.squared_norm());
  StepRecord::Values record = record_.reduce_and_read(mesh_.all(), requests());
  StepResult result{.loss = record.loss_sum / step_tokens,
                    .grad_norm = std::sqrt(record.squared_norm),
                    .lr = learning_rate(settings_.optimizer, step),
                    .skipped = !std::isfinite(record.loss_sum + record.squared_norm),
                    .max_logits = std::move(record.max_logits),
                    .requests = record.requests};
  if (result.skipped) {
    optimizer_.skip();
  } else {
    optimizer_.update(result.lr, result.grad_norm);
  }
  return result;
}

double Trainer::evaluate(MicroBatchSource& source, int64_t micro_batches) {
  const Pass pass = evaluation_pass();
  record_.clear();
  for (int64_t index = 0; index < micro_batches; ++index) {
    upload_next(source);
    gpt_.run(pass, tokens_);
  }
  return record_.reduce_and_read(mesh_.all(), {}).loss_sum;
}

void Trainer::finish() {
  weights_.finish_gathers();
  device_.download<std::byte>(pass_state_);
}

Pass Trainer::evaluation_pass() {
  return {.device = device_,
          .mesh = mesh_,
          .weights = weights_,
          .dtype = choices_.dtype,
          .samples = choices_.micro_batch_size,
          .seq_length = settings_.data.seq_length,
          .rope_table = rope_table_,
          .loss_sum = record_.loss_sum()};
}

void Trainer::upload_next(MicroBatchSource& source) {
  activity::set_phase(Phase::input);
  const MicroBatch& batch = source.next();
  if (batch.samples == 0) return;  // a dry run's
  device_.upload(batch.inputs, tokens_.inputs);
  device_.upload(batch.targets, tokens_.targets);
  device_.upload(batch.by_id, tokens_.by_id);
}

}  // namespace keel
