#include "checkpoint/export.hpp"

#include "commands.hpp"
#include "core/log.hpp"

namespace keel::app {

int export_command(const ExportFlags& flags) {
  const FloatFormat format = flags.dtype == "bf16"   ? FloatFormat::bf16
                             : flags.dtype == "fp16" ? FloatFormat::fp16
                                                     : FloatFormat::fp32;
  export_model(flags.model, flags.folder, format);
  log::info("wrote {}", flags.folder);
  return 0;
}

}  // namespace keel::app
