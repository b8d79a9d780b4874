// Other libraries refuse a negative entry of an index, where our operators leave its row out.
#pragma once

namespace torch {
class Library;
}

namespace reduce::ops {

// True for the first grouping within a `_strict_*` operator. Calls that come later, as from a hook,
// are not the caller's.
bool take_strictness();

// Once their namesakes are there.
void define_strict_operators(torch::Library& library);

}  // namespace reduce::ops
