// kiln-fuzz TARGET CORPUS [LIBFUZZER OPTION...]. The target's seeds are put into the folder CORPUS.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "targets.hpp"

namespace {

const kiln::test::fuzz::Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const kiln::test::fuzz::Target& target : kiln::test::fuzz::targets()) {
    if (*argc > 2 && target.name == (*argv)[1]) chosen = &target;
  }
  if (chosen == nullptr) {
    std::fputs("usage: kiln-fuzz TARGET CORPUS [LIBFUZZER OPTION...]\n", stderr);
    std::exit(2);
  }
  if (const std::filesystem::path corpus = (*argv)[2]; !is_regular_file(corpus)) {
    create_directories(corpus);
    for (int number = 0; const std::string& seed : chosen->seeds()) {
      std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
    }
  }
  std::copy(*argv + 2, *argv + *argc + 1, *argv + 1);
  --*argc;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
