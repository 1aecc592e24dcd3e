// Finding libraries, and living beside the host's. Each case runs in a process of its own.
#include <dlfcn.h>
#include <gnu/lib-names.h>

#include "codegen/cpu/llvm.hpp"
#include "codegen/loader/shared_library.hpp"
#include "tests/platform/probe.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::discovery_test {
namespace {

namespace fs = std::filesystem;

const fs::path mock_nvrtc_12 = KILN_MOCKS "/nvrtc-12.8";
const fs::path mock_nvrtc_13 = KILN_MOCKS "/nvrtc-13.9";

bool system_has(const std::string& library) {
  return probe({}, {"local=" + library}) == "local: loaded\n";
}

bool system_has_nvrtc_12() { return probe({}, {"nvrtc=12040"}).starts_with("nvrtc: using"); }

}  // namespace

TEST_CASE("the driver is found in WSL's folder with no search path", "[mock]") {
  if (system_has("libcuda.so.1")) SKIP_TEST("this machine's own driver comes first");
  const TemporaryFolder wsl;
  const std::string library = install(KILN_MOCK_CUDA, wsl.path() / "libcuda.so.1");
  CHECK(probe({}, {"driver=" + wsl.path().native()}) == "driver: using " + library + "\n");
}

TEST_CASE("the driver on the search path comes before WSL's, and the process's own before both",
          "[mock]") {
  const TemporaryFolder folder;
  install(KILN_MOCK_CUDA, folder.path() / "wsl/libcuda.so.1");
  const std::string on_path = install(KILN_MOCK_CUDA, folder.path() / "path/libcuda.so.1");
  const std::string hosts = install(KILN_MOCK_CUDA, folder.path() / "host/libcuda.so.580.1");
  const std::string search_path = "LD_LIBRARY_PATH=" + (folder.path() / "path").native();
  const std::string open = "driver=" + (folder.path() / "wsl").native();
  CHECK_THAT(probe({search_path}, {open}), contains("using " + on_path));
  CHECK_THAT(probe({search_path}, {"local=" + hosts, open}), contains("using " + hosts));
}

TEST_CASE("with no driver, the error lists all that was tried, and both compilers still work",
          "[mock]") {
  if (system_has("libcuda.so.1")) SKIP_TEST("this machine has a driver");
  const TemporaryFolder wsl;
  const std::string output = probe({}, {"driver=" + wsl.path().native(), "cpu", "nvrtc=0"});
  CHECK_THAT(output, contains("driver failed: cannot use a GPU: no NVIDIA driver was found\n"
                              "  not on the library search path: libcuda.so.1\n"
                              "  not found: " +
                              wsl.path().native() + "/libcuda.so.1\n  fix: install"));
  CHECK_THAT(output, contains("KILN_LIBCUDA") && contains("cpu: 2000") && contains("nvrtc: using"));
}

TEST_CASE("a stub on the search path is named as one, and the CPU still works", "[mock]") {
  const TemporaryFolder stubs;
  const std::string stub = install(KILN_MOCK_CUDA, stubs.path() / "libcuda.so.1");
  const std::string output =
      probe({"LD_LIBRARY_PATH=" + stubs.path().native(), "MOCK_CUDA_INIT=34"},
            {"driver=" + stubs.path().native(), "cpu"});
  CHECK_THAT(output, contains(stub + " is a stub") && contains("LD_LIBRARY_PATH"));
  CHECK_THAT(output, contains("cpu: 2000"));
}

TEST_CASE("compiling for either target never opens the driver", "[mock]") {
  const TemporaryFolder folder;
  install(KILN_MOCK_CUDA, folder.path() / "libcuda.so.1");
  CHECK_THAT(
      probe({"LD_LIBRARY_PATH=" + folder.path().native()}, {"cpu", "nvrtc=0", "count=libcuda.so"}),
      contains("cpu: 2000") && contains("nvrtc: using") && contains("count: 0"));
}

