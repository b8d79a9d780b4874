// Includes everything that the vector loops use from outside this folder. This header must come
// before REDUCE_BEGIN_TARGET. The linker keeps one copy of each inline function for all sources, so
// every copy must be built to run on any processor.
#pragma once

#include <span>

#include "cpu/float_mode.h"
#include "cpu/members.h"
#include "cpu/piece.h"
#include "cpu/simd/table.h"
#include "job/results.h"

#ifdef __x86_64__
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define REDUCE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define REDUCE_BEGIN_TARGET(features) \
  REDUCE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define REDUCE_END_TARGET REDUCE_PRAGMA(clang attribute pop)
#else
#define REDUCE_BEGIN_TARGET(features) REDUCE_PRAGMA(GCC target(features))
// GCC instantiates templates at the end of the file, and needs the target there too.
#define REDUCE_END_TARGET
#endif
