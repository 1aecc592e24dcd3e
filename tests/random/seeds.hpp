// KILN_RANDOM_SEEDS chooses which kernels run: "all", one seed, or a range such as "100-199".
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

namespace kiln::test {

struct Seeds {
  int first, last;

  static Seeds chosen(Seeds usual, Seeds all) {
    const char* text = std::getenv("KILN_RANDOM_SEEDS");
    if (text == nullptr) return usual;
    if (std::string_view(text) == "all") return all;
    Seeds seeds{};
    const int numbers = std::sscanf(text, "%d-%d", &seeds.first, &seeds.last);
    if (numbers == 1) seeds.last = seeds.first;
    if (numbers < 1 || seeds.first < 0 || seeds.last < seeds.first) {
      throw std::runtime_error(fmt::format(
          "KILN_RANDOM_SEEDS must be all, a seed or a range such as 0-99, but is {}", text));
    }
    return seeds;
  }
};

/// Runs `check` on several threads, and goes on after it throws. Returns how often it did. What
/// `make` gives has a `name` and a `text`.
template <typename Make, typename Check>
int count_failures(Seeds seeds, const Make& make, const Check& check) {
  constexpr int most_texts = 3;
  std::atomic<int> next = seeds.first;
  std::atomic<int> failures = 0;
  const auto work = [&] {
    for (int seed = next++; seed <= seeds.last; seed = next++) {
      const auto trial = make(seed);
      try {
        check(trial, seed);
      } catch (const std::exception& error) {
        fmt::print(stderr, "{}: {:.600}\n{}", trial.name, error.what(),
                   failures++ < most_texts ? trial.text : "");
      }
    }
  };
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  return failures;
}

}  // namespace kiln::test
