// Writes the manifest that KILN_RECORD names.
#pragma once

#include <filesystem>
#include <string_view>

#include "ir/kernel.hpp"
#include "ir/specialization.hpp"
#include "src/runtime/messages.hpp"

namespace kiln::runtime::deploy {

class Recorder {
 public:
  /// With an empty path it records nothing.
  Recorder(const std::filesystem::path& path, Messages& messages);

  /// Adds the request, followed by `more` words. A failure leaves a warning.
  void record(const ir::Kernel& kernel, const ir::Specialization& specialization,
              std::string_view more = {}) const;

 private:
  std::filesystem::path path_;
  Messages& messages_;
};

}  // namespace kiln::runtime::deploy