TEST_CASE("a child may use the GPU only if it was forked before CUDA started", "[mock]") {
  const std::string mock = "KILN_LIBCUDA=" KILN_MOCK_CUDA;
  CHECK_THAT(probe({mock}, {"cpu", "fork", "driver", "device", "cpu"}),
             contains("device: entered\ncpu: 2000"));

  const std::string late = probe({mock}, {"cpu", "driver", "fork", "device", "driver", "cpu"});
  CHECK_THAT(late, contains("device failed: cannot use a GPU in a process that was forked"));
  CHECK_THAT(late, contains("driver failed") && contains("spawn"));
  CHECK(late.ends_with("cpu: 2000\n"));

  CHECK_THAT(probe({mock}, {"host-init=" KILN_MOCK_CUDA, "fork", "driver"}),
             contains("forked after CUDA started") && contains("spawn"));
}

TEST_CASE("a newer NVRTC of the driver's major version makes a cubin for the real SM", "[mock]") {
  const std::string output =
      probe({"KILN_LIBNVRTC=" + (mock_nvrtc_12 / "libnvrtc.so.12").native()}, {"nvrtc=12040"});
  CHECK_THAT(output, contains("--gpu-architecture=sm_86") && contains("--minimal"));
  CHECK_THAT(output, !contains("--no-cache"));
}

TEST_CASE("an NVRTC too new for the driver is passed over, or else both versions are named",
          "[mock]") {
  const std::string too_new = mock_nvrtc_13 / "libnvrtc.so.13";
  CHECK_THAT(
      probe({"LD_LIBRARY_PATH=" + mock_nvrtc_12.native()}, {"local=" + too_new, "nvrtc=12040"}),
      contains("using " + (mock_nvrtc_12 / "libnvrtc.so.12").native()));
  CHECK_THAT(probe({}, {"local=" + too_new, "nvrtc=13000"}), contains("using " + too_new));
  CHECK_THAT(probe({"KILN_LIBNVRTC=" + too_new}, {"nvrtc=12040"}),
             contains("is NVRTC 13.9, too new for a driver that supports CUDA 12.4") &&
                 contains("pip install nvidia-cuda-nvrtc-cu12"));
}

TEST_CASE("a loaded NVRTC that does not know the GPU gives way to one that does", "[mock]") {
  const std::string older = "local=" + (mock_nvrtc_12 / "libnvrtc.so.12").native();
  const std::string newer = "LD_LIBRARY_PATH=" + mock_nvrtc_13.native();
  const std::string sm = GENERATE("103", "121");
  CHECK_THAT(probe({newer}, {older, "sm=" + sm, "sm=90"}),
             contains("sm: NVRTC 13.9 with --gpu-architecture=sm_" + sm) &&
                 contains("sm: NVRTC 12.8 with --gpu-architecture=sm_90a"));
  CHECK_THAT(probe({newer}, {older, "sm=107"}),
             contains("NVRTC 13.9, for sm_103 with --gpu-architecture=sm_103"));
}

TEST_CASE("a newer NVRTC is found behind a loaded one of the same name", "[mock]") {
  const std::string output =
      probe({"LD_LIBRARY_PATH=" KILN_MOCKS "/nvrtc-12.9", "DRIVER_VERSION=12090"},
            {"local=" + (mock_nvrtc_12 / "libnvrtc.so.12").native(), "sm=103"});
  CHECK_THAT(output, contains("NVRTC 12.9 with --gpu-architecture=sm_103"));
}

TEST_CASE("a GPU that no NVRTC knows gets the nearest lower minor version that it can run",
          "[mock]") {
  const std::string only = "KILN_LIBNVRTC=" + (mock_nvrtc_12 / "libnvrtc.so.12").native();
  // Cubins for sm_87 and sm_101 run only on Tegra, and those for sm_90a only on sm_90.
  for (const auto& [sm, built] :
       {std::pair("103", "100"), std::pair("107", "100"), std::pair("121", "120"),
        std::pair("88", "86"), std::pair("91", "90")}) {
    CHECK_THAT(probe({only}, {std::string("sm=") + sm}),
               contains(std::string("--gpu-architecture=sm_") + built + " "));
  }
  CHECK_THAT(probe({only}, {"sm=110"}), contains("does not know sm_110"));
}

