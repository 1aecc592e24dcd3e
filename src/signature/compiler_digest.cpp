#include "src/signature/key.hpp"

namespace kiln::signature {

std::string compiler_digest() {
  // Volatile keeps the text in one piece, so that `strings` shows which build a program has.
  static const char* const volatile digest =
#include "compiler_digest.inc"
      ;
  return digest;
}

}  // namespace kiln::signature
