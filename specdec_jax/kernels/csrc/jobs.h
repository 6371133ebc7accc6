// What the handlers ask of an instruction set: the work, cut into independent tasks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

// Older compilers lack these instructions.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define SPECDEC_AVX512_BF16
#endif

namespace specdec {

// Weights are stored as [panels, depth, kPanel]: a panel holds kPanel output columns, so the
// product reads memory in one forward stream.
constexpr int kPanel = 16;
// The most rows that one task multiplies; their running sums must fit the first-level cache.
constexpr int kRowBlock = 96;
// The panels that a single row reads at once. Tasks take panels in multiples of this.
constexpr int kStreams = 4;

// out[row] = x[row] @ weights, for some rows and some panels.
struct Product {
  const float* x;       // [rows, depth]
  const void* weights;  // [panels, depth, kPanel]
  int weight_bytes;     // 4 for float32, 2 for bfloat16, 1 for int8
  float* out;           // [rows, columns]
  int64_t depth, columns;
  const int64_t* rows;
  int row_count;
  int64_t first_panel, end_panel;
};

// Softmax attention of up to kPanel consecutive queries of one head.
struct Attention {
  const float* queries;  // `stride` apart
  float* out;            // `stride` apart
  int64_t stride;
  int query_count;
  int64_t position;     // of the first query
  const float* keys;    // [key_count, dim]
  const float* values;  // [key_count, dim]
  int64_t key_count, dim;
  bool causal;
  const float* bias;  // [2 * reach + 1], by query position minus key position, clamped
  int64_t reach;
};

struct Isa {
  const char* name;
  void (*product)(const Product&);
  void (*attention)(const Attention&);
  int32_t (*argmax)(const float* scores, int64_t count);
};

extern const Isa kPortable, kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace specdec
