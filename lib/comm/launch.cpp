#include "comm/launch.hpp"

#include <cstdlib>
#include <initializer_list>

#include "comm/text.hpp"
#include "core/error.hpp"

namespace keel {
namespace {

constexpr int kMostRanks = 1 << 20;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_set(const char* name) { return !variable(name).empty(); }

std::string identity_from(std::initializer_list<const char*> names) {
  std::string identity;
  for (const char* name : names) {
    if (is_set(name)) identity += fmt::format("{}={} ", name, variable(name));
  }
  return identity;
}

struct Place {
  int index;
  int count;
};

// `witness` is the variable that showed which launcher this is.
int number(const char* name, const char* witness) {
  if (!is_set(name)) throw InputError("{} is set but {} is not; set both, or neither", witness, name);
  const auto value = parse_integer(variable(name));
  if (!value || *value < 0 || *value > kMostRanks) {
    throw InputError("{} is '{}', but must be a whole number from 0 to {}", name, variable(name), kMostRanks);
  }
  return static_cast<int>(*value);
}

Place place(const char* index_name, const char* count_name, const char* witness) {
  const Place found{number(index_name, witness), number(count_name, witness)};
  if (found.index >= found.count) {
    throw InputError("{} is {}, but must be less than {}, which is {}", index_name, found.index, count_name,
                     found.count);
  }
  return found;
}

Launch from_variables(std::string launcher, const char* rank, const char* size, const char* local_rank,
                      const char* local_size, std::string identity) {
  const Place global = place(rank, size, rank);
  const Place local = place(local_rank, local_size, rank);
  if (local.count > global.count) {
    throw InputError("{} is {}, but cannot be more than {}, which is {}", local_size, local.count, size, global.count);
  }
  return {std::move(launcher), global.index, global.count, local.index, local.count, std::move(identity)};
}

// Slurm writes 2, 2, 2, 1 as "2(x3),1".
int tasks_on_node(const std::string& counts, int node) {
  int64_t nodes = 0;
  for (const std::string& entry : split(counts, ',')) {
    const size_t mark = entry.ends_with(')') ? entry.find("(x") : std::string::npos;
    const int64_t tasks = parse_integer(entry.substr(0, mark)).value_or(0);
    const int64_t repeats =
        mark == std::string::npos ? 1 : parse_integer(entry.substr(mark + 2, entry.size() - mark - 3)).value_or(0);
    if (tasks < 1 || tasks > kMostRanks || repeats < 1 || repeats > kMostRanks) break;
    nodes += repeats;
    if (node < nodes) return static_cast<int>(tasks);
  }
  throw InputError("SLURM_STEP_TASKS_PER_NODE is '{}', which gives no count of tasks for node {} (SLURM_NODEID)",
                   counts, node);
}

Launch from_srun() {
  constexpr const char* kWitness = "SLURM_STEP_NUM_TASKS";
  const Place global = place("SLURM_PROCID", kWitness, kWitness);
  const int local_rank = number("SLURM_LOCALID", kWitness);
  const int local_size = tasks_on_node(variable("SLURM_STEP_TASKS_PER_NODE"), number("SLURM_NODEID", kWitness));
  if (local_rank >= local_size || local_size > global.count) {
    throw InputError("SLURM_STEP_TASKS_PER_NODE gives this node {} tasks, but SLURM_LOCALID is {} and {} is {}",
                     local_size, local_rank, kWitness, global.count);
  }
  return {"srun",     global.index, global.count,
          local_rank, local_size,   identity_from({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"})};
}

}  // namespace

// Launchers nest and their variables are inherited, so the usual innermost comes first.
Launch detect_launch() {
  if (is_set("RANK")) {
    // Not MASTER_ADDR, which each node may spell in its own way.
    return from_variables(is_set("TORCHELASTIC_RUN_ID") ? "torchrun" : "a script", "RANK", "WORLD_SIZE", "LOCAL_RANK",
                          "LOCAL_WORLD_SIZE", identity_from({"TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID"}));
  }
  if (is_set("OMPI_COMM_WORLD_RANK")) {
    return from_variables("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                          "OMPI_COMM_WORLD_LOCAL_SIZE",
                          identity_from({"OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"}));
  }
  // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
  const bool in_slurm_step = is_set("SLURM_STEP_NUM_TASKS");
  // srun --mpi=pmi2 sets PMI_RANK too.
  if (is_set("PMI_RANK") && (is_set("MPI_LOCALRANKID") || !in_slurm_step)) {
    return from_variables("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
                          identity_from({"SLURM_JOB_ID"}));
  }
  if (in_slurm_step) return from_srun();
  if (is_set("WORLD_SIZE") && variable("WORLD_SIZE") != "1") {
    throw InputError("WORLD_SIZE is set but RANK is not; set both, or neither");
  }
  return {};
}

int gpu_for(const Launch& launch, int visible_gpus) {
  if (visible_gpus == 1) return 0;
  if (visible_gpus < launch.local_size) {
    throw InputError("this host has {} ranks but shows them {} GPUs; start one rank for each GPU", launch.local_size,
                     visible_gpus);
  }
  return launch.local_rank;
}

}  // namespace keel
