// Integer polynomials over numbered symbols.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "ir/scalar.hpp"

namespace kiln::ir {

struct Polynomial {
  /// A product of symbols, in ascending order. The constant term has none.
  using Monomial = std::vector<int>;

  /// No coefficient is 0.
  std::map<Monomial, WideInt> terms;

  static Polynomial constant(WideInt value) {
    Polynomial result;
    result.add({}, value);
    return result;
  }
  static Polynomial symbol(int number) { return {{{{number}, 1}}}; }

  [[nodiscard]] std::optional<WideInt> as_constant() const {
    if (terms.empty()) return 0;
    const auto& [monomial, coefficient] = *terms.rbegin();
    return monomial.empty() ? std::optional(coefficient) : std::nullopt;
  }

  void add(const Monomial& monomial, WideInt coefficient) {
    if ((terms[monomial] += coefficient) == 0) terms.erase(monomial);
  }

  friend Polynomial operator+(Polynomial a, const Polynomial& b) {
    for (const auto& [monomial, coefficient] : b.terms) a.add(monomial, coefficient);
    return a;
  }
  friend Polynomial operator-(Polynomial a, const Polynomial& b) {
    for (const auto& [monomial, coefficient] : b.terms) a.add(monomial, -coefficient);
    return a;
  }
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b) {
    Polynomial product;
    for (const auto& [left, x] : a.terms) {
      for (const auto& [right, y] : b.terms) {
        Monomial merged(left.size() + right.size());
        std::ranges::merge(left, right, merged.begin());
        product.add(merged, x * y);
      }
    }
    return product;
  }
  friend bool operator==(const Polynomial&, const Polynomial&) = default;
  friend bool operator<(const Polynomial& a, const Polynomial& b) { return a.terms < b.terms; }

  /// Whether each is one term, and this one is visibly a multiple of the other.
  [[nodiscard]] bool is_multiple_of(const Polynomial& other) const {
    if (terms.size() != 1 || other.terms.size() != 1) return false;
    const auto& [factors, coefficient] = *terms.begin();
    return coefficient % other.terms.begin()->second == 0 &&
           std::ranges::includes(factors, other.terms.begin()->first);
  }

  /// Whether the product of two such is quick to form, and cannot overflow.
  [[nodiscard]] bool is_small() const {
    constexpr WideInt largest = WideInt{1} << 48;
    return terms.size() <= 16 && std::ranges::all_of(terms, [&](const auto& term) {
             return term.first.size() <= 8 && -largest < term.second && term.second < largest;
           });
  }

  /// Whether it is visibly positive when every symbol is at least 1.
  [[nodiscard]] bool is_positive() const {
    WideInt least = 0;
    for (const auto& [monomial, coefficient] : terms) {
      if (coefficient < 0 && !monomial.empty()) return false;
      least += coefficient;
    }
    return least > 0;
  }
};

}  // namespace kiln::ir
