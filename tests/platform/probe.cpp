// Does each step on its command line, STEP or STEP=ARGUMENT, and prints the outcome. Which
// libraries are loaded is state of a whole process, so tests of it each need a new one.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "codegen/compile.hpp"
#include "codegen/cpu/image.hpp"
#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/nvrtc.hpp"
#include "codegen/loader/shared_library.hpp"
#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "tests/support/fork.hpp"

namespace {

using namespace kiln::codegen;
using namespace kiln::runtime;
using Text = const std::string&;

const cuda::Driver* driver = nullptr;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string load(Text path, int flags) {
  return dlopen(path.c_str(), RTLD_NOW | flags) != nullptr ? "loaded" : dlerror();
}

std::string open_driver(Text wsl_folder) {
  driver = &cuda::Driver::open(variable("KILN_LIBCUDA"), wsl_folder);
  return "using " + driver->path().native();
}

std::string enter_device(Text /*unused*/) {
  const cuda::DeviceScope scope(*driver, 0);
  return "entered";
}

std::string start_driver_as_host(Text path) {
  decltype(&cuInit) start = nullptr;
  SharedLibrary(path).bind(start, "cuInit");
  return std::to_string(start(0));
}

std::string compile_for_gpu(Text driver_version) {
  const Nvrtc& nvrtc = Nvrtc::open(variable("KILN_LIBNVRTC"), std::stoi(driver_version));
  const std::string cubin = nvrtc.compile("__global__ void k() {}", Target::parse("sm_86")).cubin;
  return "using " + nvrtc.path().native() + (cubin.starts_with("--") ? " with " + cubin : "");
}

std::string build_for_sm(Text sm) {
  const int driver_version = std::stoi("0" + variable("DRIVER_VERSION"));
  const Built built =
      build("__global__ void k() {}", {Target::Kind::cuda, std::stoi(sm)},
            {.libnvrtc = variable("KILN_LIBNVRTC"), .driver_version = driver_version});
  return built.notes.at(0).second + (built.binary.starts_with("--") ? " with " + built.binary : "");
}

std::string find_llvm(Text /*unused*/) { return Llvm::open({}).path(); }

std::string compile_for_v2(Text source) {
  return Llvm::open(variable("KILN_LIBLLVM"))
      .compile(source, Target::parse("x86-64-v2"), true)
      .assembly;
}

std::string run_on_cpu(Text /*unused*/) {
  const char* source = "define i64 @twice(i64 %x) { %y = add i64 %x, %x  ret i64 %y }";
  const Image image(
      Llvm::open(variable("KILN_LIBLLVM")).compile(source, Target::host_cpu(), true).image);
  const auto twice = reinterpret_cast<std::int64_t (*)(std::int64_t)>(image.function("twice"));
  std::atomic<std::int64_t> sum = 0;
  cpu::parallel_for(1000, 0, [&](auto first, auto last) { sum += twice(last - first); });
  return std::to_string(sum);
}

std::string count_loaded(Text prefix) { return std::to_string(loaded_libraries(prefix).size()); }

std::string is_global(Text symbol) {
  return dlsym(RTLD_DEFAULT, symbol.c_str()) != nullptr ? "yes" : "no";
}

/// The remaining steps run in the child.
std::string fork_and_wait(Text /*unused*/) {
  std::fflush(stdout);
  if (kiln::test::fork_child() == 0) return "child";
  int status = 0;
  wait(&status);
  _exit(status == 0 ? 0 : 1);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::string (*)(Text)> steps{
      {"local", [](Text path) { return load(path, RTLD_LOCAL); }},
      {"global", [](Text path) { return load(path, RTLD_GLOBAL); }},
      {"driver", open_driver},
      {"device", enter_device},
      {"host-init", start_driver_as_host},
      {"nvrtc", compile_for_gpu},
      {"sm", build_for_sm},
      {"find-llvm", find_llvm},
      {"llvm", compile_for_v2},
      {"cpu", run_on_cpu},
      {"count", count_loaded},
      {"exported", is_global},
      {"fork", fork_and_wait},
  };
  for (int i = 1; i < argc; ++i) {
    const std::string step = argv[i];
    const std::string name = step.substr(0, step.find('='));
    const std::string argument = step == name ? "" : step.substr(name.size() + 1);
    alarm(60);
    try {
      std::printf("%s: %s\n", name.c_str(), steps.at(name)(argument).c_str());
    } catch (const kiln::Error& error) {
      std::printf("%s failed: %s\n", name.c_str(), error.what());
    }
  }
}