TEST_CASE("NVRTC is found in a toolkit, a wheel or conda", "[mock]") {
  if (system_has_nvrtc_12()) SKIP_TEST("this machine's own NVRTC 12 comes first");
  const std::string wheel = "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib";
  const auto [variable, place] = GENERATE_COPY(table<std::string, std::string>({
      {"CUDA_HOME", "lib64"},
      {"CUDA_PATH", "lib"},
      {"VIRTUAL_ENV", wheel},
      {"HOME", ".local/" + wheel},
      {"CONDA_PREFIX", wheel},
      {"CONDA_PREFIX", "lib"},
      {"UNRELATED", ".venv/" + wheel},
      {"UNRELATED", "nvidia/cuda_nvrtc/lib"},
  }));
  const TemporaryFolder root;
  const std::string folder = install(mock_nvrtc_12, root.path() / place);
  const std::string program = install(KILN_PROBE, root.path() / "kiln/bin/probe");
  CHECK_THAT(probe({variable + "=" + root.path().native()}, {"nvrtc=12040"}, program),
             contains("using " + folder + "/libnvrtc.so.12"));
}

TEST_CASE("an NVRTC without its builtins names the missing file and keeps the log", "[mock]") {
  const TemporaryFolder folder;
  const std::string alone =
      install(mock_nvrtc_13 / "libnvrtc.so.13", folder.path() / "libnvrtc.so.13");
  CHECK_THAT(probe({"KILN_LIBNVRTC=" + alone}, {"nvrtc=0"}),
             contains(alone + " has no libnvrtc-builtins.so.13.9 beside it") &&
                 contains("the mock's log"));

  fs::copy(mock_nvrtc_13 / "libnvrtc-builtins.so.13.9", folder.path());
  CHECK_THAT(probe({"KILN_LIBNVRTC=" + alone}, {"nvrtc=0"}),
             contains("using " + alone) && contains("--no-cache"));
}

TEST_CASE("the newest LLVM on the search path is taken, however new", "[mock]") {
  const std::string name = GENERATE("libLLVM.so.123.1", "libLLVM-100.so", "libLLVM.so.100.0git");
  const TemporaryFolder folder;
  for (const std::string& each : {name, std::string("libLLVM.so.99.1")}) {
    fs::create_symlink(codegen::Llvm::open({}).path(), folder.path() / each);
  }
  folder.write("libLLVM.so.200.1", "not a library");
  CHECK(probe({"LD_LIBRARY_PATH=" + folder.path().native()}, {"find-llvm", "cpu"}) ==
        "find-llvm: " + (folder.path() / name).native() + "\ncpu: 2000\n");
}

TEST_CASE("LLVM's symbols stay out of the global scope", "[mock]") {
  CHECK(probe({}, {"cpu", "exported=LLVMContextCreate"}) == "cpu: 2000\nexported: no\n");
}

TEST_CASE("another distribution LLVM may be global, before or after ours", "[mock]") {
  const std::string other = GENERATE("libLLVM-14.so.1", "libLLVM-15.so.1");
  if (!system_has(other)) SKIP_TEST("there is no " + other);
  CHECK(probe({}, {"global=" + other, "cpu"}) == "global: loaded\ncpu: 2000\n");
  CHECK(probe({}, {"cpu", "global=" + other, "cpu"}) == "cpu: 2000\nglobal: loaded\ncpu: 2000\n");
}

TEST_CASE("an LLVM without symbol versions never captures ours", "[mock]") {
  const std::string rival = "global=" KILN_MOCK_LLVM;
  CHECK(probe({}, {"cpu", rival, "cpu"}) == "cpu: 2000\nglobal: loaded\ncpu: 2000\n");

  const bool malloc_is_replaced =
      dlsym(RTLD_DEFAULT, "malloc") != codegen::SharedLibrary(LIBC_SO).find("malloc");
  CHECK_THAT(probe({}, {rival, "cpu"}),
             contains(malloc_is_replaced ? KILN_MOCK_LLVM " exports another LLVM" : "cpu: 2000"));
}

}  // namespace kiln::test::discovery_test
