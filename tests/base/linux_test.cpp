#include "base/os/linux.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>

#include "base/error.h"

namespace lanner {
namespace {

using Files = std::map<std::string, std::string>;

struct MadeUpMachine {
  explicit MadeUpMachine(const Files& files) {
    for (const auto& [name, text] : files) {
      const std::filesystem::path path = root + name;
      std::filesystem::create_directories(path.parent_path());
      std::ofstream(path) << text << "\n";
    }
  }
  ~MadeUpMachine() { std::filesystem::remove_all(root); }

  std::string root = str("{}lanner-machine-{}", testing::TempDir(), getpid());
};

int cores(const Files& files, int allowed) {
  std::vector<int> cpus(allowed);
  std::iota(cpus.begin(), cpus.end(), 0);
  return usable_cores(MadeUpMachine(files).root, cpus);
}

int64_t memory(Files files) {
  files["/proc/meminfo"] = "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    8000 kB";
  return free_memory_bytes(MadeUpMachine(files).root);
}

TEST(Machine, CountsPhysicalCoresInTheMask) {
  Files files;
  for (int cpu = 0; cpu < 8; ++cpu) {
    files[str("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)] =
        str("{},{}", cpu % 4, cpu % 4 + 4);
  }
  EXPECT_EQ(cores(files, 8), 4);
  EXPECT_EQ(cores(files, 2), 2);
  EXPECT_EQ(cores({}, 64), 64);
}

TEST(Machine, ObeysCpuQuotas) {
  const auto unified = [](const std::string& parent, const std::string& own) {
    return cores({{"/proc/self/cgroup", "0::/a/b"},
                  {"/sys/fs/cgroup/a/cpu.max", parent},
                  {"/sys/fs/cgroup/a/b/cpu.max", own}},
                 64);
  };
  EXPECT_EQ(unified("max 100000", "250000 100000"), 2);
  EXPECT_EQ(unified("300000 100000", "max 100000"), 3);
  EXPECT_EQ(unified("max 100000", "max 100000"), 64);
  EXPECT_EQ(unified("max 100000", "5000 100000"), 1);

  const auto first_version = [](const std::string& quota) {
    return cores({{"/proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/f00"},
                  {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota},
                  {"/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}},
                 64);
  };
  EXPECT_EQ(first_version("250000"), 2);
  EXPECT_EQ(first_version("-1"), 64);
}

TEST(Machine, ObeysMemoryLimitsAndCountsFileCacheAsFree) {
  EXPECT_EQ(memory({}), 8000 * 1024);
  EXPECT_EQ(memory({{"/proc/self/cgroup", "0::/"}, {"/sys/fs/cgroup/memory.max", "max"}}),
            8000 * 1024);
  EXPECT_EQ(memory({{"/proc/self/cgroup", "0::/a"},
                    {"/sys/fs/cgroup/a/memory.max", "5000"},
                    {"/sys/fs/cgroup/a/memory.current", "4000"},
                    {"/sys/fs/cgroup/a/memory.stat", "inactive_file 700\nactive_file 300"}}),
            2000);
  EXPECT_EQ(memory({{"/proc/self/cgroup", "3:memory:/a"},
                    {"/sys/fs/cgroup/memory/a/memory.limit_in_bytes", "9223372036854771712"},
                    {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000"},
                    {"/sys/fs/cgroup/memory/memory.usage_in_bytes", "4000"},
                    {"/sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500"}}),
            1500);
}

}  // namespace
}  // namespace lanner
