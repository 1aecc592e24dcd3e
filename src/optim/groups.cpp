#include "src/optim/groups.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace kiln::optim {
namespace {

using Parts = std::vector<const Part*>;

/// Appends the parts of that kind, in the order in which they run.
void collect(const Part& part, Node::Kind kind, Parts& parts) {
  for (const Part& inner : part.inner) collect(inner, kind, parts);
  if (part.node->kind == kind) parts.push_back(&part);
}

const Setting& value_of(const Part& part, const std::string& setting) {
  return part.node->settings.at(setting);
}

/// Those that have the setting as a number or a schedule. A custom rule's may be a flag.
Parts having(Parts parts, const std::string& setting) {
  std::erase_if(parts, [&](const Part* part) {
    return !part->node->settings.contains(setting) ||
           std::holds_alternative<bool>(value_of(*part, setting));
  });
  return parts;
}

bool are_equal(const Setting& a, const Setting& b) {
  const auto* left = std::get_if<NodePointer>(&a);
  const auto* right = std::get_if<NodePointer>(&b);
  if (left == nullptr || right == nullptr) return a == b;
  return (*left)->name == (*right)->name && (*left)->settings == (*right)->settings;
}

/// The parts with a constant, if they all have the same one. Otherwise all parts.
Parts prefer_constant(const Parts& parts, const std::string& setting) {
  Parts constant = parts;
  std::erase_if(constant, [&](const Part* part) {
    return !std::holds_alternative<double>(value_of(*part, setting));
  });
  const auto is_first = [&](const Part* part) {
    return value_of(*part, setting) == value_of(*constant[0], setting);
  };
  return !constant.empty() && std::ranges::all_of(constant, is_first) ? constant : parts;
}

/// The largest magnitude that a setting names, or 0 where only the host can work it out.
double peak_of(const Setting& setting) {
  if (const auto* number = std::get_if<double>(&setting)) return std::abs(*number);
  double peak = 0;
  if (const auto* schedule = std::get_if<NodePointer>(&setting)) {
    for (const auto& [name, value] : (*schedule)->settings) {
      const auto* number = std::get_if<double>(&value);
      if (number != nullptr && name.ends_with("_value")) peak = std::max(peak, std::abs(*number));
    }
  }
  return peak;
}

class GroupBuilder {
 public:
  explicit GroupBuilder(Layout& layout) : layout_(layout) {
    collect(layout.root, Node::Kind::function, functions_);
    collect(layout.root, Node::Kind::schedule_free, averages_);
  }

  void run() {
    follow_rate();
    const std::string decay = "weight_decay";
    follow(decay, prefer_constant(having(functions_, decay), decay), decay);
    follow_momentum();
  }

 private:
  /// Of several rates the last leads, since a later rule may undo the scale of an earlier one.
  void follow_rate() {
    Parts rated = prefer_constant(having(functions_, "learning_rate"), "learning_rate");
    if (rated.empty()) {
      layout_.group.push_back({"lr", 1});
      add_scale("lr", *functions_.back(), "update");
      return;
    }
    const Setting lead = value_of(*rated.back(), "learning_rate");
    rated.insert(rated.end(), averages_.begin(), averages_.end());
    std::erase_if(rated, [&](const Part* part) {
      return !are_equal(value_of(*part, "learning_rate"), lead);
    });
    follow("lr", rated, "learning_rate");
  }

  /// One rule's momentum follows. Schedule-free's b1 stands in for that of a base without any, as
  /// it does in the schedulefree package.
  void follow_momentum() {
    const Part* lead = nullptr;
    for (const Part* part : functions_) {
      if (!are_constant(*part, {"b1", "b2"}) && !are_constant(*part, {"momentum"})) continue;
      if (lead == nullptr || is_idle(*lead) || !is_idle(*part)) lead = part;
    }
    if (lead == nullptr) return;
    const bool has_betas = are_constant(*lead, {"b1", "b2"});
    const std::string key = has_betas ? "betas[0]" : "momentum";
    if (is_idle(*lead) && !averages_.empty()) {
      follow(key, averages_, "b1");
    } else {
      follow(key, {lead}, has_betas ? "b1" : "momentum");
    }
    if (has_betas) follow("betas[1]", {lead}, "b2");
  }

  static bool is_idle(const Part& part) { return !part.node->idle_state.empty(); }

  static bool are_constant(const Part& part, std::initializer_list<const char*> settings) {
    return std::ranges::all_of(settings, [&](const char* name) {
      return part.node->settings.contains(name) &&
             std::holds_alternative<double>(value_of(part, name));
    });
  }

  /// The entry replaces a setting that is one constant in all of `parts`, and scales any other.
  void follow(const std::string& key, const Parts& parts, const std::string& setting) {
    if (parts.empty()) {
      layout_.group.push_back({key, 0});
      return;
    }
    const Setting& first = value_of(*parts[0], setting);
    const auto is_first = [&](const Part* part) { return value_of(*part, setting) == first; };
    if (std::holds_alternative<double>(first) && std::ranges::all_of(parts, is_first)) {
      layout_.group.push_back({key, std::get<double>(first)});
      for (const Part* part : parts) {
        Input& input = *std::ranges::find(layout_.inputs, input_name(*part, setting), &Input::name);
        input.kind = kind_for(*part);
        input.group_key = key;
        input.range = range_of(*part->node, setting);
      }
      return;
    }
    double peak = 0;
    for (const Part* part : parts) {
      peak = std::max(peak, peak_of(value_of(*part, setting)));
      add_scale(key, *part, setting);
    }
    layout_.group.push_back({key, peak > 0 ? peak : 1});
  }

  void add_scale(const std::string& key, const Part& part, const std::string& setting) {
    layout_.inputs.push_back({.name = scale_name(part, setting),
                              .kind = kind_for(part),
                              .value = 1.0,
                              .group_key = key,
                              .range = range_of(*part.node, "learning_rate"),
                              .is_scale = true});
  }

  /// Schedule-free keeps one average, so its settings cannot differ between members.
  static Input::Kind kind_for(const Part& part) {
    return part.node->kind == Node::Kind::function ? Input::Kind::member_number
                                                   : Input::Kind::number;
  }

  Layout& layout_;
  Parts functions_, averages_;
};

}  // namespace

void follow_groups(Layout& layout) { GroupBuilder(layout).run(); }

}  // namespace kiln::optim
