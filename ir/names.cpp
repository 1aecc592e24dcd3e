#include "ir/names.hpp"

namespace kiln::ir {

const std::string& Names::operator[](Value value) {
  const auto [position, is_new] = names_.try_emplace(value);
  if (is_new) position->second = fresh(wish_(value));
  return position->second;
}

void Names::set(Value value, std::string name) {
  taken_.insert(name);
  names_[value] = std::move(name);
}

std::string Names::fresh(const std::string& base) {
  std::string name = base;
  for (int& count = counts_[base]; !taken_.insert(name).second;) {
    name = base + std::to_string(++count);
  }
  return name;
}

}  // namespace kiln::ir
