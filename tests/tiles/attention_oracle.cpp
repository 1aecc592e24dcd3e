#include "tests/tiles/attention_oracle.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

namespace kiln::test {
namespace {

using Index = std::array<std::int64_t, 4>;

/// An axis of size 1 repeats.
const double* element(const Array& array, const Index& index) {
  std::int64_t place = 0;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    place = place * array.shape[axis] + (array.shape[axis] == 1 ? 0 : index[axis]);
  }
  return &array.values[place];
}

std::int64_t integer(const Array& array, const Index& index) {
  return static_cast<std::int64_t>(*element(array, index));
}

/// The 16 bits that decide whether a weight is dropped, as docs/attention-training.md defines them.
std::uint32_t dropout_bits(std::int64_t seed, const Index& index) {
  const auto [sequence, head, query, key] = index;
  const auto word = [](auto value) { return static_cast<std::uint32_t>(value); };
  std::array x{word(query & ~8), word(key & ~9), word(head), word(sequence)};
  std::array keys{word(seed), word(seed >> 32)};
  for (int round = 0; round < 7; ++round, keys[0] += 0x9e3779b9, keys[1] += 0xbb67ae85) {
    const std::uint64_t a = std::uint64_t{0xd2511f53} * x[0];
    const std::uint64_t b = std::uint64_t{0xcd9e8d57} * x[2];
    x = {word(b >> 32) ^ x[1] ^ keys[0], word(b), word(a >> 32) ^ x[3] ^ keys[1], word(a)};
  }
  return x[query / 8 % 2 * 2 + key / 8 % 2] >> key % 2 * 16 & 0xffff;
}

struct Sequence {
  std::int64_t number = 0, batch = 0, q_start = 0, q_count = 0, k_start = 0, k_count = 0;
};

class Oracle {
 public:
  Oracle(const Call& call, DType precision) : call_(call), precision_(precision) {}

