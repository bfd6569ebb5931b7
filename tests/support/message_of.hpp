#pragma once

#include <string>

#include "core/error.hpp"

namespace keel::testing {

// The message of the `Thrown` that `action` throws.
template <class Thrown = InputError, class Action>
std::string message_of(Action&& action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace keel::testing
