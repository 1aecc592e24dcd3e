#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace kiln::test {

struct MockLaunch {
  std::string function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  int device;
  void* stream;
  /// The first words of the parameter, if the function checks.
  std::array<std::uint64_t, 4> checking{};
  unsigned cluster_size = 1;
  bool starts_early = false;
};

struct MockTensorMap {
  std::uint64_t address;
  std::vector<std::uint64_t> extents;
  /// A CUtensorMapDataType.
  int type;
  /// In bytes, for every axis but the innermost.
  std::vector<std::uint64_t> strides;
};

struct MockPool {
  int device = 0;
  std::uint64_t release_threshold = 0;
  int allocations = 0;
};

/// What the mock driver has been asked to do.
struct MockRecord {
  std::vector<MockLaunch> launches;
  std::vector<MockPool> pools;
  std::vector<MockTensorMap> tensor_maps;
  /// Where each fill of 32-bit words began.
  std::vector<std::uint64_t> filled;
  /// The device of each context on the asking thread's stack, the current one last.
  std::vector<int> context_stack;
  int pushes = 0;
  int modules = 0;
  int live_allocations = 0;
  int synchronizations = 0;
  int occupancy_queries = 0;
};

extern "C" [[gnu::visibility("default")]] void mock_cuda_record(MockRecord* out);

}  // namespace kiln::test
