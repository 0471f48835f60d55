// What nvcc's sources get from the C library's headers, and NVRTC's must define for themselves.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_E 2.718281828459045
#define M_PI 3.141592653589793
