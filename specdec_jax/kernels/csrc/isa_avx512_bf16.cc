// AVX-512 with its bfloat16 dot product, which does two multiply-adds in the time of one. Inputs
// to a bfloat16 matrix are rounded to that type, as on a TPU. Sums keep the order of products.h.
#include "jobs.h"

#ifdef SPECDEC_AVX512_EXTENSIONS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512bf16"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512bf16")
#endif

namespace specdec {
namespace {

constexpr int kTileRows = 6;  // With kStreams panels, that takes 24 of the 32 registers.

// Each row's inputs as pairs of bfloat16, `stride` pairs apart and padded with zeros.
void Round(const Product& p, int64_t stride, int32_t* pairs) {
  for (int r = 0; r < p.row_count; ++r)
    for (int64_t k = 0; k < p.depth; k += 32) {
      const float* x = p.x + p.rows[r] * p.depth + k;
      const uint32_t real = p.depth - k < 32 ? (1u << (p.depth - k)) - 1 : ~0u;
      const auto both = _mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(real >> 16, x + 16),
                                            _mm512_maskz_loadu_ps(real, x));
      _mm512_storeu_si512(pairs + r * stride + k / 2, (__m512i)both);
    }
}

// Multiplies rows `first` onward by the kStreams panels from `panel`, and prefetches `ahead`.
template <int kRows = kTileRows>
void Multiply(const Product& p, const int32_t* x, int64_t stride, int first, int rows,
              int64_t panel, const char* ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Multiply<kRows - 1>(p, x, stride, first, rows, panel, ahead);
  }
  // One load holds two successive weights of each column, 16 apart. This puts them side by side.
  const __m512i columns = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(columns, _mm512_set1_epi32(0x10001)),
                                         _mm512_set1_epi32(kPanel << 16));
  const uint16_t* w[kStreams];
  for (int s = 0; s < kStreams; ++s)
    w[s] = static_cast<const uint16_t*>(p.weights) +
           std::min(panel + s, p.end_panel - 1) * p.depth * kPanel;
  x += first * stride;

  __m512 sums[kRows][kStreams] = {};
  for (int64_t k = 0; k < p.depth; k += 2) {
    __builtin_prefetch(ahead + k * kPanel * sizeof(uint16_t), 0, 2);
    const __mmask16 real = k + 1 < p.depth ? 0xffff : 0xff;
    __m512i weights[kStreams];
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s)
      weights[s] =
          _mm512_permutexvar_epi16(order, _mm512_maskz_loadu_epi32(real, w[s] + k * kPanel));
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const __m512i pair = _mm512_set1_epi32(x[r * stride + k / 2]);
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s)
        sums[r][s] = _mm512_dpbf16_ps(sums[r][s], (__m512bh)pair, (__m512bh)weights[s]);
    }
  }
#pragma GCC unroll 4
  for (int s = 0; s < kStreams; ++s) {
    if (panel + s >= p.end_panel) break;
    const int64_t column = (panel + s) * kPanel;
    const __mmask16 real = (1u << std::min<int64_t>(kPanel, p.columns - column)) - 1;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
      _mm512_mask_storeu_ps(p.out + p.rows[first + r] * p.columns + column, real, sums[r][s]);
  }
}

void RunProduct(const Product& p) {
  if (p.type != Type::kBfloat16) return kAvx512.product(p);
  thread_local std::vector<int32_t> pairs;
  // The spare line keeps a tile's rows out of one set of the cache.
  const int64_t stride = (p.depth + 31) / 32 * 16 + 16;
  pairs.resize(std::max<size_t>(pairs.size(), p.row_count * stride));
  Round(p, stride, pairs.data());
  const int tiles = (p.row_count + kTileRows - 1) / kTileRows;
  const int64_t panel_bytes = p.depth * kPanel * sizeof(uint16_t);
  for (int64_t panel = p.first_panel; panel < p.end_panel; panel += kStreams)
    for (int i = 0; i < tiles; ++i) {
      const int first = p.row_count * i / tiles, end = p.row_count * (i + 1) / tiles;
      const int64_t next = panel + kStreams + i % kStreams;
      Multiply(p, pairs.data(), stride, first, end - first, panel,
               static_cast<const char*>(p.weights) + next * panel_bytes);
    }
}

}  // namespace

void Avx512Bfloat16Product(const Product& p) { RunProduct(p); }

}  // namespace specdec

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
