// What to compile: the requests of any number of manifests (manifest_line.hpp).
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/specialization.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/runtime/deploy/winners.hpp"

namespace kiln::runtime::deploy {

/// A kernel as read from its KernelText, so that no path of this machine is left in it.
struct NamedKernel {
  std::string reference, definition;
  ir::Kernel ir;
};

struct Request {
  std::shared_ptr<const NamedKernel> kernel;
  ir::Specialization specialization;
  /// "app.manifest:3"
  std::string place;
  /// By device.
  std::map<std::string, Winners> winners;
};

class Manifest {
 public:
  explicit Manifest(ir::Library library = kernels::module_text) : library_(std::move(library)) {}

  /// Paths start from `folder`, and with none they are refused. A line may use the labels of
  /// earlier texts. Throws Error, which gives the line and the cause.
  void add(std::string_view text, std::string_view name,
           const std::optional<std::filesystem::path>& folder);

  /// Each once, by its line in `text()`.
  [[nodiscard]] const std::map<std::string, Request>& requests() const { return requests_; }
  /// The same for equal requests, however and in whatever order they were written. It names no
  /// file.
  [[nodiscard]] std::string text() const;
  /// About lines that were left out.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// The .kiln files that were read.
  [[nodiscard]] const std::set<std::filesystem::path>& files() const { return files_; }

 private:
  using Folder = std::optional<std::filesystem::path>;

  struct StoredText {
    std::vector<std::string> files;
    bool is_format_1 = false;

    bool operator==(const StoredText&) const = default;
  };

  /// Takes a heading or kernel text, and returns false for any other line.
  bool declare(const std::vector<std::string>& words);
  KernelText find(const std::string& source, std::string_view name, const Folder& folder);
  std::shared_ptr<const NamedKernel> open(const std::string& reference, const Folder& folder);

  ir::Library library_;
  std::map<std::string, StoredText> texts_;
  std::map<std::string, Request> requests_;
  std::vector<std::string> warnings_;
  std::set<std::filesystem::path> files_;
};

}  // namespace kiln::runtime::deploy
