#include "src/signature/spelling.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <utility>

#include "ir/scalar.hpp"

namespace kiln::signature {

std::optional<DType> read_dtype(std::string_view text) {
  // A bare "float" and "int" are left out, since NumPy and PyTorch disagree on them.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> long_prefixes{
      {{"float", "f"},
       {"bfloat", "bf"},
       {"fp", "f"},
       {"int", "i"},
       {"uint", "u"},
       {"half", "f16"}}};
  std::string name(text);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  constexpr std::array<std::pair<std::string_view, DType>, 5> torch_names{
      {{"torch.float", DType::f32},
       {"torch.double", DType::f64},
       {"torch.short", DType::i16},
       {"torch.int", DType::i32},
       {"torch.long", DType::i64}}};
  for (const auto& [spelling, dtype] : torch_names) {
    if (name == spelling) return dtype;
  }
  for (const std::string_view module : {"torch.", "numpy.", "np.", "jnp."}) {
    if (name.starts_with(module)) name.erase(0, module.size());
  }
  // Their float8_e4m3, with no suffix, is another format.
  if (name == "float8_e4m3fn") return DType::f8e4m3;
  if (name == "float8_e5m2") return DType::f8e5m2;
  for (const auto& [prefix, short_form] : long_prefixes) {
    if (name.starts_with(prefix))
      return ir::dtype_named(name.replace(0, prefix.size(), short_form));
  }
  return ir::dtype_named(name);
}

std::optional<bool> read_flag(std::string_view text) {
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  return std::nullopt;
}

std::optional<Value> read_scalar(std::string_view text) {
  if (const auto flag = read_flag(text)) return *flag;
  // As an integer, -0 would lose its sign.
  if (const auto integer = read_number<std::int64_t>(text); integer && text != "-0")
    return *integer;
  if (const auto large = read_number<std::uint64_t>(text)) return *large;
  if (const auto real = read_number<double>(text)) return *real;
  return std::nullopt;
}

bool is_identifier(std::string_view text) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) == 0 &&
         std::ranges::all_of(text, is_letter);
}

std::string_view trim(std::string_view text) {
  while (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
  while (text.ends_with(' ') || text.ends_with('\t')) text.remove_suffix(1);
  return text;
}

std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + separator.size()));
  return trim(head);
}

}  // namespace kiln::signature
