#include "tools/cli/member_names.hpp"

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>

#include "src/signature/spelling.hpp"
#include "tools/cli/errors.hpp"

namespace kiln::cli {
namespace {

/// The member of `list` at that position, if it has a name of its own.
const Member* named_member(const Operand& list, std::string_view position) {
  const auto index = signature::read_number<std::size_t>(position);
  if (!list.is_list || !index || *index >= list.members.size()) return nullptr;
  const Member& member = list.members[*index];
  return member.name == position ? nullptr : &member;
}

/// Replaces each `opening` POSITION `closing` for which `rename` gives a text.
void replace_positions(std::string& message, std::string_view opening, std::string_view closing,
                       const std::function<std::optional<std::string>(std::string_view)>& rename) {
  for (std::size_t at = message.find(opening); at != std::string::npos;
       at = message.find(opening, at + 1)) {
    const std::size_t start = at + opening.size();
    const std::size_t end = message.find(closing, start);
    if (end == std::string::npos) return;
    if (const auto name = rename(std::string_view(message).substr(start, end - start))) {
      message.replace(at, end + closing.size() - at, *name);
      at += name->size() - 1;
    }
  }
}

std::string renamed(const Call& call, std::string message) {
  // The words of a failed `require` are the kernel's own, and there `'x[0]'` is an element.
  const bool is_about_arguments =
      message.starts_with(fmt::format("{}: argument ", call.kernel.name()));
  for (const Operand& list : call.operands) {
    replace_positions(message, "(member ", ")", [&](std::string_view position) {
      const Member* member = named_member(list, position);
      return member != nullptr ? std::optional("(tensor " + quote(member->name) + ")")
                               : std::nullopt;
    });
    if (!is_about_arguments) continue;
    replace_positions(
        message, "'" + list.parameter.name + "[", "]'", [&](std::string_view position) {
          const Member* member = named_member(list, position);
          return member != nullptr ? std::optional(quote(list.name_of(*member))) : std::nullopt;
        });
  }
  return message;
}

}  // namespace

void with_member_names(const Call& call, const std::function<void()>& action) {
  try {
    action();
  } catch (const ArgumentError& error) {
    throw ArgumentError(renamed(call, error.what()));
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    throw Error(renamed(call, error.what()));
  }
}

}  // namespace kiln::cli
