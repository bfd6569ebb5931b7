#pragma once

#include "checkpoint/safetensors.hpp"

namespace keel {

// Writes a Hugging Face folder, a part of a tensor at a time. `folder` must be new or empty, and its config.json
// appears only when the weights are whole.
void export_model(const Path& model, const Path& folder, FloatFormat format);

}  // namespace keel
