#pragma once

// Each subcommand takes its flags, calls the library, prints, and returns the exit code.

#include <string>
#include <vector>

namespace keel::app {

struct RecipeFlags {
  std::string recipe;
  std::vector<std::string> overrides;
};

struct PlanFlags : RecipeFlags {
  int ranks = 0;  // 0: as many as parallel.tensor
  std::string gpu;
  bool json = false;
};

struct ExportFlags {
  std::string model;
  std::string folder;
  std::string dtype = "fp32";
};

struct DoctorFlags {
  std::string device = "auto";
  std::string folder = "runs/doctor";
  bool json = false;
};

int train_command(const RecipeFlags& flags);
int plan_command(const PlanFlags& flags);
int export_command(const ExportFlags& flags);
int doctor_command(const DoctorFlags& flags);

}  // namespace keel::app
