#pragma once

#include <string>
#include <string_view>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::cli {

inline constexpr int exit_failure = 1;
inline constexpr int exit_wrong_call = 2;

/// The command line is wrong. Like an ArgumentError, it ends the program with `exit_wrong_call`.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A user's word, name or path as a message shows it.
inline std::string quote(std::string_view text) {
  constexpr std::size_t longest = 300;
  return "'" + detail::printable(text.substr(0, longest)) + (text.size() > longest ? "...'" : "'");
}

}  // namespace kiln::cli
