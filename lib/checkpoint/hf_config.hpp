#pragma once

// The config.json of transformers' GPT2LMHeadModel and LlamaForCausalLM.

#include <optional>
#include <string>

#include "checkpoint/safetensors.hpp"
#include "recipe/recipe.hpp"

namespace keel {

// Refuses by name any setting that would make transformers compute something else than Keel does.
StoredModel read_hf_config(const Path& folder);

// The class that holds these switches. It goes by the switches, not by model.family.
Family hf_class_of(const Architecture& model);
std::optional<std::string> why_not_exportable(const Architecture& model);

std::string hf_config_text(const StoredModel& model, FloatFormat format);

}  // namespace keel
