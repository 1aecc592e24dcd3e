#include "codegen/cpu/polling.hpp"

namespace kiln::codegen::cpu {
namespace {

/// In operations on one element: well under a millisecond of arithmetic, and about a tenth of a
/// second if each one misses the cache.
constexpr std::int64_t work_between_polls = 1 << 20;

}  // namespace

void poll(Function& f, const ir::Kernel& kernel, const ir::Block& body, std::int64_t elements,
          const std::function<void()>& suspend, const std::function<void()>& resume) {
  std::int64_t work = 1;
  walk(body, [&](const ir::Op& op) { work += elements * kernel.shape_of_all(op.operands).size(); });
  const Variable done = f.work_since_poll();
  const Operand total = f.binary("add", f.get(done), integer(work));
  f.set(done, total);
  f.rarely(f.compare("icmp sge", total, integer(work_between_polls)), [&] {
    f.set(done, integer(0));
    if (suspend) suspend();
    f.return_if(f.value({DType::boolean}, "call zeroext i1 %should_stop()"));
    if (resume) resume();
  });
}

}  // namespace kiln::codegen::cpu
