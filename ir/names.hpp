// Gives each value an identifier of its own, close to the one that it had in the source.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "ir/kernel.hpp"

namespace kiln::ir {

class Names {
 public:
  /// `wish` gives the name that a value should have if that is free.
  explicit Names(std::function<std::string(Value)> wish) : wish_(std::move(wish)) {}

  const std::string& operator[](Value value);
  void set(Value value, std::string name);
  /// `base`, or `base` with a number, which nothing else will be given.
  std::string fresh(const std::string& base);
  void reserve(std::string name) { taken_.insert(std::move(name)); }

 private:
  std::function<std::string(Value)> wish_;
  std::unordered_map<Value, std::string> names_;
  std::unordered_map<std::string, int> counts_;
  std::unordered_set<std::string> taken_;
};

}  // namespace kiln::ir
