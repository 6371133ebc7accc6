// What integers.h needs, in AVX2. AVX-512 without VNNI has nothing better.
typedef int32_t Words __attribute__((vector_size(32)));
constexpr int kIntegerRows = 4, kWeightOffset = 0;

// The instruction wants one side unsigned, and saturates if that is over 128. So the weights'
// signs move to the inputs.
inline Words Dot(Words sums, Words x, Words w) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
  return sums + (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
