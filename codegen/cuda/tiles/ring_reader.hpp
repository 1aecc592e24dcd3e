// The consumers' end of the rings: where each slot is awaited, read and released.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "codegen/cuda/tiles/fragments.hpp"

namespace kiln::codegen::cuda::tiles {

/// A slot that is held, and the variable that numbers it.
struct Ticket {
  const Ring* ring;
  std::string name;
};

class RingReader {
 public:
  RingReader(const GridPlan& plan, Fragments& fragments, detail::CodeWriter& out);

  /// The slot that the ring's latest read took.
  [[nodiscard]] Ticket ticket_of(const Ring& ring) const;
  /// The slots of the staged tiles that `user` is the last to read.
  [[nodiscard]] std::vector<Ticket> tickets_of(const ir::Op& user) const;
  [[nodiscard]] std::string offset_of(const Ticket& ticket) const;

  /// Stands for a read that has a ring.
  void take_ticket(const ir::Op& read);
  /// Waits for the staged tiles that `user` is the first to read.
  void await_tiles(const ir::Op& user);
  /// Waits now for the tile that the ring's next read will take, which spares its user the wait.
  void await_next(const Ring& ring);
  void release(const std::vector<Ticket>& tickets);

  /// Fetched rows go to registers as late as can be, since each takes half as many as a tile.
  [[nodiscard]] bool loads_rows(const ir::Op& user) const { return loaded_by_.contains(&user); }
  void load_rows(const ir::Op& user);
  /// Not before the round's end, so that ptxas may put each load of a row beside its use.
  void release_rows(const ir::Block& round);

 private:
  using Users = std::map<const ir::Op*, std::vector<const Ring*>>;

  void find_users(const ir::Op& owner);
  void find_users_of_tile(const Ring& ring, const std::vector<ir::Op>& ops);
  void find_user_of_row(const Ring& ring, const std::vector<ir::Op>& ops);
  void await_tile(const Ticket& ticket);

  const GridPlan& plan_;
  Fragments& fragments_;
  detail::CodeWriter& out_;
  Users first_used_by_, last_used_by_, loaded_by_;
  std::set<const Ring*> awaited_;
};

}  // namespace kiln::codegen::cuda::tiles
