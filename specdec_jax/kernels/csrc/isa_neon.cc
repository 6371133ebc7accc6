// 32 registers of 4 floats: a tile of 5 rows keeps its sums in 20 of them.
#include "jobs.h"

#ifdef __aarch64__
#include <arm_neon.h>

namespace specdec {
namespace {

using Vec = float32x4_t;
constexpr int kTileRows = 5;

inline Vec Splat(float x) { return vdupq_n_f32(x); }
inline Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec Load(const uint16_t* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}
inline Vec Load(const int8_t* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  const int16x8_t halves = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves)));
}

#include "tiles.h"

}  // namespace

const Isa kNeon{"neon", RunProduct, RunAttention, RunArgmax};

}  // namespace specdec
#endif
