#pragma once

// A recipe, those that it extends and the overrides, laid one over another.

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/file.hpp"
#include "recipe/keys.hpp"

namespace keel::recipe {

struct GivenValue {
  YamlNode node;
  int layer = 0;  // a higher one overrides
};

struct Given {
  std::map<std::string, GivenValue, std::less<>> values;
  // Keys and sections that a mistake already reported was probably meant to set.
  std::set<std::string, std::less<>> attempted;
  std::string name;   // of the recipe, for the default run.dir
  std::string place;  // for a mistake that belongs to no line
  bool whole = true;  // false if a file could not be read, so that nothing is known to be missing
};

// Throws InputError if there is no such recipe.
Given gather(const std::string& recipe, const std::vector<std::string>& overrides, const std::vector<Key>& keys,
             Problems& problems);

// ../share/keel/configs, seen from the executable's folder.
Path shipped_folder();
std::vector<std::string> shipped_names();

}  // namespace keel::recipe
