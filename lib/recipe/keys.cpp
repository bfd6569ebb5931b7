#include "recipe/keys.hpp"

#include <algorithm>
#include <iterator>
#include <type_traits>

#include "recipe/source_type.hpp"
#include "recipe/types.hpp"

namespace keel::recipe {
namespace {

// With these, a model's bytes stay far below 2^63.
constexpr int64_t kMostLayers = 4096;
constexpr int64_t kMostHeads = 4096;
constexpr int64_t kMostHidden = 131'072;
constexpr int64_t kMostFfnHidden = 1'048'576;
constexpr int64_t kMostVocabulary = 1'000'000'000;

template <class T>
Field plain(T& field, const Type<T>& type) {
  const auto read = [&field, parse = type.read](const YamlNode& node, Problems& problems) {
    std::optional<T> value = parse(node, problems);
    if (value) field = std::move(*value);
    return value.has_value();
  };
  return {type.accepts, read, [&field, write = type.write] { return write(field); }};
}

// `word` is "null" or "auto", and leaves the field empty.
template <class T>
Field optional(std::optional<T>& field, const Type<T>& type, const std::string& word) {
  const auto read = [&field, word, parse = type.read](const YamlNode& node, Problems& problems) {
    const bool empty = word == "null" ? node.kind == YamlNode::Kind::null : node.is(word);
    field = empty ? std::nullopt : parse(node, problems);
    return empty || field.has_value();
  };
  return {type.accepts + ", or " + word, read,
          [&field, word, write = type.write] { return field ? write(*field) : word; }};
}

// `automatic` gives the value of `auto`. It meets zeros where the keys that it uses have mistakes.
template <class T>
Field settled(T& field, const Type<T>& type, const std::type_identity_t<std::function<T()>>& automatic) {
  Field result = plain(field, type);
  result.accepts += ", or auto";
  result.settle = [&field, automatic] { field = automatic(); };
  return result;
}

// Two fields that one key sets.
Field betas(OptimizerSettings& optimizer) {
  const auto read = [&optimizer](const YamlNode& node, Problems& problems) {
    const auto pair = two_fractions().read(node, problems);
    if (pair) std::tie(optimizer.beta1, optimizer.beta2) = std::pair((*pair)[0], (*pair)[1]);
    return pair.has_value();
  };
  return {two_fractions().accepts, read, [&optimizer] {
            return two_fractions().write({optimizer.beta1, optimizer.beta2});
          }};
}

// `null` leaves 0, and the loader then works the steps out from the tokens.
Field steps(int64_t& field) {
  Field result = plain(field, count(1, kMost32));
  result.read = [read = result.read](const YamlNode& node, Problems& problems) {
    return node.kind == YamlNode::Kind::null || read(node, problems);
  };
  return result;
}

std::vector<Key> run_keys(RunSettings& run) {
  using enum Role;
  return {
      {"run.dir", "runs/<recipe name>", operation, plain(run.dir, text("a path")),
       "The folder for metrics and checkpoints. Never inherited through `extends`."},
      {"run.resume", "auto", operation, plain(run.resume, choice<Resume>({"auto", "never", "must"})),
       "Whether to carry on from a checkpoint in `run.dir`; `auto` does if there is one."},
      {"run.from", "null", operation, optional(run.from, text("a path"), "null"),
       "A checkpoint or run folder to branch from: its weights, optimizer, step and data position."},
      {"run.allow_changes", "[]", operation, plain(run.allow_changes, names("a list of keys")),
       "Training settings that may differ from the checkpoint's on resume."},
      {"run.seed", "1234", training, plain(run.seed, count(0, kMost64)),
       "Decides the initial weights, the sample order and dropout."},
      {"run.device", "auto", operation, optional(run.device, choice<DeviceKind>({"cpu", "cuda"}), "auto"),
       "`auto` takes a GPU if there is one. One that is present but unusable is an error."},
      {"run.threads", "auto", operation, optional(run.threads, count(1, 4096), "auto"),
       "CPU threads; `auto` is the rank's share of the cores."},
      {"run.deterministic", "false", operation, plain(run.deterministic, boolean()),
       "Bit-identical reruns on a GPU too. The CPU always gives them, for one thread count."},
      {"run.stall_timeout", "10m", operation, plain(run.stall_timeout, duration()),
       "This long without progress ends the run, with a report."},
      {"run.stop_at_step", "null", operation, optional(run.stop_at_step, count(1, kMost32), "null"),
       "Save and stop after this step, leaving the schedule as it is."},
  };
}

std::vector<Key> model_keys(ModelSettings& model, const DataSettings& data) {
  using enum Role;
  Architecture& a = model.architecture;
  const auto by_family = [&a](auto gpt2, auto llama) {
    return [&a, gpt2, llama] { return a.family == Family::gpt2 ? gpt2 : llama; };
  };
  const auto head_size = [&a] { return a.num_heads > 0 ? a.hidden_size / a.num_heads : 0; };
  const auto ffn_hidden_size = [&a] {
    if (a.activation != ActivationKind::swiglu) return 4 * a.hidden_size;
    return std::max<int64_t>(8 * a.hidden_size / 3 / 64, 1) * 64;
  };
  const auto vocab_size = [&data] { return data.tokenizer == TokenizerKind::bytes ? kByteVocabulary : 0; };
  return {
      {"model.from", "null", operation, optional(model.from, text("a path"), "null"),
       "A run folder, checkpoint or Hugging Face folder: its architecture and weights, with a fresh optimizer."},
      {"model.family", "gpt2", architecture, plain(a.family, choice<Family>({"gpt2", "llama"})),
       "Gives the switches their `auto`, as in transformers."},
      {"model.num_layers", "", architecture, plain(a.num_layers, count(1, kMostLayers)), "Transformer blocks."},
      {"model.hidden_size", "", architecture, plain(a.hidden_size, count(1, kMostHidden)),
       "Width of the residual stream."},
      {"model.num_heads", "", architecture, plain(a.num_heads, count(1, kMostHeads)), "Query heads."},
      {"model.num_kv_heads", "auto", architecture,
       settled(a.num_kv_heads, count(1, kMostHeads), [&a] { return a.num_heads; }),
       "Key and value heads, which must divide `num_heads`; `auto` is `num_heads`."},
      {"model.head_size", "auto", architecture, settled(a.head_size, count(1, kMostHeadSize), head_size),
       "`auto` is `hidden_size / num_heads`. Rotary positions need it even."},
      {"model.activation", "auto", architecture,
       settled(a.activation, choice<ActivationKind>({"gelu", "gelu_tanh", "swiglu"}),
               by_family(ActivationKind::gelu_tanh, ActivationKind::swiglu)),
       "gpt2: `gelu_tanh`; llama: `swiglu`."},
      {"model.ffn_hidden_size", "auto", architecture,
       settled(a.ffn_hidden_size, count(1, kMostFfnHidden), ffn_hidden_size),
       "`auto` is 4 x `hidden_size`; for `swiglu` 8/3 x, rounded down to a multiple of 64 (at least 64)."},
      {"model.vocab_size", "auto", architecture, settled(a.vocab_size, count(1, kMostVocabulary), vocab_size),
       "`auto` is the tokenizer's; needed where there is none. Padding is internal, and never counted."},
      {"model.max_positions", "auto", architecture,
       settled(a.max_positions, count(1, kMost32), [&data] { return data.seq_length; }),
       "Rows of the learned position table; `auto` is `data.seq_length`."},
      {"model.positions", "auto", architecture,
       settled(a.positions, choice<Positions>({"learned", "rope"}), by_family(Positions::learned, Positions::rope)),
       "gpt2: `learned`; llama: `rope`."},
      {"model.rope_theta", "auto", training, settled(a.rope_theta, positive(), [] { return kUsualRopeTheta; }),
       "Base of the rotary angles; `auto` is 10,000."},
      {"model.norm", "auto", architecture,
       settled(a.norm, choice<NormKind>({"layernorm", "rmsnorm"}), by_family(NormKind::layernorm, NormKind::rmsnorm)),
       "gpt2: `layernorm`; llama: `rmsnorm`."},
      {"model.norm_eps", "auto", architecture, settled(a.norm_eps, denominator(), by_family(1e-5, 1e-6)),
       "gpt2: 1e-5; llama: 1e-6."},
      {"model.bias", "auto", architecture, settled(a.bias, boolean(), by_family(true, false)),
       "Biases on a block's linear layers and on LayerNorm. gpt2: `true`; llama: `false`."},
      {"model.tie_embeddings", "auto", architecture, settled(a.tie_embeddings, boolean(), by_family(true, false)),
       "The head shares the embedding's weights. gpt2: `true`; llama: `false`."},
      {"model.dropout", "0", training, plain(model.dropout, fraction()), "On embeddings and residual branches."},
      {"model.attention_dropout", "0", training, plain(model.attention_dropout, fraction()),
       "On attention probabilities."},
      {"model.init_std", "0.02", training, plain(model.init_std, not_negative()),
       "Deviation of the initial weights; for residual outputs, divided by sqrt(2 x `num_layers`)."},
  };
}

std::vector<Key> data_keys(DataSettings& data) {
  using enum Role;
  Field tokenizer = plain(data.tokenizer, choice<TokenizerKind>({"none", "bytes"}));
  tokenizer.accepts += ", or auto";
  return {
      {"data.train", "", training, plain(data.train, sources(false)),
       "Paths, folders or globs, or `random` for benchmarks. See [data](data.md)."},
      {"data.val", "null", operation, plain(data.val, sources(true)),
       "Validation sources. Setting it clears an inherited `val_fraction`."},
      {"data.val_fraction", "0", training, plain(data.val_fraction, fraction()),
       "With no `val`: hold out this last part of each training source."},
      {"data.tokenizer", "auto", training, tokenizer,
       "`bytes` is ids 0-255, and 256 to end a document. `auto` is that of `model.from`; else `bytes` for text, and "
       "`none` for token files and `random`."},
      {"data.seq_length", "", training, plain(data.seq_length, count(1, kMost32)), "Tokens in a sample."},
      {"data.shuffle", "true", training, plain(data.shuffle, boolean()),
       "Take each epoch's samples in a seeded order of its own."},
  };
}

std::vector<Key> train_keys(TrainSettings& train) {
  using enum Role;
  return {
      {"train.steps", "null", training, steps(train.steps),
       "The length of the run. Give this or `tokens`; setting one clears an inherited other."},
      {"train.tokens", "null", training, optional(train.tokens, count(1, kMost64), "null"),
       "The length of the run in tokens, rounded up to whole steps."},
      {"train.global_batch_size", "", training, plain(train.global_batch_size, count(1, kMost32)),
       "Sequences in a step, over all ranks."},
      {"train.micro_batch_size", "auto", operation, optional(train.micro_batch_size, count(1, kMost32), "auto"),
       "Sequences in one pass; it must divide a rank's batch. `auto` is the largest that fits."},
      {"train.memory_limit", "auto", operation, optional(train.memory_limit, byte_size(), "auto"),
       "For each rank; `auto` is what is free."},
      {"train.precision", "auto", training, optional(train.precision, choice<DType>({"fp32", "bf16"}), "auto"),
       "`bf16` keeps fp32 master weights. `auto` is `bf16` on a GPU that has it, and `fp32` on a CPU."},
      {"train.attention", "auto", operation, optional(train.attention, choice<AttentionKind>({"fused"}), "auto"),
       "`fused` is Keel's own attention, which `auto` takes too."},
  };
}

std::vector<Key> optimizer_keys(OptimizerSettings& o, const TrainSettings& train) {
  using enum Role;
  return {
      {"optimizer.name", "adamw", training, plain(o.name, choice<OptimizerKind>({"adamw"})), "The update rule."},
      {"optimizer.lr", "", training, plain(o.lr, not_negative()), "The peak learning rate."},
      {"optimizer.betas", "[0.9, 0.95]", training, betas(o), "Decay rates of the two moments."},
      {"optimizer.eps", "1e-8", training, plain(o.eps, denominator()), "Added to the root of the second moment."},
      {"optimizer.weight_decay", "0.1", training, plain(o.weight_decay, not_negative()),
       "As in `torch.optim.AdamW`; on parameters of two or more dimensions."},
      {"optimizer.clip_grad", "1.0", training, plain(o.clip_grad, not_negative()),
       "Limit on the global gradient norm; 0 is off."},
      {"optimizer.schedule", "cosine", training,
       plain(o.schedule, choice<Schedule>({"cosine", "linear", "wsd", "constant"})),
       "The learning rate after warm-up. `wsd` holds it until the cool-down."},
      {"optimizer.warmup_steps", "0", training, plain(o.warmup_steps, count(0, kMost32)),
       "Step k up to here uses `lr` x k / `warmup_steps`. A shorter run ends within its warm-up."},
      {"optimizer.decay_end_step", "auto", training,
       settled(o.decay_end_step, count(1, kMost32), [&train] { return train.steps; }),
       "The step that reaches `min_lr`; `auto` is the last."},
      {"optimizer.cooldown_steps", "null", training, optional(o.cooldown_steps, count(1, kMost32), "null"),
       "For `wsd`, which needs it: the length of the decay."},
      {"optimizer.cooldown_shape", "linear", training,
       plain(o.cooldown_shape, choice<CooldownShape>({"linear", "cosine", "sqrt"})),
       "For `wsd`: the shape of the decay."},
      {"optimizer.min_lr", "auto", training, settled(o.min_lr, not_negative(), [&o] { return o.lr / 10; }),
       "Where the decay ends; `auto` is `lr` / 10."},
  };
}

std::vector<Key> parallel_keys(ParallelSettings& parallel) {
  using enum Role;
  return {
      {"parallel.tensor", "1", operation, plain(parallel.tensor, count(1, kMostHeads)),
       "Ranks that split each layer between them. Data parallelism takes the remaining ranks."},
      {"parallel.sequence", "auto", operation, optional(parallel.sequence, boolean(), "auto"),
       "Tensor ranks split the residual stream by token; `auto` does where `tensor` divides `data.seq_length`."},
      {"parallel.distributed_optimizer", "true", operation, plain(parallel.distributed_optimizer, boolean()),
       "Each data-parallel rank keeps and updates only its share of the masters and moments."},
  };
}

std::vector<Key> watching_keys(Settings& s) {
  using enum Role;
  return {
      {"stability.log_max_logit", "true", operation, plain(s.stability.log_max_logit, boolean()),
       "Log each head's largest attention logit, every step."},
      {"eval.every", "0", operation, plain(s.eval.every, count(0, kMost32)),
       "Steps between validations; 0 is only after the last step."},
      {"eval.tokens", "20M", operation, plain(s.eval.tokens, count(1, kMost64)),
       "At most this many for each source, and the same samples each time."},
      {"checkpoint.every", "30m", operation, plain(s.checkpoint.every, save_interval()),
       "The last step is saved too; `never` saves nothing."},
      {"checkpoint.keep", "3", operation, plain(s.checkpoint.keep, count(1, kMost32)),
       "How many of the newest checkpoints stay. One that holds a file named `KEEP` stays too."},
      {"log.every", "10", operation, plain(s.log.every, count(1, kMost32)),
       "Steps between console lines. `metrics.jsonl` has every step."},
  };
}

}  // namespace

std::vector<Key> keys_of(Settings& settings) {
  std::vector<Key> sections[] = {
      run_keys(settings.run),     model_keys(settings.model, settings.data),          data_keys(settings.data),
      train_keys(settings.train), optimizer_keys(settings.optimizer, settings.train), parallel_keys(settings.parallel),
      watching_keys(settings)};
  std::vector<Key> keys;
  for (std::vector<Key>& section : sections) std::ranges::move(section, std::back_inserter(keys));
  return keys;
}

}  // namespace keel::recipe
