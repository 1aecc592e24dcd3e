#include "src/runtime/deploy/recorder.hpp"

#include <fmt/format.h>

#include "cache/append.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/runtime/deploy/manifest_line.hpp"
#include "src/signature/request.hpp"

namespace kiln::runtime::deploy {

Recorder::Recorder(const std::filesystem::path& path, Messages& messages)
    : path_(path), messages_(messages) {
  // The host may change its working folder later.
  std::error_code error;
  if (auto whole = std::filesystem::absolute(path, error); !error) path_ = whole;
}

void Recorder::record(const ir::Kernel& kernel, const ir::Specialization& specialization,
                      std::string_view more) const {
  if (path_.empty()) return;
  const auto text = KernelText::of(kernel, kernels::module_text);
  std::vector<std::string> lines;
  if (!text.files.empty()) lines.push_back(recorded(text.definition()));
  lines.push_back(recorded(
      fmt::format("{}{}{}", text.reference(), signature::to_words(kernel, specialization), more)));
  try {
    // Amid other lines, a heading that is cut short must not pass for a request.
    const std::string upgrade = recorded(manifest_heading);
    cache::append_new_lines(path_, {manifest_heading, format_1_heading, upgrade}, lines);
  } catch (const Error& error) {
    messages_.leave_warning(fmt::format("KILN_RECORD will lack some kernels: {}", error.what()));
  }
}

}  // namespace kiln::runtime::deploy
