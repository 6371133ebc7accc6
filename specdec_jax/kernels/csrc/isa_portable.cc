// For any other processor: the compiler's generic vectors, with no fused multiply-add.
#include "jobs.h"

namespace specdec {
namespace {

typedef float Vec __attribute__((vector_size(16)));
constexpr int kTileRows = 2;

inline Vec Splat(float x) { return Vec{x, x, x, x}; }
inline Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec Load(const uint16_t* from) {
  typedef uint32_t Words __attribute__((vector_size(16)));
  return (Vec)(Words{from[0], from[1], from[2], from[3]} << 16);
}
inline Vec Load(const int8_t* from) {
  return Vec{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}

#include "tiles.h"

}  // namespace

const Isa kPortable{"portable", RunProduct, RunAttention, RunArgmax};

}  // namespace specdec
