#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace kiln::runtime {

/// A count that many threads add to. The first threads each have a word of their own, and add with
/// no locked instruction, which after a launch would wait for the driver's writes to the GPU.
class Counter {
 public:
  void add(std::uint64_t count) {
    const std::size_t thread = thread_number();
    if (thread >= words_.size()) {
      rest_.fetch_add(count, std::memory_order_relaxed);
      return;
    }
    std::atomic<std::uint64_t>& own = words_[thread].value;
    own.store(own.load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
  }

  [[nodiscard]] std::uint64_t total() const {
    std::uint64_t sum = rest_;
    for (const Word& word : words_) sum += word.value;
    return sum;
  }

 private:
  struct alignas(64) Word {
    std::atomic<std::uint64_t> value = 0;
  };

  static std::size_t thread_number() {
    static std::atomic<std::size_t> threads = 0;
    thread_local const std::size_t number = threads++;
    return number;
  }

  std::array<Word, 64> words_;
  std::atomic<std::uint64_t> rest_ = 0;
};

}  // namespace kiln::runtime
