// A cheap way to pass a callable to a function that is compiled elsewhere.
#pragma once

namespace reduce {

// A reference to a callable that outlives it. A function that takes one is compiled once for all
// its callers, and so is the callable, which cannot be inlined into it.
template <class... Arguments>
class Callback {
 public:
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Function*>(erased))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

}  // namespace reduce
