#include "src/python/extension/sparse.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "kiln/error.hpp"
#include "kiln/sparse.hpp"
#include "src/python/extension/dlpack.hpp"
#include "src/python/extension/refusal.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;

struct SparseRule {
  sparse::Rule rule;
};

sparse::Layout layout_in(nb::handle capsule, std::int64_t block) {
  try {
    return {tensor_in(capsule), block};
  } catch (const Refusal& refusal) {
    throw ArgumentError("the layout " + refusal.problem);
  }
}

nb::tuple as_buffers(const std::pair<sparse::Table, sparse::Table>& tables) {
  const auto buffer = [](const sparse::Table& table) {
    const std::size_t bytes = table.values.size() * sizeof(std::int32_t);
    return nb::make_tuple(table.shape, nb::bytearray(table.values.data(), bytes));
  };
  return nb::make_tuple(buffer(tables.first), buffer(tables.second));
}

}  // namespace

void define_sparse(nb::module_& core) {
  using Size = std::int64_t;
  using Sizes = std::vector<Size>;
  using Ends = std::optional<Sizes>;

  core.def("tables_for_attention", [](nb::handle capsule, Size block) {
    return as_buffers(layout_in(capsule, block).for_attention());
  });
  core.def("tables_for_stored_blocks", [](nb::handle capsule, Size block, bool transposed) {
    return as_buffers(layout_in(capsule, block).for_stored_blocks(transposed));
  });

  nb::class_<SparseRule>(core, "SparseRule")
      .def("live_blocks",
           [](const SparseRule& self, Size size, Size head, const sparse::Sampler& sampler) {
             const auto live = sparse::live_blocks(self.rule, size, head, sampler);
             return nb::bytearray(live.data(), live.size());
           })
      .def_static("dense", [] { return SparseRule{sparse::Dense{}}; })
      .def_static("fixed",
                  [](Size local, Size global, Size patterns, bool unidirectional, bool rows) {
                    return SparseRule{sparse::Fixed{local, global, patterns, unidirectional, rows}};
                  })
      .def_static(
          "variable",
          [](Size random, const Sizes& windows, const Sizes& starts, const Ends& ends,
             bool unidirectional, bool rows) {
            return SparseRule{
                sparse::Variable{random, windows, {starts, ends}, unidirectional, rows}};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def_static("big_bird",
                  [](Size random, Size window, Size global, bool unidirectional) {
                    return SparseRule{sparse::BigBird{random, window, global, unidirectional}};
                  })
      .def_static(
          "longformer",
          [](Size window, const Sizes& starts, const Ends& ends, bool unidirectional) {
            return SparseRule{sparse::Longformer{window, {starts, ends}, unidirectional}};
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_static("sliding_window", [](Size window, bool unidirectional) {
        return SparseRule{sparse::SlidingWindow{window, unidirectional}};
      });
}

}  // namespace kiln::python
