// Which of a nesting's settings follow the entries of torch's parameter groups.
#pragma once

#include "src/optim/layout.hpp"

namespace kiln::optim {

/// Fills `layout.group`, and marks or adds the inputs that follow it. There is always an "lr" that
/// scales the step, and a "weight_decay", since trainers read both.
void follow_groups(Layout& layout);

}  // namespace kiln::optim
