#pragma once

#include <functional>
#include <vector>

#include "checkpoint/state_source.hpp"
#include "core/file.hpp"
#include "data/micro_batch.hpp"
#include "model/gpt.hpp"
#include "optim/optimizer.hpp"
#include "train/step_record.hpp"

namespace keel {

// What `auto` settles once the device is known.
struct Choices {
  DType dtype = DType::fp32;
  int64_t micro_batch_size = 1;
};

// The same on every rank.
struct StepResult {
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  bool skipped = false;
  std::vector<std::vector<float>> max_logits;  // by layer and head
  Requests requests;
};

// All that a run does on its device. The plan is this same code on a dry backend.
class Trainer {
 public:
  Trainer(Device& device, const Mesh& mesh, const Settings& settings, Choices choices);

  // Kinds of state that are left out stay zero.
  void load(StateSource& source, std::span<const StateKind> kinds, int64_t updates);
  void save(const Path& folder);

  // How many of them make a step on this rank.
  int64_t micro_batches() const { return rank_batch_size_ / choices_.micro_batch_size; }
  // `requests` is called as late as can be.
  StepResult step(int64_t step, MicroBatchSource& source, int64_t micro_batches,
                  const std::function<Requests()>& requests);
  // The sum of the losses on all ranks. Data-parallel ranks may differ in their count of micro-batches.
  double evaluate(MicroBatchSource& source, int64_t micro_batches);
  // Waits for all that is still under way.
  void finish();

  const Catalog& catalog() const { return gpt_.catalog(); }
  Weights& weights() { return weights_; }
  int64_t updates() const { return optimizer_.updates(); }

 private:
  Pass evaluation_pass();
  void upload_next(MicroBatchSource& source);

  Device& device_;
  const Mesh& mesh_;
  const Settings& settings_;
  Choices choices_;
  int64_t rank_batch_size_;
  Gpt gpt_;
  Weights weights_;
  Optimizer optimizer_;
  Tensor rope_table_;
  Tensor pass_state_;
  Tokens tokens_;
  StepRecord record_;
};

}  // namespace keel
