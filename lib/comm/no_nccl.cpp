#include "comm/nccl.hpp"

namespace keel {

Connect connect_with_nccl(World& /*world*/, Backend& /*backend*/, bool /*deterministic*/) {
  throw InputError(
      "several ranks on GPUs need NCCL, and this build has none; install nccl.h (libnccl-dev) and build again");
}

}  // namespace keel
