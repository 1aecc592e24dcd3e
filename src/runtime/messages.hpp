// What one runtime says to its host.
#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/kiln.hpp"

namespace kiln::runtime {

class Messages {
 public:
  explicit Messages(const Options& options) : options_(options) {}

  /// Gives one message to the host, or to standard error.
  void say(std::string_view line) const;
  /// Says it unless this runtime has said it before.
  void warn_once(std::string_view warning);

  /// A handler may call Kiln, so a warning that arises under a lock waits for `say_warnings`. An
  /// empty one is none.
  void leave_warning(std::string_view warning);
  void say_warnings();

 private:
  const Options& options_;
  std::mutex mutex_;
  std::vector<std::string> warnings_;
  std::size_t warnings_said_ = 0;
};

}  // namespace kiln::runtime
