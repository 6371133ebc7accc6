// Holds one instruction set, named by -DISA, to scalar arithmetic. Needs neither XLA nor Python,
// so that it runs under an emulator. Exits with 1 on a mismatch.
#include <cstdio>
#include <random>

#include "jobs.h"

namespace specdec {
#ifdef WIDE  // AVX-512's lanes and tile height, in vectors that any processor can run
namespace {
typedef float Vec __attribute__((vector_size(64)));
constexpr int kTileRows = 12;
inline Vec Splat(float x) { return x - Vec{}; }
inline Vec Fma(Vec a, Vec b, Vec c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
inline Vec Load(const uint16_t* from) {
  uint32_t __attribute__((vector_size(64))) words;
  for (int i = 0; i < 16; ++i) words[i] = uint32_t{from[i]} << 16;
  return (Vec)words;
}
inline Vec Load(const int8_t* from) {
  Vec values;
  for (int i = 0; i < 16; ++i) values[i] = from[i];
  return values;
}
#include "tiles.h"
}  // namespace
const Isa kWide{"wide", RunProduct, RunAttention, RunArgmax};
#endif
}  // namespace specdec

using namespace specdec;

std::vector<float> Normal(size_t count) {
  static std::mt19937 random;
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

bool ProductMatches(int rows, int depth, int columns, int bytes) {
  const int panels = (columns + kPanel - 1) / kPanel;
  auto x = Normal(rows * depth), w = Normal(panels * depth * kPanel), out = Normal(rows * columns);
  std::vector<uint16_t> halves;
  std::vector<int8_t> small;
  for (float& value : w) {
    small.push_back(value * 25);
    if (bytes == 1) value = small.back();
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    halves.push_back(bits >> 16);
    if (bytes == 2) bits &= 0xffff0000;
    std::memcpy(&value, &bits, 4);
  }
  std::vector<int64_t> all;
  for (int r = 0; r < rows; ++r) all.push_back(r);
  const void* kinds[] = {small.data(), halves.data(), w.data()};
  const void* weights = kinds[bytes / 2];
  ISA.product({x.data(), weights, bytes, out.data(), depth, columns, all.data(), rows, 0, panels});
  for (int r = 0; r < rows; ++r)
    for (int c = 0; c < columns; ++c) {
      float sum = 0;
      for (int k = 0; k < depth; ++k)
        sum = std::fma(x[r * depth + k], w[(c / kPanel * depth + k) * kPanel + c % kPanel], sum);
      if (sum != out[r * columns + c]) return false;
    }
  return true;
}

bool AttentionMatches(int queries, int keys, int dim, bool causal) {
  const int reach = 4, position = keys - queries;
  auto q = Normal(queries * dim), out = q, k = Normal(keys * dim), v = Normal(keys * dim);
  auto bias = Normal(2 * reach + 1);
  ISA.attention({q.data(), out.data(), dim, queries, position, k.data(), v.data(), keys, dim,
                 causal, bias.data(), reach});
  for (int i = 0; i < queries; ++i)
    for (int column = 0; column < dim; ++column) {
      double total = 0, sum = 0;
      for (int j = 0; j < (causal ? position + i + 1 : keys); ++j) {
        double score = bias[reach + std::clamp(position + i - j, -reach, reach)];
        for (int d = 0; d < dim; ++d) score += q[i * dim + d] * k[j * dim + d];
        total += std::exp(score), sum += std::exp(score) * v[j * dim + column];
      }
      if (!(std::abs(sum / total - out[i * dim + column]) < 1e-4)) return false;
    }
  return true;
}

int main() {
  bool good = true;
  for (int rows = 1; rows <= kPanel; ++rows)
    for (bool flag : {false, true}) {
      for (int bytes : {1, 2, 4})
        good &= ProductMatches(rows, 131, 149, bytes) && ProductMatches(6 * rows, 300, 16, bytes);
      good &= AttentionMatches(rows, 45, 20, flag) && AttentionMatches(rows, rows, 32, flag);
      const auto scores = Normal(rows * 97);
      good &= ISA.argmax(scores.data(), scores.size()) ==
              std::max_element(scores.begin(), scores.end()) - scores.begin();
    }
  std::printf("%s %s\n", ISA.name, good ? "matches" : "differs");
  return !good;
}
