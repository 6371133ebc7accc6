// Any other processor uses the compiler's generic vectors, with no fused multiply-add.
#include "jobs.h"

namespace specdec {
namespace {

typedef float Vec __attribute__((vector_size(16)));
constexpr int kTileRows = 2;

inline Vec Splat(float x) { return Vec{x, x, x, x}; }
inline Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
template <typename Narrow>
inline Vec Load(const Narrow* from) {
  return Vec{Widen(from[0]), Widen(from[1]), Widen(from[2]), Widen(from[3])};
}

typedef int32_t Words __attribute__((vector_size(16)));
constexpr int kIntegerRows = 2, kWeightOffset = 0;

inline Words Dot(Words sums, Words x, Words w) {
  typedef uint32_t Unsigned __attribute__((vector_size(16)));
  const auto byte = [](Words words, int n) { return (Words)((Unsigned)words << 8 * n) >> 24; };
  for (int n = 0; n < 4; ++n) sums += byte(x, n) * byte(w, n);
  return sums;
}

#include "arithmetic.h"

}  // namespace

const Isa kPortable = Named("portable");

}  // namespace specdec
