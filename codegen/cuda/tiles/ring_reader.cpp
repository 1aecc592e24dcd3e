#include "codegen/cuda/tiles/ring_reader.hpp"

#include <algorithm>

#include "codegen/cuda/tiles/hopper.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {

using ir::Op;
using ir::Value;

RingReader::RingReader(const GridPlan& plan, Fragments& fragments, detail::CodeWriter& out)
    : plan_(plan), fragments_(fragments), out_(out) {
  find_users(plan.grid);
}

void RingReader::find_users(const Op& owner) {
  for (const ir::Block& block : owner.blocks) {
    for (const Op& op : block.ops) {
      find_users(op);
      if (!plan_.has_ring(op)) continue;
      const Ring& ring = plan_.ring_of(op.result());
      ring.is_row ? find_user_of_row(ring, block.ops) : find_users_of_tile(ring, block.ops);
    }
  }
}

void RingReader::find_users_of_tile(const Ring& ring, const std::vector<Op>& ops) {
  const auto is_user = [&](const Op& op) {
    return plan_.residences.consumes(op, ring.read->result());
  };
  first_used_by_[&*std::find_if(ops.begin(), ops.end(), is_user)].push_back(&ring);
  if (ring.moves_to_registers) return;
  last_used_by_[&*std::find_if(ops.rbegin(), ops.rend(), is_user)].push_back(&ring);
}

void RingReader::find_user_of_row(const Ring& ring, const std::vector<Op>& ops) {
  const auto user = std::find_if(ops.begin(), ops.end(), [&](const Op& op) {
    return std::ranges::count(captures_of(op), ring.read->result()) > 0;
  });
  const bool can_wait = user != ops.end() && user->blocks.empty() && is_arithmetic(user->code);
  loaded_by_[can_wait ? &*user : ring.read].push_back(&ring);
}

Ticket RingReader::ticket_of(const Ring& ring) const {
  return {&ring, ring_name(plan_, ring) + "_ticket"};
}

std::vector<Ticket> RingReader::tickets_of(const Op& user) const {
  std::vector<Ticket> tickets;
  if (const auto found = last_used_by_.find(&user); found != last_used_by_.end()) {
    for (const Ring* ring : found->second) tickets.push_back(ticket_of(*ring));
  }
  return tickets;
}

std::string RingReader::offset_of(const Ticket& ticket) const {
  return fmt::format("{}.offset({})", ring_name(plan_, *ticket.ring), ticket.name);
}

void RingReader::take_ticket(const Op& read) {
  const Ring& ring = plan_.ring_of(read.result());
  out_.line("const u32 {} = {}.next++;", ticket_of(ring).name, ring_name(plan_, ring));
  if (ring.is_row) out_.line("{}.await({});", ring_name(plan_, ring), ticket_of(ring).name);
}

void RingReader::await_tiles(const Op& user) {
  for (const Ring* ring : first_used_by_[&user]) {
    const Ticket ticket = ticket_of(*ring);
    await_tile(ticket);
    if (!ring->moves_to_registers) continue;
    const Value tile = ring->read->result();
    const std::string name = fragments_.code().name(tile);
    out_.line("u32 {}[{}];", name, fragments_.slots(tile) / 2);
    out_.line("load_pairs<{}, {}, {}>({}, {}, thread);", ring->tile.rows,
              plan_.kernel.shape(tile).columns, plan_.layout.threads, name, offset_of(ticket));
    out_.line("pin({}), __syncwarp();", name);
    release({ticket});
  }
}

void RingReader::await_next(const Ring& ring) {
  if (awaited_.insert(&ring).second) out_.line("{0}.await({0}.next);", ring_name(plan_, ring));
}

// TMA knows only the tensor's own bounds, so the rows that `where` leaves out are zeroed here.
void RingReader::await_tile(const Ticket& ticket) {
  const Ring& ring = *ticket.ring;
  if (awaited_.erase(&ring) == 0) out_.line("{}.await({});", ring_name(plan_, ring), ticket.name);
  const ir::TileAccess access(*ring.read);
  if (plan_.residences.is_constant(access.where(), 1)) return;
  out_.open("if (!{})", fragments_.code().text(access.where_is_whole()));
  out_.open("_Pragma(\"unroll 1\") for (int i = thread % 128; i < {}; i += 128)",
            ring.tile.bytes() / 16);
  Place place{fmt::format("(i / 8 % {})", ring.tile.rows), "0"};
  const std::string is_kept = fragments_.at(access.where(), place);
  out_.line("if (!{}) reinterpret_cast<Packet<u32, 4>*>(shared + {})[i] = {{}};", is_kept,
            offset_of(ticket));
  out_.close();
  out_.line("fence_async();");
  out_.line("sync_group(group);");
  out_.close();
}

void RingReader::release(const std::vector<Ticket>& tickets) {
  for (const auto& [ring, name] : tickets)
    out_.line("{}.release({});", ring_name(plan_, *ring), name);
}

void RingReader::load_rows(const Op& user) {
  for (const Ring* ring : loaded_by_.at(&user)) {
    const Value row = ring->read->result();
    fragments_.code().declare_undefined(row, fragments_.slots(row));
    out_.line("load_row({}, {}, places);", fragments_.code().name(row),
              offset_of(ticket_of(*ring)));
  }
}

void RingReader::release_rows(const ir::Block& round) {
  for (const Op& op : round.ops) {
    if (!plan_.has_ring(op) || plan_.is_staged(op)) continue;
    out_.line("__syncwarp();");
    release({ticket_of(plan_.ring_of(op.result()))});
  }
}

}  // namespace kiln::codegen::cuda::tiles
