// The lines of a manifest. Version 1 is:
//
//   kiln-manifest 1         may be left out
//   KERNEL WORD...          requests (src/signature/request.hpp). KERNEL is a library kernel,
//                           FILE.kiln[:NAME] or @LABEL[:NAME]
//   REQUEST tuned "DEVICE" "SHAPES" "CHOICES"   what tuning found (src/runtime/tune/winner.hpp)
//   @LABEL "TEXT"...        a kernel's files (kernel_text.hpp), with \\, \", \n and \xNN
//   + LINE;                 a line that Kiln wrote. Without its ';' it was cut short
//   # comment
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::runtime::deploy {

inline constexpr std::string_view manifest_heading = "kiln-manifest 1";

/// The line with the marks of one that Kiln wrote.
std::string recorded(std::string_view line);

/// `text` as one word, on one line.
std::string quoted_word(std::string_view text);

/// Spaces part words, but not within quotes or brackets, nor beside '=' or '|'. Throws Error.
std::vector<std::string> split_words(std::string_view line);

}  // namespace kiln::runtime::deploy
