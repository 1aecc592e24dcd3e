#include "src/runtime/diagnosis.hpp"

#include <map>

#include "codegen/target.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_cuda/mock_cuda.hpp"

namespace kiln::test::diagnosis_test {
namespace {

std::map<std::string, runtime::Finding> by_topic(const Options& options) {
  std::map<std::string, runtime::Finding> findings;
  for (const auto& finding : runtime::diagnose(options)) findings[finding.topic] = finding;
  return findings;
}

}  // namespace

TEST_CASE("the diagnosis of a working machine names what it found, and creates nothing", "[mock]") {
  const MockCuda mock;
  const TemporaryFolder folder;
  auto findings = by_topic({.cache_dir = folder.path() / "new", .libcuda = mock.path()});
  for (const auto& [topic, finding] : findings) {
    INFO(topic << ": " << finding.summary);
    CHECK(finding.ok);
  }
  CHECK_THAT(findings["cpu"].summary, contains(codegen::Target::host_cpu().name()));
  CHECK(findings["driver"].summary == "CUDA 13.0 at " + mock.path().native());
  CHECK_THAT(findings["cuda:1"].summary, contains("Mock GPU 1, sm_90a, 132 multiprocessors"));
  CHECK_THAT(findings["cache"].summary, contains("will create"));
  CHECK(std::filesystem::is_empty(folder.path()));
}

TEST_CASE("the diagnosis reports every fault with its fix, and throws none", "[mock]") {
  const MockCuda mock({{"MOCK_CUDA_VERSION", 12040}});
  const TemporaryFolder folder;
  auto findings = by_topic({.cache_dir = folder.write("file", "") / "cache",
                            .libcuda = mock.path(),
                            .libnvrtc = KILN_MOCKS "/nvrtc-13.9/libnvrtc.so.13",
                            .libllvm = folder.path() / "absent"});
  CHECK(findings["driver"].ok);
  CHECK_FALSE(findings["nvrtc"].ok);
  CHECK_THAT(findings["nvrtc"].summary, contains("NVRTC 13.9") && contains("CUDA 12.4"));
  CHECK_THAT(findings["nvrtc"].details.at(0), contains("fix: run `pip install"));
  CHECK_FALSE(findings["llvm"].ok);
  CHECK_THAT(findings["llvm"].details.back(), contains("KILN_LIBLLVM"));
  CHECK_FALSE(findings["cache"].ok);
  CHECK_THAT(findings["cache"].summary, contains("Not a directory"));
}

TEST_CASE("the diagnosis says when a GPU gets an earlier one's code", "[mock]") {
  const MockCuda mock({{"MOCK_CUDA_SM", 103}});
  auto findings =
      by_topic({.libcuda = mock.path(), .libnvrtc = KILN_MOCKS "/nvrtc-12.8/libnvrtc.so.12"});
  CHECK(findings["nvrtc"].ok);
  CHECK_THAT(findings["nvrtc"].summary, contains("which gives sm_103 the code of sm_100"));
}

}  // namespace kiln::test::diagnosis_test
