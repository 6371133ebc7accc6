// AVX-512 has 32 registers of 16 floats. A tile's height is limited by its row pointers.
#include "jobs.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

namespace specdec {
namespace {

using Vec = __m512;
constexpr int kTileRows = 12;

inline Vec Splat(float x) { return _mm512_set1_ps(x); }
inline Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec Load(const Bfloat16* from) {
  const auto halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}
inline Vec Load(const Float16* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

#include "dot_avx2.h"
// This needs all of the above.
#include "arithmetic.h"

}  // namespace

const Isa kAvx512 = Named("avx512");

}  // namespace specdec

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
