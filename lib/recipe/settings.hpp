#pragma once

// A recipe as typed values. keys.cpp gives each one's name, default, range and meaning.
// An optional is empty for `null`, and for an `auto` that needs a device to decide; loading settles the others.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.hpp"
#include "core/kinds.hpp"

namespace keel {

enum class Resume { automatic, never, must };

struct RunSettings {
  std::string dir;
  Resume resume{};
  std::optional<std::string> from;
  std::vector<std::string> allow_changes;
  int64_t seed{};
  std::optional<DeviceKind> device;
  std::optional<int64_t> threads;
  bool deterministic{};
  double stall_timeout{};  // seconds
  std::optional<int64_t> stop_at_step;
};

enum class Family { gpt2, llama };
enum class Positions { learned, rope };

// What decides the parameters and the function that they compute.
struct Architecture {
  Family family{};
  int64_t num_layers{};
  int64_t hidden_size{};
  int64_t num_heads{};
  int64_t num_kv_heads{};
  int64_t head_size{};
  int64_t ffn_hidden_size{};
  int64_t vocab_size{};
  int64_t max_positions{};
  Positions positions{};
  double rope_theta{};
  NormKind norm{};
  double norm_eps{};
  ActivationKind activation{};
  bool bias{};  // on every linear layer of a block, and on LayerNorm
  bool tie_embeddings{};

  bool operator==(const Architecture&) const = default;
};

struct ModelSettings {
  std::optional<std::string> from;
  Architecture architecture;
  double dropout{};
  double attention_dropout{};
  double init_std{};
};

enum class TokenWidth { uint16, uint32 };

struct Source {
  std::string path;  // a file, folder or glob, or `random`
  std::string name;
  std::optional<TokenWidth> dtype;
};

enum class TokenizerKind { none, bytes };

inline constexpr int32_t kByteEndOfDocument = 256;
inline constexpr int64_t kByteVocabulary = 257;

struct DataSettings {
  std::vector<Source> train;
  std::vector<Source> val;
  double val_fraction{};
  TokenizerKind tokenizer{};
  int64_t seq_length{};
  bool shuffle{};
};

enum class AttentionKind { fused };

struct TrainSettings {
  int64_t steps{};  // worked out from `tokens` where that is given
  std::optional<int64_t> tokens;
  int64_t global_batch_size{};
  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> memory_limit;
  std::optional<DType> precision;
  std::optional<AttentionKind> attention;
};

enum class OptimizerKind { adamw };
enum class Schedule { cosine, linear, wsd, constant };
enum class CooldownShape { linear, cosine, sqrt };

struct OptimizerSettings {
  OptimizerKind name{};
  double lr{};
  double beta1{};
  double beta2{};
  double eps{};
  double weight_decay{};
  double clip_grad{};
  Schedule schedule{};
  int64_t warmup_steps{};
  int64_t decay_end_step{};
  std::optional<int64_t> cooldown_steps;
  CooldownShape cooldown_shape{};
  double min_lr{};
};

struct ParallelSettings {
  int64_t tensor{};
  std::optional<bool> sequence;
  bool distributed_optimizer{};
};

struct StabilitySettings {
  bool log_max_logit{};
};

struct EvalSettings {
  int64_t every{};
  int64_t tokens{};
};

// `never` leaves both empty.
struct SaveInterval {
  std::optional<int64_t> steps;
  std::optional<double> seconds;
};

struct CheckpointSettings {
  SaveInterval every;
  int64_t keep{};
};

struct LogSettings {
  int64_t every{};
};

struct Settings {
  RunSettings run;
  ModelSettings model;
  DataSettings data;
  TrainSettings train;
  OptimizerSettings optimizer;
  ParallelSettings parallel;
  StabilitySettings stability;
  EvalSettings eval;
  CheckpointSettings checkpoint;
  LogSettings log;
};

}  // namespace keel
