#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/file.hpp"
#include "recipe/settings.hpp"

namespace keel {

// Dotted keys and their values as one-line YAML, with every `auto` that loading settles written out.
using KeyValues = std::map<std::string, std::string>;

// What a recipe takes from `model.from`.
struct StoredModel {
  Architecture architecture;
  // Empty for a tokenizer that Keel cannot run. Text then needs an explicit `data.tokenizer`.
  std::optional<TokenizerKind> tokenizer;
};

// Called only for a recipe that sets `model.from`. `run_dir` is there because a run with a checkpoint of its own no
// longer depends on `from`. Throws InputError.
using ModelLookup = std::function<StoredModel(const Path& from, const Path& run_dir)>;

struct Recipe {
  Settings settings;
  KeyValues values;
  // Every setting as given or defaulted. Loaded again, it gives the same settings.
  std::string yaml;
};

// `recipe` is a file or the name of a shipped recipe; each override is `key=value`. Throws one InputError with a
// line for each mistake.
Recipe load_recipe(const std::string& recipe, const std::vector<std::string>& overrides, const ModelLookup& lookup);

// The architecture that a checkpoint's `values` record. `origin` names the file in errors.
StoredModel stored_model(const KeyValues& values, const Path& origin);

// One line for each setting that changes the training, differs from `saved` and is not in `run.allow_changes`.
std::vector<std::string> forbidden_changes(const KeyValues& saved, const Recipe& recipe);

// The same for a branch, which may change all but the architecture. It may cut down learned positions, and set rotary
// ones to any count.
std::vector<std::string> forbidden_branch_changes(const KeyValues& saved, const Recipe& recipe);

// The manual's reference of keys, as Markdown.
std::string key_reference();

}  // namespace keel
