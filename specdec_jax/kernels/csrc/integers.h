// Products of int8 by int8, written once. The including file defines Words, a vector of 32-bit
// words that hold four bytes each, kIntegerRows, and Dot, which adds each word's four products.
// If its Dot takes unsigned weights, it sets kWeightOffset to 128 and adds that to them.
//
// The sums are exact, so they are the same on every processor and in any order.

constexpr int kWordLanes = sizeof(Words) / sizeof(int32_t);
constexpr int kPanelWords = kPanel / kWordLanes;
constexpr int kLine = kPanel * 4;  // The bytes of one word of each of a panel's columns.
// Where one vector holds a panel, a tile takes several, so that it loads less than it multiplies.
constexpr int kIntegerPanels = kPanelWords == 1 ? kStreams : 1;

// Rounds a row to whole multiples of a step. No value, and no sum of the two in a pair, is over 127
// steps. So the two products of a pair, with weights of up to 255, fit 16 bits together.
Rounded RunRound(const float* __restrict x, int64_t depth, int8_t* __restrict bytes) {
  const auto size = [](float value) {  // As integers, magnitudes keep their order.
    int32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits & 0x7fffffff;
  };
  int32_t largest = 0, total = 0;
  for (int64_t k = 0; k < depth; ++k) largest = std::max(largest, size(x[k]));
  for (int64_t k = 0; k < depth / 2; ++k)
    largest = std::max(largest, size(x[2 * k] + x[2 * k + 1]));
  float step;
  std::memcpy(&step, &largest, sizeof step);
  step = std::max(step, 1e-30f) / 127;
  const float inverse = 1 / step;
  for (int64_t k = 0; k < depth; ++k) {
    const float shifted = x[k] * inverse + 12582912.f;  // This puts the integer in the low bits.
    int32_t bits;
    std::memcpy(&bits, &shifted, sizeof bits);
    total += bytes[k] = static_cast<int8_t>(bits);
  }
  for (int64_t k = depth; k % 4; ++k) bytes[k] = 0;
  return {step, total};
}

// Multiplies rows `first` onward by the kIntegerPanels panels from `panel`. As it goes it
// prefetches from `ahead`, `ahead_step` bytes for each line of weights that it reads.
template <int kRows = kIntegerRows>
__attribute__((always_inline)) inline void IntegerTile(const IntegerProduct& p, int first, int rows,
                                                       int64_t panel, const int8_t* ahead,
                                                       int64_t ahead_step) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return IntegerTile<kRows - 1>(p, first, rows, panel, ahead, ahead_step);
  }
  constexpr int kVecs = kIntegerPanels * kPanelWords;
  const int8_t *x = p.x + first * p.words * 4, *w[kIntegerPanels];
  for (int s = 0; s < kIntegerPanels; ++s)
    w[s] = p.weights + std::min(panel + s, p.end_panel - 1) * p.words * kLine;
  Words sums[kRows][kVecs] = {};
  for (int64_t k = 0; k < p.words; ++k) {
    Words weights[kVecs];
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v) {
      if (v % kPanelWords == 0) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
      std::memcpy(&weights[v], w[v / kPanelWords] + k * kLine + v % kPanelWords * sizeof(Words),
                  sizeof(Words));
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      int32_t word;
      std::memcpy(&word, x + (r * p.words + k) * 4, sizeof word);
#pragma GCC unroll 4
      for (int v = 0; v < kVecs; ++v) sums[r][v] = Dot(sums[r][v], word + Words{}, weights[v]);
    }
  }
  typedef float Floats __attribute__((vector_size(sizeof(Words))));
  Floats results[kRows][kVecs];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
    const Rounded row = p.rounded[first + r];
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v)
      results[r][v] =
          __builtin_convertvector(sums[r][v] - kWeightOffset * row.total, Floats) * row.step;
  }
  const int64_t column = panel * kPanel, left = std::min(p.columns, p.end_panel * kPanel) - column;
  for (int r = 0; r < kRows; ++r) {
    float* out = p.out + p.rows[first + r] * p.columns + column;
    if (left >= kIntegerPanels * kPanel)  // A constant size compiles to vector moves.
      std::memcpy(out, results[r], sizeof results[r]);
    else
      std::memcpy(out, results[r], left * sizeof(float));
  }
}

// All row tiles pass over some panels, and each prefetches its part of the next ones.
void RunIntegerProduct(const IntegerProduct& p) {
  const int tiles = (p.row_count + kIntegerRows - 1) / kIntegerRows;
  const int64_t step = (kLine + tiles - 1) / tiles, lines = kIntegerPanels * p.words;
  for (int64_t panel = p.first_panel; panel < p.end_panel; panel += kIntegerPanels)
    for (int i = 0; i < tiles; ++i) {
      const int first = p.row_count * i / tiles, end = p.row_count * (i + 1) / tiles;
      const int8_t* next = p.weights + (panel + kIntegerPanels) * p.words * kLine;
      IntegerTile(p, first, end - first, panel, next + i * step * lines, step);
    }
}
