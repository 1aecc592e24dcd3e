#include "src/runtime/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "cache/folder.hpp"
#include "ir/scalar.hpp"
#include "kiln/detail/path.hpp"
#include "kiln/detail/text.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::runtime {
namespace {

template <auto member>
bool set_text(Options& options, std::string_view value) {
  options.*member = value;
  return true;
}

template <auto member>
bool set_path(Options& options, std::string_view value) {
  options.*member = detail::expand_path(value);
  return true;
}

template <auto member>
bool set_flag(Options& options, std::string_view value) {
  const bool is_on = value == "1" || value == "true" || value == "on";
  if (!is_on && value != "0" && value != "false" && value != "off") return false;
  options.*member = is_on;
  return true;
}

template <auto member>
bool set_count(Options& options, std::string_view value) {
  const auto count = signature::read_number<std::remove_cvref_t<decltype(options.*member)>>(value);
  if (!count || *count < 1) return false;
  options.*member = *count;
  return true;
}

bool set_max_size(Options& options, std::string_view value) {
  const std::uint64_t size = read_size(value).value_or(0);
  if (size > 0) options.cache_max_size = size;
  return size > 0;
}

bool set_compile(Options& options, std::string_view value) {
  if (value != "never" && value != "auto") return set_flag<&Options::compile>(options, value);
  options.compile = value == "auto";
  return true;
}

bool set_bundles(Options& options, std::string_view value) {
  options.bundles.clear();
  while (!value.empty()) {
    const std::string_view path = signature::take_until(value, ":");
    if (!path.empty()) options.bundles.push_back(detail::expand_path(path));
  }
  return true;
}

struct Setting {
  std::string_view name;
  const char* variable;
  bool (*set)(Options&, std::string_view);
  /// Empty where any text will do.
  std::string_view wanted;

  [[nodiscard]] std::string refusal(std::string_view subject, std::string_view value) const {
    return fmt::format("{} must be {}, but is '{}'", subject, wanted, detail::printable(value));
  }
};

constexpr std::string_view any_count = "a whole number from 1 up";

constexpr auto settings = std::to_array<Setting>({
    {"cache_dir", "KILN_CACHE_DIR", set_path<&Options::cache_dir>},
    {"cache_max_size", "KILN_CACHE_MAX_SIZE", set_max_size, "a size such as 500M or 2G"},
    {"cache_max_entries", "KILN_CACHE_MAX_ENTRIES", set_count<&Options::cache_max_entries>,
     any_count},
    {"cache_shared", "KILN_CACHE_SHARED", set_flag<&Options::cache_shared>, "0 or 1"},
    {"remote_cache", "KILN_REMOTE_CACHE", set_text<&Options::remote_cache>},
    {"bundles", "KILN_BUNDLES", set_bundles},
    {"compile", "KILN_COMPILE", set_compile, "never or auto"},
    {"record", "KILN_RECORD", set_path<&Options::record>},
    {"interpret", "KILN_INTERPRET", set_flag<&Options::interpret>, "0 or 1"},
    {"log", "KILN_LOG", set_flag<&Options::log>, "0 or 1"},
    {"threads", "KILN_NUM_THREADS", set_count<&Options::threads>, any_count},
    {"lower_as", "KILN_LOWER_AS", set_text<&Options::lower_as>},
    {"libcuda", "KILN_LIBCUDA", set_path<&Options::libcuda>},
    {"libnvrtc", "KILN_LIBNVRTC", set_path<&Options::libnvrtc>},
    {"libllvm", "KILN_LIBLLVM", set_path<&Options::libllvm>},
});

}  // namespace

std::optional<std::uint64_t> read_size(std::string_view text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  double size = ir::parse_double(text.substr(0, digits)).value_or(-1);
  std::string_view unit = text.substr(digits);
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  const std::size_t prefix =
      unit.empty() ? std::string_view::npos : std::string_view("KkMmGgTt").find(unit[0]);
  if (prefix != std::string_view::npos) {
    size *= static_cast<double>(std::uint64_t{1} << (10 * (prefix / 2 + 1)));
    unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  }
  if (size < 0 || size > 0x1p62 || (!unit.empty() && unit != "B" && unit != "b"))
    return std::nullopt;
  return static_cast<std::uint64_t>(size);
}

void set_option(Options& options, std::string_view name, std::string_view value) {
  std::vector<std::string> names;
  for (const Setting& setting : settings) {
    if (setting.name == name) {
      if (setting.set(options, value)) return;
      throw ArgumentError(setting.refusal(fmt::format("option '{}'", name), value));
    }
    names.emplace_back(setting.name);
  }
  throw ArgumentError(fmt::format("there is no option '{}'{}", detail::printable(name),
                                  detail::suggestion(name, names)));
}

Options expand_paths(Options options) {
  for (std::filesystem::path* path : {&options.cache_dir, &options.record, &options.libcuda,
                                      &options.libnvrtc, &options.libllvm}) {
    *path = detail::expand_path(*path);
  }
  for (std::filesystem::path& path : options.bundles) path = detail::expand_path(path);
  return options;
}

bool is_text_option(std::string_view name) {
  const auto* setting = std::ranges::find(settings, name, &Setting::name);
  return setting != settings.end() && setting->wanted.empty();
}

}  // namespace kiln::runtime

kiln::Options kiln::Options::from_environment() {
  Options options{.cache_dir = cache::default_folder()};
  for (const runtime::Setting& setting : runtime::settings) {
    const char* value = std::getenv(setting.variable);
    // A variable that is set to nothing counts as unset.
    if (value == nullptr || *value == '\0' || setting.set(options, value)) continue;
    throw Error(setting.refusal(setting.variable, value));
  }
  return options;
}
