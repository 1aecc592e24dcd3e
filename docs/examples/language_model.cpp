// Trains a small language model on a text file: an MLP that predicts each byte from the few before
// it. The program owns all of its memory and works out its own gradients. Kiln runs AdamW, on all
// five tensors in one call.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <kiln/kiln.hpp>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int vocabulary = 256;
constexpr int context = 4;
constexpr int embedding_width = 16;
constexpr int hidden_width = 96;

constexpr int steps = 600;
constexpr int batch_size = 32;
constexpr int steps_per_report = 100;
constexpr double peak_lr = 1e-2;

using Bytes = std::span<const unsigned char>;

struct Matrix {
  Matrix(int row_count, int column_count)
      : rows(row_count), columns(column_count), values(std::size_t(rows) * columns) {}

  std::span<float> operator[](int row) { return std::span(values).subspan(row * columns, columns); }

  int rows;
  int columns;
  std::vector<float> values;
};

/// The model's tensors. Its gradients and AdamW's two moments have the same shapes.
struct Tensors {
  Matrix embedding{vocabulary, embedding_width};
  Matrix hidden_weight{context * embedding_width, hidden_width};
  Matrix hidden_bias{1, hidden_width};
  Matrix output_weight{hidden_width, vocabulary};
  Matrix output_bias{1, vocabulary};

  std::array<Matrix*, 5> all() {
    return {&embedding, &hidden_weight, &hidden_bias, &output_weight, &output_bias};
  }
};

/// A kiln::Tensor only points at memory, so this list stays valid for the whole of training.
std::vector<kiln::Tensor> describe(Tensors& tensors) {
  std::vector<kiln::Tensor> list;
  for (Matrix* matrix : tensors.all()) {
    list.push_back({matrix->values.data(), kiln::DType::f32, {matrix->rows, matrix->columns}});
  }
  return list;
}

void randomize(Matrix& matrix, float deviation, std::mt19937& random) {
  std::normal_distribution<float> normal(0, deviation);
  for (float& value : matrix.values) value = normal(random);
}

void add_scaled(std::span<float> sum, float scale, std::span<const float> term) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += scale * term[i];
}

std::vector<float> linear(std::span<const float> input, Matrix& weight, Matrix& bias) {
  std::vector<float> output = bias.values;
  for (int i = 0; i < weight.rows; ++i) add_scaled(output, input[i], weight[i]);
  return output;
}

/// Adds to the gradients of the layer's weight and bias, and returns that of its input.
std::vector<float> linear_backward(std::span<const float> input, Matrix& weight,
                                   std::span<const float> d_output, Matrix& d_weight,
                                   Matrix& d_bias) {
  add_scaled(d_bias.values, 1, d_output);
  std::vector<float> d_input(weight.rows);
  for (int i = 0; i < weight.rows; ++i) {
    add_scaled(d_weight[i], input[i], d_output);
    d_input[i] = std::transform_reduce(d_output.begin(), d_output.end(), weight[i].begin(), 0.0F);
  }
  return d_input;
}

std::vector<float> softmax(std::vector<float> scores) {
  const float highest = *std::max_element(scores.begin(), scores.end());
  float sum = 0;
  for (float& score : scores) sum += score = std::exp(score - highest);
  for (float& score : scores) score /= sum;
  return scores;
}

/// Adds one example's share of the batch's gradient to `d`, and returns its cross-entropy.
float backpropagate(Tensors& model, Tensors& d, Bytes before, unsigned char next) {
  std::vector<float> input;
  for (const unsigned char byte : before) {
    input.insert(input.end(), model.embedding[byte].begin(), model.embedding[byte].end());
  }
  std::vector<float> hidden = linear(input, model.hidden_weight, model.hidden_bias);
  for (float& value : hidden) value = std::tanh(value);
  const std::vector<float> chance = softmax(linear(hidden, model.output_weight, model.output_bias));

  std::vector<float> d_scores = chance;
  d_scores[next] -= 1;
  for (float& value : d_scores) value /= batch_size;
  std::vector<float> d_hidden =
      linear_backward(hidden, model.output_weight, d_scores, d.output_weight, d.output_bias);
  for (int i = 0; i < hidden_width; ++i) d_hidden[i] *= 1 - hidden[i] * hidden[i];
  const std::vector<float> d_input =
      linear_backward(input, model.hidden_weight, d_hidden, d.hidden_weight, d.hidden_bias);
  for (int i = 0; i < context; ++i) {
    add_scaled(d.embedding[before[i]], 1, std::span(d_input).subspan(i * embedding_width));
  }
  return -std::log(chance[next]);
}

void train(Bytes text) {
  std::mt19937 random(0);
  Tensors model, gradients, first_moment, second_moment;
  randomize(model.embedding, 1, random);
  randomize(model.hidden_weight, 0.1F, random);
  randomize(model.output_weight, 0.01F, random);

  const kiln::Runtime runtime;
  const kiln::Kernel adamw = runtime.kernel("adamw");
  const auto p = describe(model), g = describe(gradients);
  const auto m = describe(first_moment), v = describe(second_moment);

  std::uniform_int_distribution<std::size_t> position(context, text.size() - 1);
  double loss = 0;
  for (int step = 1; step <= steps; ++step) {
    for (Matrix* gradient : gradients.all()) std::ranges::fill(gradient->values, 0.0F);
    for (int example = 0; example < batch_size; ++example) {
      const std::size_t i = position(random);
      loss += backpropagate(model, gradients, text.subspan(i - context, context), text[i]);
    }

    // A scalar's value is no part of the key, so a schedule compiles nothing new.
    const double lr = peak_lr * (steps - step + 1) / steps;
    adamw({p, g, m, v, {"step", step}, {"lr", lr}});

    if (step == 1 || step % steps_per_report == 0) {
      const int averaged = step == 1 ? 1 : steps_per_report;
      std::printf("step %3d  loss %.3f\n", step, loss / (averaged * batch_size));
    }
    if (step % steps_per_report == 0) loss = 0;
  }
  const kiln::Stats stats = runtime.stats();
  std::printf("launches %ju, compiles %ju, disk hits %ju\n", std::uintmax_t{stats.launches},
              std::uintmax_t{stats.compiles}, std::uintmax_t{stats.disk_hits});
}

std::vector<unsigned char> read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<unsigned char> text(std::istreambuf_iterator<char>(file), {});
  if (text.size() <= context) throw std::runtime_error(path + " is too short to learn from");
  return text;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: language_model TEXT_FILE\n", stderr);
    return 2;
  }
  try {
    train(read_text(argv[1]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
