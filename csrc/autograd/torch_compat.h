// What differs between the torch releases that we support.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

namespace reduce::autograd {

template <class NodeType, class... Arguments>
auto make_node(Arguments&&... arguments) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return std::shared_ptr<NodeType>(new NodeType(std::forward<Arguments>(arguments)...),
                                   torch::autograd::deleteNode);
#else
  return c10::make_intrusive<NodeType>(std::forward<Arguments>(arguments)...);
#endif
}

}  // namespace reduce::autograd
