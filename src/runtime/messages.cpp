#include "src/runtime/messages.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "src/runtime/critical_section.hpp"

namespace kiln::runtime {

void Messages::say(std::string_view line) const {
  if (options_.on_message) return options_.on_message(line);
  const std::string text = fmt::format("{}\n", line);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

void Messages::warn_once(std::string_view warning) {
  leave_warning(warning);
  say_warnings();
}

void Messages::leave_warning(std::string_view warning) {
  const CriticalSection section;
  const std::lock_guard lock(mutex_);
  if (!warning.empty() && std::ranges::count(warnings_, warning) == 0)
    warnings_.emplace_back(warning);
}

void Messages::say_warnings() {
  const auto next = [&]() -> std::string {
    const CriticalSection section;
    const std::lock_guard lock(mutex_);
    return warnings_said_ < warnings_.size() ? warnings_[warnings_said_++] : "";
  };
  for (std::string warning = next(); !warning.empty(); warning = next())
    say("kiln: warning: " + warning);
}

}  // namespace kiln::runtime
