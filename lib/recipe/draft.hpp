#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <string_view>

#include "recipe/keys.hpp"
#include "recipe/layers.hpp"

namespace keel::recipe {

// A recipe while it is being loaded.
struct Draft {
  using Names = std::initializer_list<std::string_view>;

  Draft() = default;
  Draft(const Draft&) = delete;  // `keys` refers to `settings`
  Draft& operator=(const Draft&) = delete;

  Settings settings;
  const std::vector<Key> keys = keys_of(settings);
  Given given;
  Problems problems;
  std::set<std::string, std::less<>> automatic;  // keys left at `auto`
  std::set<std::string, std::less<>> unknown;    // keys with no value, because of a mistake already reported

  // A check speaks only of keys that are known, so that one mistake gives one line.
  bool known(Names names) const;
  // The place of whichever was set last: the likeliest cause of a clash between them.
  std::string place(Names names) const;
};

// Reports each clash between settings.
void check_together(Draft& draft);

}  // namespace keel::recipe
