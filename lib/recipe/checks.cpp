// What must hold between keys. Each key's own range is in the table.

#include <algorithm>

#include "core/units.hpp"
#include "recipe/draft.hpp"
#include "recipe/types.hpp"

namespace keel::recipe {
namespace {

// Reports the message if `broken` and all of `names` are known. A setting that is not known may be 0.
template <class... Args>
void refuse_if(Draft& draft, bool broken, Draft::Names names, fmt::format_string<Args...> format, Args&&... args) {
  if (broken && draft.known(names)) draft.problems.add(draft.place(names), format, std::forward<Args>(args)...);
}

bool leaves_remainder(int64_t value, int64_t divisor) { return divisor > 0 && value % divisor != 0; }

void check_heads(Draft& draft) {
  const Architecture& a = draft.settings.model.architecture;
  refuse_if(draft, leaves_remainder(a.num_heads, a.num_kv_heads), {"model.num_kv_heads", "model.num_heads"},
            "'model.num_kv_heads' ({}) must divide 'model.num_heads' ({})", a.num_kv_heads, a.num_heads);
  const bool derived = draft.automatic.contains("model.head_size");
  const Draft::Names derived_from = {"model.num_heads", "model.hidden_size", "model.head_size"};
  if (derived && !draft.settings.model.from && leaves_remainder(a.hidden_size, a.num_heads)) {
    refuse_if(draft, true, derived_from,
              "'model.num_heads' ({}) must divide 'model.hidden_size' ({}), unless 'model.head_size' is set",
              a.num_heads, a.hidden_size);
    return;
  }
  refuse_if(draft, a.head_size > kMostHeadSize, derived_from,
            "the head size is {} ('model.hidden_size' {} over 'model.num_heads' {}), and may be at most {}",
            a.head_size, a.hidden_size, a.num_heads, kMostHeadSize);
  refuse_if(draft, a.positions == Positions::rope && a.head_size % 2 != 0,
            {"model.head_size", "model.num_heads", "model.hidden_size", "model.positions", "model.family"},
            "rotary positions need an even 'model.head_size', and it is {}", a.head_size);
}

void check_data(Draft& draft) {
  const Architecture& a = draft.settings.model.architecture;
  const DataSettings& data = draft.settings.data;
  refuse_if(draft, a.positions == Positions::learned && data.seq_length > a.max_positions,
            {"data.seq_length", "model.max_positions", "model.positions", "model.family"},
            "'data.seq_length' ({}) is more than 'model.max_positions' ({}), the number of learned positions",
            data.seq_length, a.max_positions);
  refuse_if(draft, a.vocab_size == 0, {"model.vocab_size", "data.tokenizer", "data.train"},
            "'model.vocab_size' must be given, since token files and 'random' have no tokenizer to take it from");
  refuse_if(draft, data.tokenizer == TokenizerKind::bytes && a.vocab_size < kByteVocabulary,
            {"model.vocab_size", "data.tokenizer"}, "'model.vocab_size' ({}) is less than the byte tokenizer's {}",
            a.vocab_size, kByteVocabulary);
  refuse_if(draft, !data.val.empty() && data.val_fraction > 0, {"data.val_fraction", "data.val"},
            "'data.val' and 'data.val_fraction' are both set; give data.val=null or data.val_fraction=0");
  refuse_if(draft, (!data.val.empty() || data.val_fraction > 0) && draft.settings.eval.tokens < data.seq_length,
            {"eval.tokens", "data.seq_length"}, "'eval.tokens' ({}) is less than one sample of 'data.seq_length' ({})",
            draft.settings.eval.tokens, data.seq_length);
}

void check_batch(Draft& draft) {
  const TrainSettings& train = draft.settings.train;
  const int64_t length = draft.settings.data.seq_length;
  const int64_t micro = train.micro_batch_size.value_or(1);
  refuse_if(draft, leaves_remainder(train.global_batch_size, micro),
            {"train.micro_batch_size", "train.global_batch_size"},
            "'train.micro_batch_size' ({}) must divide 'train.global_batch_size' ({})", micro, train.global_batch_size);
  refuse_if(draft, micro * length > kMost32, {"train.micro_batch_size", "data.seq_length"},
            "'train.micro_batch_size' ({}) x 'data.seq_length' ({}) must be under 2^31 tokens", micro, length);
  refuse_if(draft, train.steps > 0 && train.global_batch_size * length > kMost64 / train.steps,
            {"train.steps", "train.tokens", "train.global_batch_size", "data.seq_length"},
            "{} steps of {} sequences of {} tokens are more than 2^63 tokens", format_count(train.steps),
            format_count(train.global_batch_size), format_count(length));
}

void check_schedule(Draft& draft) {
  const OptimizerSettings& o = draft.settings.optimizer;
  refuse_if(draft, o.min_lr > o.lr, {"optimizer.min_lr", "optimizer.lr"},
            "'optimizer.min_lr' ({}) is more than 'optimizer.lr' ({})", o.min_lr, o.lr);
  if (o.schedule == Schedule::wsd) {
    refuse_if(draft, !o.cooldown_steps, {"optimizer.schedule", "optimizer.cooldown_steps"},
              "the wsd schedule needs 'optimizer.cooldown_steps', the length of its decay");
    refuse_if(draft, o.cooldown_steps && o.warmup_steps + *o.cooldown_steps > o.decay_end_step,
              {"optimizer.cooldown_steps", "optimizer.warmup_steps", "optimizer.decay_end_step", "train.steps"},
              "'optimizer.warmup_steps' ({}) and 'optimizer.cooldown_steps' ({}) do not fit in the {} steps up to "
              "the end of the decay",
              o.warmup_steps, o.cooldown_steps.value_or(0), o.decay_end_step);
  } else if (o.schedule != Schedule::constant && !draft.automatic.contains("optimizer.decay_end_step")) {
    // Left at `auto`, a recipe can be tried for a few steps without touching its warm-up.
    refuse_if(draft, o.warmup_steps >= o.decay_end_step, {"optimizer.decay_end_step", "optimizer.warmup_steps"},
              "'optimizer.decay_end_step' ({}) must come after 'optimizer.warmup_steps' ({})", o.decay_end_step,
              o.warmup_steps);
  }
}

void check_allowed_changes(Draft& draft) {
  const std::string place = draft.place({"run.allow_changes"});
  for (const std::string& name : draft.settings.run.allow_changes) {
    if (find_key(draft.keys, name) != nullptr || draft.problems.full()) continue;
    draft.problems.add(place, "'run.allow_changes' names the unknown key {}; {}", shown(name),
                       suggest_key(draft.keys, name).text);
  }
}

}  // namespace

bool Draft::known(Names names) const {
  return std::ranges::none_of(names, [this](std::string_view name) { return unknown.contains(name); });
}

std::string Draft::place(Names names) const {
  const GivenValue* last = nullptr;
  for (const std::string_view name : names) {
    const auto found = given.values.find(name);
    if (found == given.values.end() || automatic.contains(name)) continue;
    if (last == nullptr || found->second.layer > last->layer) last = &found->second;
  }
  return last != nullptr ? last->node.place : given.place;
}

void check_together(Draft& draft) {
  check_allowed_changes(draft);
  check_heads(draft);
  check_data(draft);
  check_batch(draft);
  check_schedule(draft);
}

}  // namespace keel::recipe
