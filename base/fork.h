// Working in a forked child, which has its parent's memory but only one of its threads.
#pragma once

#include <memory>
#include <utility>

#include "fp8opt/detail/base/process.h"

namespace fp8opt::detail {

// Whether this process was forked from another, and has not called exec since.
bool is_forked_child();

// Whether this thread came through such a fork.
bool is_forked_thread();

// For an object whose destructor would wait for the parent's threads, or end what the parent still uses. A
// child never destroys it.
template <class T, class... Arguments>
std::shared_ptr<T> make_process_bound(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [owner = Process()](const T* object) {
            if (owner.is_current()) delete object;
          }};
}

}  // namespace fp8opt::detail
