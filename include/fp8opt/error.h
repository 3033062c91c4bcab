// Every failure is one of these exceptions. The message names the parameter, key or file and the value.
#pragma once

#include <stdexcept>

#include "fp8opt/detail/macros.h"

namespace fp8opt {

class FP8OPT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A bad argument, or a call out of order. Nothing has changed.
class FP8OPT_API ArgumentError : public Error {
 public:
  using Error::Error;
};

// A setting is malformed, out of range or not supported.
class FP8OPT_API ConfigError : public Error {
 public:
  using Error::Error;
};

// Gradients are not finite even at the smallest loss scale. The state is intact and can be saved.
class FP8OPT_API LossScaleError : public Error {
 public:
  using Error::Error;
};

// A checkpoint is damaged, another program's or newer, or does not fit the model. After a failure that left
// the state incomplete, it also says that one has to be loaded.
class FP8OPT_API CheckpointError : public Error {
 public:
  using Error::Error;
};

// The file system refused an operation.
class FP8OPT_API IoError : public Error {
 public:
  using Error::Error;
};

// The backend is absent, out of memory or has failed.
class FP8OPT_API DeviceError : public Error {
 public:
  using Error::Error;
};

// A peer failed or missed the deadline.
class FP8OPT_API CommunicationError : public Error {
 public:
  using Error::Error;
};

namespace detail {

// The one refusal of FP8Optimizer::take_weights that a load can mend.
class FP8OPT_API NonFiniteWeight : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

}  // namespace detail
}  // namespace fp8opt
