// AVX2 has 16 registers of 8 floats. A tile of 6 rows keeps its sums in 12 of them.
#include "jobs.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace specdec {
namespace {

using Vec = __m256;
constexpr int kTileRows = 6;

inline Vec Splat(float x) { return _mm256_set1_ps(x); }
inline Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec Load(const Bfloat16* from) {
  const auto halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
inline Vec Load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

#include "dot_avx2.h"
// This needs all of the above.
#include "arithmetic.h"

}  // namespace

const Isa kAvx2 = Named("avx2");

}  // namespace specdec

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
