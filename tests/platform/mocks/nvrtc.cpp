// NVRTC MOCK_MAJOR.MOCK_MINOR. Like the real one, it asks for its builtins by bare name when it
// compiles. Its "cubin" is the options that it was given.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string>

struct _nvrtcProgram {
  std::string output, log;
};

namespace {

#if MOCK_MAJOR == 12 && MOCK_MINOR < 9
constexpr std::array architectures{75, 80, 86, 87, 89, 90, 100, 101, 120};
#else
constexpr std::array architectures{75, 80, 86, 87, 89, 90, 100, 103, 120, 121};
#endif

nvrtcResult give_size(const std::string& text, std::size_t* out) {
  *out = text.size();
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& text, char* out) {
  text.copy(out, text.size());
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = MOCK_MAJOR;
  *minor = MOCK_MINOR;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = architectures.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* out) {
  std::copy(architectures.begin(), architectures.end(), out);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char*, int,
                               const char* const*, const char* const*) {
  *program = new _nvrtcProgram;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  const std::string builtins =
      "libnvrtc-builtins.so." + std::to_string(MOCK_MAJOR) + "." + std::to_string(MOCK_MINOR);
  if (dlopen(builtins.c_str(), RTLD_NOW) == nullptr) {
    program->log = "the mock's log: failed to open " + builtins;
    return NVRTC_ERROR_BUILTIN_OPERATION_FAILURE;
  }
  for (int i = 0; i < count; ++i) program->output += std::string(options[i]) + " ";
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* out) { return give_size(p->log, out); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* out) { return give(p->log, out); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* out) { return give_size(p->output, out); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* out) { return give(p->output, out); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram p, size_t* out) { return give_size(p->output, out); }
nvrtcResult nvrtcGetPTX(nvrtcProgram p, char* out) { return give(p->output, out); }
