// Writes the body of a grid. The two lowerings differ in how tiles reach shared memory and in how
// a dot is issued; the rest is here.
#pragma once

#include <map>
#include <string>

#include "codegen/cuda/tiles/fragments.hpp"

namespace kiln::codegen::cuda::tiles {

class ProgramWriter {
 public:
  ProgramWriter(const GridPlan& plan, Statements& statements, detail::CodeWriter& out)
      : plan_(plan), kernel_(plan.kernel), fragments_(plan, statements, out), out_(out) {}
  ProgramWriter(const ProgramWriter&) = delete;
  ProgramWriter& operator=(const ProgramWriter&) = delete;
  virtual ~ProgramWriter() = default;

 protected:
  virtual void emit_block(const ir::Block& block) = 0;
  /// The C++ expression for where a staged tile lies.
  virtual std::string offset_of(ir::Value tile) = 0;

  Statements& code() { return fragments_.code(); }
  /// Declares `places`, given `thread`.
  void declare_layout();
  /// Any operation but a dot or a staged read.
  void emit_plain(const ir::Op& op);
  /// Declares a loop's variables, for a lowering that writes the loop itself.
  void begin_loop(const ir::Op& loop);
  /// Passes on what the body yields.
  void end_round(const ir::Op& loop);

  /// An operand of `dot` as the device functions take it. A computed one is packed into registers,
  /// or copied to shared memory with `fence` after it.
  std::string prepare_operand(const ir::Op& dot, std::size_t side, std::string_view fence = {});
  [[nodiscard]] std::string in_shared(DotOperand operand, const std::string& offset) const;
  /// Declares an array for the pairs of a left operand in registers.
  std::string declare_pairs(ir::Value tile);

  const GridPlan& plan_;
  const ir::Kernel& kernel_;
  Fragments fragments_;
  detail::CodeWriter& out_;

 private:
  Statements::Style style();
  /// An array of a computed 16-bit tile's pairs, which the dots of one block share.
  std::string pairs_of(ir::Value tile);

  std::map<ir::Value, std::string> pairs_;
};

void emit_portable(const GridPlan& plan, Statements& statements, detail::CodeWriter& out);
void emit_consumer(const GridPlan& plan, Statements& statements, detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda::tiles
