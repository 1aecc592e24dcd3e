#include "tools/cli/syntax.hpp"

#include <fmt/format.h>

#include <cmath>

#include "ir/scalar.hpp"
#include "src/signature/spelling.hpp"
#include "tools/cli/errors.hpp"

namespace kiln::cli::syntax {
namespace {

constexpr std::size_t max_list_length = 1'000'000;

using signature::is_identifier;
using signature::read_flag;
using signature::read_number;
using signature::take_until;
using signature::trim;

class Parser {
 public:
  explicit Parser(Assignment argument) : argument_(argument) {}

  [[nodiscard]] Expression expression() const {
    std::string_view text = trim(argument_.value);
    if (text == "none" || text == "None") return Absent{};
    if (text.ends_with(".safetensors")) return ModelFile{argument_.value};
    if (text.find('[') == std::string_view::npos) return numbers(text);

    constexpr std::string_view transposed = ":transposed";
    Contents chosen{.is_transposed = text.ends_with(transposed)};
    if (chosen.is_transposed) text.remove_suffix(transposed.size());
    const bool has_fill = text.find(':') != std::string_view::npos;
    const std::string_view types = take_until(text, ":");
    if (has_fill) chosen.fill = fill(text);
    std::string_view inside = types;
    const std::string_view prefix = take_until(inside, "[");
    if (const auto name = take_until(inside, "]"); is_identifier(name) && types.ends_with(']')) {
      if (!inside.empty()) fail(fmt::format("[{}] cannot be part of a list", name));
      return Likeness{std::string(name), dtype(prefix), chosen};
    }
    return tensors(types, chosen);
  }

 private:
  [[noreturn]] void fail(std::string_view reason) const {
    throw UsageError(fmt::format("argument '{}' cannot be {}: {}", argument_.name,
                                 quote(argument_.value), reason));
  }

  [[nodiscard]] Value number(std::string_view text) const {
    if (const auto value = signature::read_scalar(text)) return *value;
    fail(
        "write a number such as 1e-4, true or false, a tensor such as f32[4,8], or a path that "
        "ends in .safetensors");
  }

  [[nodiscard]] Numbers numbers(std::string_view text) const {
    Numbers result;
    do {
      result.values.push_back(number(take_until(text, ",")));
    } while (!text.empty());
    return result;
  }

  [[nodiscard]] Fill fill(std::string_view text) const {
    if (const auto flag = read_flag(text)) return *flag ? Fill{1, 1} : Fill{0, 0};
    if (const auto constant = read_number<double>(trim(text))) return {*constant, *constant};
    const auto low = read_number<double>(take_until(text, ".."));
    const auto high = read_number<double>(trim(text));
    if (!low || !high || !(*low < *high) || !std::isfinite(*high - *low)) {
      fail("after ':' write a number, or a range such as 0..1 with the lower end first");
    }
    return {*low, *high};
  }

  [[nodiscard]] std::optional<DType> dtype(std::string_view text) const {
    if (text.empty()) return std::nullopt;
    if (const auto named = signature::read_dtype(text)) return named;
    fail(fmt::format("the dtype {} is not {}", quote(text), ir::all_dtypes.listing()));
  }

  [[nodiscard]] std::vector<std::int64_t> shape(std::string_view text) const {
    std::vector<std::int64_t> sizes;
    while (!text.empty()) {
      const std::string_view word = take_until(text, ",");
      const auto size = read_number<std::int64_t>(word);
      if (!size || *size < 0) fail(fmt::format("{} is not a size", quote(word)));
      sizes.push_back(*size);
    }
    return sizes;
  }

  [[nodiscard]] std::size_t repeats(std::string_view text) const {
    if (text.empty()) return 1;
    const auto count =
        text.starts_with('x') ? read_number<std::size_t>(trim(text.substr(1))) : std::nullopt;
    if (!count || *count == 0) {
      fail(fmt::format("after ']' write ',', ':' or a count such as x12, not {}", quote(text)));
    }
    return *count;
  }

  [[nodiscard]] Tensors tensors(std::string_view text, const Contents& chosen) const {
    Tensors result{.contents = chosen};
    std::optional<DType> current;
    do {
      const std::size_t open = text.find('[');
      if (text.find(']', open) == std::string_view::npos) fail("a shape needs both '[' and ']'");
      if (const auto named = dtype(take_until(text, "["))) current = named;
      if (!current) fail("a dtype must come before the shape, as in f32[4,8]");
      const runtime::TensorType type{*current, shape(take_until(text, "]"))};
      result.is_list = result.is_list || !text.empty();
      const std::size_t count = repeats(take_until(text, ","));
      if (count > max_list_length - result.types.size()) {
        fail(fmt::format("a list has at most {} tensors", max_list_length));
      }
      result.types.insert(result.types.end(), count, type);
    } while (!text.empty());
    return result;
  }

  Assignment argument_;
};

}  // namespace

std::optional<Assignment> split_assignment(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || !is_identifier(text.substr(0, equals))) {
    return std::nullopt;
  }
  return Assignment{text.substr(0, equals), text.substr(equals + 1)};
}

Expression parse(Assignment argument) { return Parser(argument).expression(); }

}  // namespace kiln::cli::syntax
