#include "src/optim/groups.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

namespace kiln::optim {
namespace {

using Parts = std::vector<const Part*>;

/// Appends the parts of that kind, in the order in which they run.
void collect(const Part& part, Node::Kind kind, Parts& parts) {
  for (const Part& inner : part.inner) collect(inner, kind, parts);
  if (part.node->kind == kind) parts.push_back(&part);
}

/// Each sequence of functions that a parameter may go through.
std::vector<Parts> routes_of(const Part& part) {
  if (part.node->kind == Node::Kind::function) return {{&part}};
  const bool has_branches = part.node->kind == Node::Kind::partition;
  std::vector<Parts> routes(has_branches ? 0 : 1);
  for (const Part& inner : part.inner) {
    const std::vector<Parts> starts =
        has_branches ? std::vector<Parts>(1) : std::exchange(routes, {});
    for (const Parts& rest : routes_of(inner)) {
      for (const Parts& start : starts) {
        Parts& route = routes.emplace_back(start);
        route.insert(route.end(), rest.begin(), rest.end());
      }
    }
  }
  return routes;
}

bool holds(const Parts& parts, const Part* part) { return std::ranges::count(parts, part) > 0; }

void add_once(Parts& parts, const Part* part) {
  if (!holds(parts, part)) parts.push_back(part);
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
  explicit GroupBuilder(Layout& layout) : layout_(layout), routes_(routes_of(layout.root)) {
    collect(layout.root, Node::Kind::function, functions_);
    collect(layout.root, Node::Kind::schedule_free, averages_);
  }

  void run() {
    follow_rate();
    const std::string decay = "weight_decay";
    Parts decaying;
    for (const Parts& route : routes_) {
      for (const Part* part : prefer_constant(having(route, decay), decay))
        add_once(decaying, part);
    }
    follow(decay, decaying, decay);
    follow_momentum();
    open_the_rest();
  }

 private:
  /// Of several rates on a route the last leads, since a later rule may undo the scale of an
  /// earlier one. A route with none has its step scaled.
  void follow_rate() {
    const std::string rate = "learning_rate";
    Parts rated, on_rated_routes, scaled;
    for (const Parts& route : routes_) {
      Parts own = prefer_constant(having(route, rate), rate);
      if (own.empty()) continue;
      const Setting lead = value_of(*own.back(), rate);
      own.insert(own.end(), averages_.begin(), averages_.end());
      for (const Part* part : own) {
        if (are_equal(value_of(*part, rate), lead)) add_once(rated, part);
      }
      on_rated_routes.insert(on_rated_routes.end(), route.begin(), route.end());
    }
    for (Parts route : routes_) {
      std::erase_if(route, [&](const Part* part) { return holds(on_rated_routes, part); });
      if (!route.empty() && route.back()->node->name != "set_to_zero")
        add_once(scaled, route.back());
    }
    for (const Part* part : scaled) add_scale("lr", *part, "update");
    follow("lr", rated, rate, !scaled.empty());
  }

  /// One rule's momentum follows on each route, if they all agree.
  void follow_momentum() {
    Parts with_betas, with_momentum;
    for (const Parts& route : routes_) {
      const Part* lead = nullptr;
      for (const Part* part : route) {
        if (!are_constant(*part, {"b1", "b2"}) && !are_constant(*part, {"momentum"})) continue;
        if (lead == nullptr || is_idle(*lead) || !is_idle(*part)) lead = part;
      }
      if (lead != nullptr)
        add_once(are_constant(*lead, {"b1", "b2"}) ? with_betas : with_momentum, lead);
    }
    if (agree(with_betas, "b1") && agree(with_betas, "b2")) {
      follow_leads("betas[0]", with_betas, "b1");
      follow("betas[1]", with_betas, "b2");
    }
    if (agree(with_momentum, "momentum")) follow_leads("momentum", with_momentum, "momentum");
  }

  /// Schedule-free's b1 stands in for the momentum of a base without any, as it does in the
  /// schedulefree package.
  void follow_leads(const std::string& key, const Parts& leads, const std::string& setting) {
    if (routes_.size() == 1 && is_idle(*leads[0]) && !averages_.empty()) {
      follow(key, averages_, "b1");
    } else {
      follow(key, leads, setting);
    }
  }

  /// A group may add an entry for any other number of a function, under that number's name.
  void open_the_rest() {
    constexpr std::array followed{"lr", "learning_rate", "weight_decay", "b1", "b2", "momentum"};
    for (const Part* part : functions_) {
      for (const auto& [setting, value] : part->node->settings) {
        if (std::holds_alternative<double>(value) && std::ranges::count(followed, setting) == 0)
          replace(setting, *part, setting);
      }
    }
  }

  void replace(const std::string& key, const Part& part, const std::string& setting) {
    Input& input = *std::ranges::find(layout_.inputs, input_name(part, setting), &Input::name);
    input.kind = kind_for(part);
    input.group_key = key;
    input.range = range_of(*part.node, setting);
  }

  static bool agree(const Parts& parts, const std::string& setting) {
    return !parts.empty() && std::ranges::all_of(parts, [&](const Part* part) {
      return value_of(*part, setting) == value_of(*parts[0], setting);
    });
  }

  static bool is_idle(const Part& part) { return !part.node->idle_state.empty(); }

  static bool are_constant(const Part& part, std::initializer_list<const char*> settings) {
    return std::ranges::all_of(settings, [&](const char* name) {
      return part.node->settings.contains(name) &&
             std::holds_alternative<double>(value_of(part, name));
    });
  }

  /// The entry replaces a setting that is one constant in all of `parts`, and scales any other.
  void follow(const std::string& key, const Parts& parts, const std::string& setting,
              bool must_scale = false) {
    if (parts.empty() && !must_scale) {
      layout_.group.push_back({key, 0});
      return;
    }
    if (!must_scale && are_constant(*parts[0], {setting.c_str()}) && agree(parts, setting)) {
      layout_.group.push_back({key, std::get<double>(value_of(*parts[0], setting))});
      for (const Part* part : parts) replace(key, *part, setting);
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
  std::vector<Parts> routes_;
  Parts functions_, averages_;
};

}  // namespace

void follow_groups(Layout& layout) { GroupBuilder(layout).run(); }

}  // namespace kiln::optim
