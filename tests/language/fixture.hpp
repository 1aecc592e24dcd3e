#pragma once

#include <string>
#include <vector>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test {

/// Requires that `kernel k(x: T[n], y: out T[m])`, the last kernel of the text, gives `expected` on
/// every back end.
template <typename T>
void check_gives(const std::string& text, DType dtype, const std::vector<T>& x,
                 const std::vector<T>& expected) {
  INFO(text);
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory input = backend.upload(x);
    const Memory output = backend.zeros<T>(expected.size());
    backend.runtime().parse(text, "k")({input.tensor(dtype), output.tensor(dtype)});
    CHECK(output.download<T>() == expected);
  }
}

/// The same for a body and the functions that it calls, on an `x` of 1, 2, 3 and 4.
inline void check_body(const std::string& body, const std::vector<float>& expected,
                       const std::string& functions = {}) {
  check_gives<float>(functions + "\nkernel k(x: f32[n], y: out f32[m]) {\n" + body + "\n}",
                     DType::f32, {1, 2, 3, 4}, expected);
}

}  // namespace kiln::test
