// AVX-512 with VNNI, which multiplies and sums four bytes in one instruction.
#include "jobs.h"

#ifdef SPECDEC_AVX512_EXTENSIONS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512vnni")
#endif

namespace specdec {
namespace {

typedef int32_t Words __attribute__((vector_size(64)));
constexpr int kIntegerRows = 6, kWeightOffset = 128;

// Its first operand is unsigned. Flipping a byte's top bit adds 128 to it.
inline Words Dot(Words sums, Words x, Words w) {
  const Words raised = w ^ static_cast<int32_t>(0x80808080);
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)raised, (__m512i)x);
}

#include "integers.h"

}  // namespace

void Avx512VnniProduct(const IntegerProduct& p) { RunIntegerProduct(p); }

}  // namespace specdec

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
