// Other libraries refuse a negative entry of an index, where our operators leave its row out.
#pragma once

namespace torch {
class Library;
}

namespace reduce::ops {

// Whether this thread is inside one of the `_strict_*` operators, which refuse it too.
bool is_index_strict();

// Once their namesakes are there.
void define_strict_operators(torch::Library& library);

}  // namespace reduce::ops
