#pragma once

#include <string>
#include <string_view>

#include "kiln/error.hpp"

namespace kiln::detail {

/// A fault in Kiln itself, never in its input. It is thrown, so that the host survives it.
class InternalError : public Error {
 public:
  explicit InternalError(std::string_view what)
      : Error("internal error in Kiln, please report it: " + std::string(what)) {}
};

inline void expect(bool holds, std::string_view what) {
  if (!holds) throw InternalError(what);
}

}  // namespace kiln::detail
