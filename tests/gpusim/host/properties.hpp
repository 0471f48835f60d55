// The limits of compute capability 9.0 that only the host side checks.
#pragma once

#include "core.hpp"

namespace gpusim {

constexpr unsigned kArchitecture = 90;
constexpr Index3 kMaxBlock{1024, 1024, 64};
constexpr Index3 kMaxGrid{INT32_MAX, 65535, 65535};
constexpr unsigned kDefaultSharedBytes = 48 * 1024;
constexpr unsigned kBlockRegisters = 65536;

}  // namespace gpusim
