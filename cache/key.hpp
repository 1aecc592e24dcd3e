// What a cached binary is looked up by.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cache {

struct Field {
  std::string name;
  std::string value;

  bool operator==(const Field&) const = default;
};

/// The value of the field of that name, or else nothing.
inline std::string_view value_of(const std::vector<Field>& fields, std::string_view name) {
  for (const Field& field : fields) {
    if (field.name == name) return field.value;
  }
  return {};
}

struct Key {
  std::vector<Field> fields;

  /// The digest of the encoded fields. It finds an entry; only the fields identify one.
  [[nodiscard]] std::string id() const;

  bool operator==(const Key&) const = default;
};

inline constexpr std::size_t digest_length = 32;

/// XXH3-128 of `bytes` in lowercase hexadecimal. It detects accidents, not forgeries.
std::string digest(std::string_view bytes);

}  // namespace kiln::cache
