// What a rank works out without talking: its place, its GPU, its cores and its groups.

#include <gmock/gmock.h>
#include <unistd.h>

#include "comm/launch.hpp"
#include "comm/machine.hpp"
#include "comm/mesh.hpp"
#include "support/message_of.hpp"

namespace keel {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::message_of;
using Variables = std::vector<std::string>;

// In an environment of just these variables. Of two with one name, the first counts.
Launch launch_in(const std::vector<Variables>& sets) {
  std::vector<char*> entries;
  for (const Variables& set : sets) {
    for (const std::string& variable : set) entries.push_back(const_cast<char*>(variable.c_str()));
  }
  entries.push_back(nullptr);
  const std::unique_ptr<char*, void (*)(char**)> restore(std::exchange(environ, entries.data()),
                                                         [](char** before) { environ = before; });
  return detect_launch();
}

std::string place_in(const std::vector<Variables>& sets) {
  const Launch launch = launch_in(sets);
  return fmt::format("{} {}/{} {}/{}", launch.launcher, launch.rank, launch.size, launch.local_rank, launch.local_size);
}

std::string error_in(const std::vector<Variables>& sets) {
  return message_of([&] { launch_in(sets); });
}

const Variables kScript = {"RANK=5", "WORLD_SIZE=8", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=4"};
const Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_LOCAL_RANK=1",
                            "OMPI_COMM_WORLD_LOCAL_SIZE=2"};
const Variables kPmi = {"PMI_RANK=4", "PMI_SIZE=7"};
const Variables kHydra = {"MPI_LOCALRANKID=2", "MPI_LOCALNRANKS=3"};
const Variables kBatch = {"SLURM_PROCID=4", "SLURM_NTASKS=7", "SLURM_LOCALID=0", "SLURM_NODEID=2", "SLURM_JOB_ID=9"};
const Variables kStep = {"SLURM_STEP_NUM_TASKS=7", "SLURM_STEP_TASKS_PER_NODE=2(x3),1", "SLURM_STEP_ID=0"};

TEST(Launch, ReadsEachLauncher) {
  EXPECT_EQ(place_in({}), " 0/1 0/1");
  EXPECT_EQ(place_in({kScript}), "a script 5/8 1/4");
  EXPECT_EQ(place_in({kScript, {"TORCHELASTIC_RUN_ID=none"}}), "torchrun 5/8 1/4");
  EXPECT_EQ(place_in({kOpenMpi}), "Open MPI 3/4 1/2");
  EXPECT_EQ(place_in({kPmi, kHydra}), "MPICH 4/7 2/3");
  EXPECT_EQ(place_in({kBatch, kStep}), "srun 4/7 0/2");
  EXPECT_EQ(place_in({{"SLURM_PROCID=6", "SLURM_NODEID=3"}, kBatch, kStep}), "srun 6/7 0/1");
}

TEST(Launch, TheInnerLauncherWins) {
  EXPECT_EQ(place_in({kScript, kOpenMpi, kBatch, kStep}), "a script 5/8 1/4");
  EXPECT_EQ(place_in({kOpenMpi, kPmi, kBatch, kStep}), "Open MPI 3/4 1/2");
  EXPECT_EQ(place_in({kPmi, kHydra, kBatch, kStep}), "MPICH 4/7 2/3");
  EXPECT_EQ(place_in({kPmi, kBatch, kStep}), "srun 4/7 0/2");
  EXPECT_EQ(place_in({{"WORLD_SIZE=7"}, kBatch, kStep}), "srun 4/7 0/2");
}

TEST(Launch, ABatchScriptIsOneProcess) { EXPECT_EQ(place_in({kBatch}), " 0/1 0/1"); }

TEST(Launch, IdentityTellsLaunchesApartButNotRanks) {
  const std::string identity = launch_in({kBatch, kStep}).identity;
  EXPECT_EQ(launch_in({{"SLURM_PROCID=5", "SLURM_LOCALID=1"}, kBatch, kStep}).identity, identity);
  EXPECT_NE(launch_in({{"SLURM_STEP_ID=1"}, kBatch, kStep}).identity, identity);
  EXPECT_NE(launch_in({kOpenMpi, {"PMIX_NAMESPACE=1"}}).identity, launch_in({kOpenMpi, {"PMIX_NAMESPACE=2"}}).identity);
  EXPECT_NE(launch_in({kScript, {"MASTER_PORT=1"}}).identity, launch_in({kScript, {"MASTER_PORT=2"}}).identity);
}

TEST(Launch, BadVariablesAreNamed) {
  EXPECT_THAT(error_in({{"RANK=0", "WORLD_SIZE=2"}}), HasSubstr("RANK is set but LOCAL_RANK is not"));
  EXPECT_THAT(error_in({{"WORLD_SIZE=2"}}), HasSubstr("RANK is not"));
  EXPECT_THAT(error_in({{"RANK=1x"}, kScript}), HasSubstr("RANK is '1x'"));
  EXPECT_THAT(error_in({{"RANK=-1"}, kScript}), HasSubstr("RANK is '-1'"));
  EXPECT_THAT(error_in({{"RANK=8"}, kScript}), HasSubstr("less than WORLD_SIZE"));
  EXPECT_THAT(error_in({{"LOCAL_WORLD_SIZE=9"}, kScript}), HasSubstr("more than WORLD_SIZE"));
  EXPECT_THAT(error_in({{"SLURM_LOCALID=2"}, kBatch, kStep}), HasSubstr("SLURM_LOCALID is 2"));
  for (const std::string counts : {"2(x2)", "2(x", "(x3)", "2(x)", "two", ""}) {
    EXPECT_THAT(error_in({{"SLURM_STEP_TASKS_PER_NODE=" + counts}, kBatch, kStep}), HasSubstr("for node 2"));
  }
}

TEST(Launch, EachRankGetsItsOwnGpu) {
  const Launch launch{"srun", 7, 8, 3, 4};
  EXPECT_EQ(gpu_for(launch, 4), 3);
  EXPECT_EQ(gpu_for(launch, 8), 3);
  EXPECT_EQ(gpu_for(launch, 1), 0);
  EXPECT_THAT(message_of([&] { gpu_for(launch, 2); }), HasSubstr("4 ranks but shows them 2 GPUs"));
}

comm::Machine machine(const std::string& kernel, std::vector<int> cores, const std::string& network = "net") {
  return comm::Machine::decode(comm::Machine{"node", kernel, network, "", std::move(cores)}.encode());
}

TEST(Machine, CoresAreSharedByTheRanksThatMayUseThem) {
  const auto all = machine("a", {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(comm::share_of_cores({all, all, all, machine("b", {0, 1})}, 1, 6), 2);
  EXPECT_EQ(comm::share_of_cores({machine("a", {0, 1, 2}), machine("a", {3, 4, 5})}, 0, 3), 3);
  EXPECT_EQ(comm::share_of_cores({all, machine("a", all.cores, "container")}, 0, 6), 3);
  EXPECT_EQ(comm::share_of_cores({all, all}, 0, 4), 2) << "a cgroup's quota of 4";
  EXPECT_EQ(comm::share_of_cores(std::vector(7, all), 0, 6), 1);
}

TEST(Machine, APinnedRankIsToldWhichFlagFreesIt) {
  const std::vector machines = {machine("a", {0}), machine("a", {1})};
  EXPECT_THAT(comm::pinning_warning(machines, {"Open MPI", 0, 2}, 16), HasSubstr("mpirun --bind-to none"));
  EXPECT_THAT(comm::pinning_warning(machines, {"srun", 0, 2}, 16), HasSubstr("--cpus-per-task"));
  EXPECT_EQ(comm::pinning_warning(machines, {"Open MPI", 0, 2}, 2), "");
  EXPECT_EQ(comm::pinning_warning({machine("a", {0, 1, 2, 3})}, {"Open MPI"}, 16), "");
}

TEST(Machine, HostsOfOneNameAreToldApart) {
  EXPECT_THAT(comm::host_names({machine("a", {0}), machine("a", {0}, "other"), machine("a", {1}), machine("b", {0})}),
              ElementsAre("node", "node#2", "node", "node#3"));
}

std::vector<std::vector<int>> groups_of(Layout layout, int rank) {
  std::vector<std::vector<int>> groups;
  const Mesh mesh(layout, rank, [&](const Group& group) {
    EXPECT_EQ(group.members.at(group.rank), rank);
    groups.push_back(group.members);
    return std::make_unique<SilentCommunicator>(group.rank, static_cast<int>(group.members.size()));
  });
  return groups;
}

TEST(Mesh, TensorGroupsAreNeighboursAndDataGroupsCrossThem) {
  EXPECT_THAT(groups_of({.ranks = 8, .tensor = 4, .kv_copies = 2}, 6),
              ElementsAre(ElementsAre(4, 5, 6, 7), ElementsAre(2, 6), ElementsAre(6, 7), ::testing::SizeIs(8)));
}

TEST(Mesh, EqualGroupsConnectOnceAndGroupsOfOneNever) {
  EXPECT_THAT(groups_of({.ranks = 3}, 1), ElementsAre(ElementsAre(0, 1, 2)));
  EXPECT_THAT(groups_of({.ranks = 2, .tensor = 2, .kv_copies = 2}, 1), ElementsAre(ElementsAre(0, 1)));
  EXPECT_THAT(groups_of({}, 0), ElementsAre());
}

}  // namespace
}  // namespace keel
