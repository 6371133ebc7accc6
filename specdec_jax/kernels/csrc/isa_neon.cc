// NEON has 32 registers of 4 floats. A tile of 5 rows keeps its sums in 20 of them.
#include "jobs.h"

#ifdef __aarch64__
#include <arm_neon.h>

namespace specdec {
namespace {

using Vec = float32x4_t;
constexpr int kTileRows = 5;

inline Vec Splat(float x) { return vdupq_n_f32(x); }
inline Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec Load(const Bfloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
}
inline Vec Load(const Float16* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
}

typedef int32_t Words __attribute__((vector_size(16)));
constexpr int kIntegerRows = 5, kWeightOffset = 0;

inline Words Dot(Words sums, Words x, Words w) {
  const int8x16_t a = (int8x16_t)x, b = (int8x16_t)w;
#ifdef __ARM_FEATURE_DOTPROD
  return (Words)vdotq_s32((int32x4_t)sums, a, b);
#else
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (Words)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

#include "arithmetic.h"

}  // namespace

const Isa kNeon = Named("neon");

}  // namespace specdec
#endif
