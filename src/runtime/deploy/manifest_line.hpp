// The lines of a manifest. Format 2 is:
//
//   kiln-manifest 2         may be left out
//   KERNEL WORD...          requests (src/signature/request.hpp). KERNEL is a library kernel,
//                           FILE.kiln[:NAME] or @LABEL[:NAME]
//   REQUEST tuned "DEVICE" "SHAPES" "CHOICES"   what tuning found (winners.hpp)
//   @LABEL format=2 "TEXT"...   a kernel's files (kernel_text.hpp), with \\, \", \n and \xNN
//   + LINE;                 a line that Kiln wrote. Without its ';' it was cut short
//   # comment
//
// Format 1 has the heading `kiln-manifest 1`, and no `format=2` (format_1.hpp). No line's meaning
// depends on the heading, since files are joined and sorted, and releases may record into one file
// at once. The heading only makes an earlier release refuse the file.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::runtime::deploy {

inline constexpr std::string_view manifest_heading = "kiln-manifest 2";
inline constexpr std::string_view format_1_heading = "kiln-manifest 1";
inline constexpr std::string_view text_format_word = "format=2";

/// The line with the marks of one that Kiln wrote.
std::string recorded(std::string_view line);

/// `text` as one word, on one line.
std::string quoted_word(std::string_view text);

/// Spaces part words, but not within quotes or brackets, nor beside '=' or '|'. Throws Error.
std::vector<std::string> split_words(std::string_view line);

}  // namespace kiln::runtime::deploy
