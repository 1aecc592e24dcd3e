// Everything Kiln throws is a kiln::Error whose message names the cause.
#pragma once

#include <stdexcept>

#include "kiln/detail/export.hpp"

namespace kiln {

class KILN_EXPORT Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A call does not fit the kernel's parameters. Nothing has been written.
class KILN_EXPORT ArgumentError : public Error {
 public:
  using Error::Error;
};

/// Kernel text is wrong, or a compiler is missing or has failed.
class KILN_EXPORT CompileError : public Error {
 public:
  using Error::Error;
};

/// The driver or a device is missing or has failed.
class KILN_EXPORT DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace kiln
