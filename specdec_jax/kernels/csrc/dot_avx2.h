// Defines what integers.h needs, in AVX2. AVX-512 without VNNI has nothing better.
typedef int32_t Words __attribute__((vector_size(32)));
constexpr int kIntegerRows = 5, kWeightOffset = 128;

// The first instruction wants one side unsigned, and flipping a byte's top bit adds 128 to it.
// It sums pairs of products in 16 bits, for which RunRound leaves room.
inline Words Dot(Words sums, Words x, Words w) {
  const Words raised = w ^ static_cast<int32_t>(0x80808080);
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)raised, (__m256i)x);
  return sums + (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
