#include "src/runtime/deploy/format_1.hpp"

#include <array>
#include <utility>

namespace kiln::runtime::deploy {
namespace {

constexpr auto retired_files = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "format_1_files.inc"
});

std::optional<std::string_view> retired_module(std::string_view name) {
  for (const auto& [file, text] : retired_files) {
    if (file.substr(0, file.find('.')) == name) return text;
  }
  return std::nullopt;
}

}  // namespace

KernelText from_format_1(KernelText text) {
  text.carry(retired_module);
  return text;
}

}  // namespace kiln::runtime::deploy
