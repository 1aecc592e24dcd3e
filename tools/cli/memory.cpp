#include "tools/cli/memory.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <new>

#include "kiln/error.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {

HostMemory::HostMemory(std::size_t size) : size_(size) {
  if (struct sysinfo machine{}; sysinfo(&machine) == 0) {
    const std::size_t installed = (machine.totalram + machine.totalswap) * machine.mem_unit;
    if (size > installed) {
      throw Error(fmt::format("the tensors take {}, but this machine has {} of memory",
                              format_bytes(size), format_bytes(installed)));
    }
  }
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t whole_pages = (size / huge_page + 1) * huge_page;
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(huge_page, whole_pages)));
  if (!data_) throw std::bad_alloc();
  // With small pages, first touching a model's gigabytes takes longer than all the rest of a run.
  if (size >= huge_page) madvise(data_.get(), whole_pages, MADV_HUGEPAGE);
}

}  // namespace kiln::cli
