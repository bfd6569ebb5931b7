#pragma once

// The choices that a recipe names and a backend computes.

namespace keel {

enum class DeviceKind { cpu, cuda };
enum class NormKind { layernorm, rmsnorm };
enum class ActivationKind { gelu, gelu_tanh, swiglu };

}  // namespace keel