  Attended run() {
    const std::int64_t rows = q_.shape[0] * q_.shape[1] * q_.shape[2];
    result_ = {std::vector<double>(rows * v_.shape[3]), std::vector(rows, -HUGE_VAL)};
    for (const std::string name : {"q", "k", "v", "bias", "sinks"}) {
      if (d_o_ == nullptr || tensor(name.c_str()) == nullptr) continue;
      result_.gradients[(name.size() > 1 ? "d_" : "d") + name].resize(
          tensor(name.c_str())->values.size());
    }
    for (const Sequence& sequence : sequences()) {
      for (std::int64_t head = 0; head < q_.shape[1]; ++head) attend(sequence, head);
    }
    for (auto& [name, gradient] : result_.gradients) {
      for (double& x : gradient) x = round(x);
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] const Array* tensor(const char* name) const {
    const auto found = call_.inputs.find(name);
    return found == call_.inputs.end() ? nullptr : &found->second;
  }

  template <typename T>
  [[nodiscard]] std::optional<T> scalar(const char* name) const {
    const auto found = call_.scalars.find(name);
    if (found == call_.scalars.end()) return std::nullopt;
    return std::get<T>(detail::variant_of(found->second));
  }

  [[nodiscard]] double round(double value) const { return rounded(value, precision_); }

  [[nodiscard]] std::vector<Sequence> sequences() const {
    std::vector<Sequence> all;
    if (const Array* offsets = tensor("q_offsets")) {
      for (std::int64_t i = 0; i + 1 < offsets->shape[0]; ++i) {
        const std::int64_t q_start = integer(*offsets, {i});
        const std::int64_t k_start = integer(*tensor("k_offsets"), {i});
        all.push_back({i, 0, q_start, integer(*offsets, {i + 1}) - q_start, k_start,
                       integer(*tensor("k_offsets"), {i + 1}) - k_start});
      }
      return all;
    }
    const Array* lengths = tensor("k_lengths");
    const std::int64_t capacity = k_.shape[2] * (pages_ != nullptr ? pages_->shape[1] : 1);
    for (std::int64_t b = 0; b < q_.shape[0]; ++b) {
      all.push_back({b, b, 0, q_.shape[2], 0, lengths ? integer(*lengths, {b}) : capacity});
    }
    return all;
  }

  [[nodiscard]] Index key_row(const Sequence& sequence, std::int64_t head, std::int64_t j) const {
    const std::int64_t kv_head = head / (q_.shape[1] / k_.shape[1]);
    if (pages_ == nullptr) return {sequence.batch, kv_head, sequence.k_start + j};
    return {integer(*pages_, {sequence.batch, j / k_.shape[2]}), kv_head, j % k_.shape[2]};
  }

  [[nodiscard]] double score(double product, const Sequence& sequence, const Index& index) const {
    const auto [batch, head, i, j] = index;
    const std::int64_t behind = i + (top_left_ ? 0 : sequence.k_count - sequence.q_count) - j;
    if ((causal_ && behind < 0) || (left_ && behind > *left_) || (right_ && -behind > *right_) ||
        (mask_ != nullptr && *element(*mask_, index) == 0) ||
        (call_.block > 0 && *element(call_.blocks, {key_row(sequence, head, j)[1], i / call_.block,
                                                    j / call_.block}) == 0)) {
      return -HUGE_VAL;
    }
    double s = round(product);
    if (softcap_) s = round(*softcap_ * round(std::tanh(round(s / *softcap_))));
    if (slopes_ != nullptr) {
      s = round(s - *element(*slopes_, {sequence.number, head}) * std::abs(behind));
    }
    return bias_ != nullptr ? round(s + *element(*bias_, index)) : s;
  }

  /// What dropout multiplies a weight by.
  [[nodiscard]] double kept(const Index& index) const {
    if (seed_ == nullptr) return 1;
    const double threshold = std::round(dropout_ * 65536);
    return dropout_bits(integer(*seed_, {}), index) < threshold ? 0 : 65536 / (65536 - threshold);
  }

  /// The place in a gradient of an element of its tensor.
  double* in_gradient(const char* name, const Array& of, const Index& index) {
    return &result_.gradients.at(name)[element(of, index) - of.values.data()];
  }

  /// The chain rule, for one query.
  void go_back(const Sequence& sequence, const Index& query, const std::vector<double>& products,
               const std::vector<double>& weights, double sink_weight) {
    const auto [batch, head, row, _] = query;
    const std::int64_t i = row - sequence.q_start;
    const double* d_o = element(*d_o_, query);
    std::vector<double> d_weights(weights.size());
    for (std::int64_t j = 0; j < sequence.k_count; ++j) {
      if (weights[j] == 0) continue;
      const double* value = element(v_, key_row(sequence, head, j));
      const double factor = kept({sequence.number, head, i, j});
      d_weights[j] = round(round(std::inner_product(d_o, d_o + v_.shape[3], value, 0.0)) * factor);
      const double weight = round(weights[j] * factor);
      double* dv = in_gradient("dv", v_, key_row(sequence, head, j));
      for (std::int64_t d = 0; d < v_.shape[3]; ++d) dv[d] += weight * d_o[d];
    }
    double delta = std::inner_product(weights.begin(), weights.end(), d_weights.begin(), 0.0);
    if (const Array* d_lse = tensor("d_lse")) delta -= *element(*d_lse, query);
    if (sinks_ != nullptr) *in_gradient("d_sinks", *sinks_, {head}) -= round(sink_weight * delta);
    const double* q = element(q_, query);
    double* dq = in_gradient("dq", q_, query);
    for (std::int64_t j = 0; j < sequence.k_count; ++j) {
      if (weights[j] == 0) continue;
      double d_score = round(weights[j] * (d_weights[j] - delta));
      if (bias_ != nullptr) *in_gradient("d_bias", *bias_, {batch, head, i, j}) += d_score;
      if (softcap_)
        d_score = round(d_score / std::pow(std::cosh(round(products[j]) / *softcap_), 2));
      const double* key = element(k_, key_row(sequence, head, j));
      double* dk = in_gradient("dk", k_, key_row(sequence, head, j));
      for (std::int64_t d = 0; d < q_.shape[3]; ++d) {
        dq[d] += d_score * scale_ * key[d];
        dk[d] += d_score * scale_ * q[d];
      }
    }
  }

  void attend(const Sequence& sequence, std::int64_t head) {
    const std::int64_t dim = q_.shape[3];
    const std::int64_t v_dim = v_.shape[3];
    const std::int64_t count = sequence.k_count;
    std::vector<double> keys(dim * count);
    std::vector<const double*> values(count);
    for (std::int64_t j = 0; j < count; ++j) {
      const double* key = element(k_, key_row(sequence, head, j));
      for (std::int64_t d = 0; d < dim; ++d) keys[d * count + j] = round(key[d] * scale_);
      values[j] = element(v_, key_row(sequence, head, j));
    }
    for (std::int64_t i = 0; i < sequence.q_count; ++i) {
      const std::int64_t row =
          (sequence.batch * q_.shape[1] + head) * q_.shape[2] + sequence.q_start + i;
      std::vector<double> s(count);
      for (std::int64_t d = 0; d < dim; ++d) {
        const double x = q_.values[row * dim + d];
        for (std::int64_t j = 0; j < count; ++j) s[j] += x * keys[d * count + j];
      }
      const std::vector<double> products = s;
      for (std::int64_t j = 0; j < count; ++j) {
        s[j] = score(s[j], sequence, {sequence.batch, head, i, j});
      }
      const double sink = sinks_ != nullptr ? *element(*sinks_, {head}) : -HUGE_VAL;
      double top = sink;
      for (const double x : s) top = std::max(top, x);
      if (top == -HUGE_VAL) continue;
      for (double& x : s) x = std::exp(x - top);
      const double total = std::accumulate(s.begin(), s.end(), std::exp(sink - top));
      double* out = &result_.o[row * v_dim];
      for (std::int64_t j = 0; j < count; ++j) {
        if (s[j] == 0) continue;
        s[j] = round(s[j] / total);
        const double weight = round(s[j] * kept({sequence.number, head, i, j}));
        for (std::int64_t d = 0; d < v_dim; ++d) out[d] += weight * values[j][d];
      }
      for (std::int64_t d = 0; d < v_dim; ++d) out[d] = round(out[d]);
      result_.lse[row] = top + std::log(total);
      if (d_o_ == nullptr) continue;
      go_back(sequence, {sequence.batch, head, sequence.q_start + i}, products, s,
              round(std::exp(sink - top) / total));
    }
  }

  const Call& call_;
  DType precision_;
  const Array &q_ = *tensor("q"), &k_ = *tensor("k"), &v_ = *tensor("v");
  const Array *bias_ = tensor("bias"), *mask_ = tensor("mask"), *slopes_ = tensor("slopes"),
              *pages_ = tensor("pages"), *seed_ = tensor("seed"), *d_o_ = tensor("d_o"),
              *sinks_ = tensor("sinks");
  double dropout_ = scalar<double>("dropout").value_or(0);
  double scale_ = scalar<double>("scale").value_or(1 / std::sqrt(q_.shape[3]));
  std::optional<double> softcap_ = scalar<double>("softcap");
  bool causal_ = scalar<bool>("causal").value_or(false);
  bool top_left_ = scalar<bool>("top_left").value_or(false);
  std::optional<std::int64_t> left_ = scalar<std::int64_t>("window_left");
  std::optional<std::int64_t> right_ = scalar<std::int64_t>("window_right");
  Attended result_;
};

}  // namespace

Attended plain_attention(const Call& call, DType precision) {
  return Oracle(call, precision).run();
}

}  // namespace kiln::test
