// The arithmetic, written once. Each isa_*.cc includes this inside its own namespace, after
// defining Vec, kTileRows, Splat, Fma and a Load for bfloat16 and for int8.
//
// Every sum runs from first term to last within one vector lane. So a row's result has the same
// bits whatever rows, padding, tile or thread it is computed with, and a block of drafts gets
// exactly the scores that one-token steps would.

constexpr int kLanes = sizeof(Vec) / sizeof(float);
constexpr int kPanelVecs = kPanel / kLanes;
// Where one vector holds a panel, a tile takes two: with one, loads would outnumber multiplications.
constexpr int kTilePanels = kPanelVecs == 1 ? 2 : 1;
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

inline Vec Load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void Store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

inline Vec Select(Ints mask, Vec yes, Vec no) {
  return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no));
}

inline Vec Max(Vec a, Vec b) { return Select(a > b, a, b); }

// sums[r][c] += x[r][k * x_step] * w[k * w_step + c], over k < depth.
template <typename Weight>
struct Tile {
  const float* x[kTileRows];
  int64_t x_step;
  const Weight* w;
  int64_t w_step;
  int64_t depth;
  float* sums;  // [panels, kRowBlock, kPanel]
  bool resume;  // add to `sums`, or start from zero
  // Memory that a later tile needs, fetched a few bytes for each k while this one computes.
  const char* ahead;
  int64_t ahead_step;
  int64_t next_panel = 0;  // from `w` and `ahead` to those of the tile's next panel, in weights
};

template <int kVecs, int kRows = kTileRows, typename Weight>
__attribute__((always_inline)) inline void Multiply(const Tile<Weight>& t, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Multiply<kVecs, kRows - 1>(t, rows);
  }
  const auto sum = [&](int r, int v) {
    return t.sums + (v / kPanelVecs * kRowBlock + r) * kPanel + v % kPanelVecs * kLanes;
  };
  Vec sums[kRows][kVecs];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v) sums[r][v] = t.resume ? Load(sum(r, v)) : Splat(0);
#pragma GCC unroll 2
  for (int64_t k = 0; k < t.depth; ++k) {
    Vec w[kVecs];
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v) {
      const int64_t panel = v / kPanelVecs * t.next_panel;
      if (v % kPanelVecs == 0)
        __builtin_prefetch(t.ahead + panel * sizeof(Weight) + k * t.ahead_step);
      w[v] = Load(t.w + panel + k * t.w_step + v % kPanelVecs * kLanes);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Vec x = Splat(t.x[r][k * t.x_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVecs; ++v) sums[r][v] = Fma(x, w[v], sums[r][v]);
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v) Store(sum(r, v), sums[r][v]);
}

// Tiles of nearly equal height: 8 rows run faster as 4 + 4 than as 6 + 2.
struct RowTiles {
  int count, height, taller;
  int Start(int tile) const { return tile * height + (tile < taller ? tile : taller); }
};

inline RowTiles SplitRows(int rows) {
  const int count = (rows + kTileRows - 1) / kTileRows;
  return {count, rows / count, rows % count};
}

// A panel is taken a slab at a time. All row tiles pass over the slab while it is in the
// first-level cache, and each fetches its share of the next, so memory never waits for arithmetic.
// A tile takes kPanels panels, one from each of as many equal runs. Returns the panels done.
template <typename Weight, int kPanels>
int64_t ProductOf(const Product& p) {
  const RowTiles tiles = SplitRows(p.row_count);
  const int64_t length = (p.end_panel - p.first_panel) / kPanels;
  const int64_t slab = (tiles.count > 2 ? 256 : 128) / kPanels;
  const int64_t share = (kPanel * sizeof(Weight) + tiles.count - 1) / tiles.count;
  alignas(64) float sums[kPanels][kRowBlock * kPanel];
  const float* x[kRowBlock];
  for (int r = 0; r < p.row_count; ++r) x[r] = p.x + p.rows[r] * p.depth;

  for (int64_t panel = p.first_panel; panel < p.first_panel + length; ++panel) {
    for (int64_t k = 0; k < p.depth; k += slab) {
      const Weight* w = static_cast<const Weight*>(p.weights) + (panel * p.depth + k) * kPanel;
      const int64_t depth = std::min(slab, p.depth - k);
      for (int i = 0; i < tiles.count; ++i) {
        const int start = tiles.Start(i), rows = tiles.Start(i + 1) - start;
        const char* ahead = reinterpret_cast<const char*>(w + slab * kPanel) + i * share * depth;
        Tile<Weight> tile{{}, 1, w, kPanel, depth, sums[0] + start * kPanel, k > 0, ahead, share};
        tile.next_panel = length * p.depth * kPanel;
        for (int r = 0; r < kTileRows; ++r) tile.x[r] = x[start + std::min(r, rows - 1)] + k;
        Multiply<kPanels * kPanelVecs>(tile, rows);
      }
    }
    for (int run = 0; run < kPanels; ++run) {
      const int64_t column = (panel + run * length) * kPanel;
      const int64_t width = std::min<int64_t>(kPanel, p.columns - column);
      for (int r = 0; r < p.row_count; ++r) {
        float* out = p.out + p.rows[r] * p.columns + column;
        if (width == kPanel)  // a constant size compiles to vector moves
          std::memcpy(out, sums[run] + r * kPanel, kPanel * sizeof(float));
        else
          std::memcpy(out, sums[run] + r * kPanel, width * sizeof(float));
      }
    }
  }
  return length * kPanels;
}

// One row is all memory traffic, and the processor's own prefetcher, given several streams to
// follow, delivers a quarter more than one stream that we prefetch. Returns the panels done.
template <typename Weight>
int64_t OneRow(const Product& p) {
  const int64_t length = (std::min(p.end_panel, p.columns / kPanel) - p.first_panel) / kStreams;
  const float* x = p.x + p.rows[0] * p.depth;
  float* out = p.out + p.rows[0] * p.columns;
  for (int64_t panel = p.first_panel; panel < p.first_panel + length; ++panel) {
    const Weight* w = static_cast<const Weight*>(p.weights) + panel * p.depth * kPanel;
    Vec sums[kStreams][kPanelVecs] = {};
    for (int64_t k = 0; k < p.depth; ++k)
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s)
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVecs; ++v) {
          const Vec weights = Load(w + (s * length * p.depth + k) * kPanel + v * kLanes);
          sums[s][v] = Fma(Splat(x[k]), weights, sums[s][v]);
        }
    for (int s = 0; s < kStreams; ++s)
      for (int v = 0; v < kPanelVecs; ++v)
        Store(out + (panel + s * length) * kPanel + v * kLanes, sums[s][v]);
  }
  return length * kStreams;
}

template <typename Weight>
void RunProductOf(Product p) {
  if (p.row_count == 1) p.first_panel += OneRow<Weight>(p);
  p.first_panel += ProductOf<Weight, kTilePanels>(p);
  if (p.first_panel < p.end_panel) ProductOf<Weight, 1>(p);
}

void RunProduct(const Product& p) {
  if (p.weight_bytes == 1) return RunProductOf<int8_t>(p);
  p.weight_bytes == 2 ? RunProductOf<uint16_t>(p) : RunProductOf<float>(p);
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2 and the Taylor series of e^r. Exactly zero
// below -60, where a term cannot change a sum that holds 1 and would only breed slow denormals.
inline Vec Exp(Vec x) {
  const Vec round = Splat(12582912.f);  // adding 1.5 * 2^23 leaves n in the low bits
  const Vec shifted = Fma(x, Splat(1.44269504f), round);
  const Vec n = shifted - round;
  const Vec r = Fma(n, Splat(-1.42860682e-6f), Fma(n, Splat(-0.693145752f), x));
  Vec series = Splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = Fma(series, r, Splat(c));
  return Select(x < Splat(-60), Splat(0), series * (Vec)(((Ints)shifted << 23) + (127 << 23)));
}

// Starts to load rows `first` to `end` of the keys or the values, as far as they are filled.
inline void Fetch(const Attention& a, const float* kv, int64_t first, int64_t end) {
  for (int64_t i = first * a.dim; i < std::min(end, a.key_count) * a.dim; i += kPanel)
    __builtin_prefetch(kv + i);
}

// weights[key][query] = key . query. Queries lie across the lanes, so keys need no packing and
// the softmax needs no sum across lanes. The weights of a step push the keys out of the caches,
// so each tile fetches the values that Mix will need.
template <int kVecs>
void Score(const Attention& a, const float* queries, float* weights) {
  for (int64_t key = 0; key < a.key_count; key += kTileRows) {
    const int rows = std::min<int64_t>(kTileRows, a.key_count - key);
    Fetch(a, a.keys, key + 2 * kTileRows, key + 3 * kTileRows);
    const char* ahead = reinterpret_cast<const char*>(a.values + key * a.dim);
    Tile<float> tile{{},    1,     queries, kPanel, a.dim, weights + key * kPanel,
                     false, ahead, rows * int64_t{sizeof(float)}};
    for (int r = 0; r < kTileRows; ++r) tile.x[r] = a.keys + (key + std::min(r, rows - 1)) * a.dim;
    Multiply<kVecs>(tile, rows);
  }
}

// Turns the scores of kLanes queries into unnormalised weights, and returns their totals.
// `offsets` holds bias and causal mask by distance, and starts at the last key's.
inline Vec Softmax(const Attention& a, const float* offsets, float* weights) {
  Vec best = Splat(-INFINITY), total = Splat(0);
  for (int64_t key = 0; key < a.key_count; ++key) {
    const Vec score = Load(weights + key * kPanel) + Load(offsets + a.key_count - 1 - key);
    Store(weights + key * kPanel, score);
    best = Max(best, score);
  }
  for (int64_t key = 0; key < a.key_count; ++key) {
    const Vec weight = Exp(Load(weights + key * kPanel) - best);
    Store(weights + key * kPanel, weight);
    total += weight;
  }
  return total;
}

// sums[panel][query][column] = the values, weighted. A slab of keys at a time, as in ProductOf.
inline void Mix(const Attention& a, const float* weights, float* sums) {
  constexpr int64_t kSlab = 32;
  const RowTiles tiles = SplitRows(a.query_count);
  for (int64_t key = 0; key < a.key_count; key += kSlab) {
    const int64_t depth = std::min(kSlab, a.key_count - key);
    for (int64_t column = 0; column < a.dim; column += kPanel) {
      const float* values = a.values + key * a.dim + column;
      const char* ahead = reinterpret_cast<const char*>(values + (key + kSlab < a.key_count) * kSlab * a.dim);
      int64_t step = a.dim;
      float padded[kSlab * kPanel];
      if (a.dim - column < kPanel) {  // a whole panel would read past the end
        std::memset(padded, 0, sizeof padded);
        for (int64_t k = 0; k < depth; ++k)
          std::memcpy(padded + k * kPanel, values + k * a.dim, (a.dim - column) * sizeof(float));
        values = padded, step = kPanel;
      }
      for (int i = 0; i < tiles.count; ++i) {
        const int start = tiles.Start(i);
        Tile<float> tile{{},      kPanel, values, step, depth, sums + (column + start) * kPanel,
                         key > 0, ahead,  a.dim * int64_t{sizeof(float)}};
        for (int r = 0; r < kTileRows; ++r) tile.x[r] = weights + key * kPanel + start + r;
        Multiply<kPanelVecs>(tile, tiles.Start(i + 1) - start);
      }
    }
  }
}

void RunAttention(const Attention& a) {
  struct alignas(64) Line {
    float lanes[kPanel];
  };
  thread_local std::vector<Line> scratch;
  const size_t lines = 2 * a.dim + kPanel + a.key_count + a.key_count / kPanel + 2;
  if (scratch.size() < lines) scratch.resize(lines);
  float* queries = reinterpret_cast<float*>(scratch.data());
  float* sums = queries + a.dim * kPanel;
  float* weights = sums + (a.dim + kPanel) * kPanel;
  float* offsets = weights + a.key_count * kPanel;

  Fetch(a, a.keys, 0, 2 * kTileRows);
  std::memset(queries, 0, a.dim * sizeof(Line));
  for (int q = 0; q < a.query_count; ++q)
    for (int64_t d = 0; d < a.dim; ++d) queries[d * kPanel + q] = a.queries[q * a.stride + d];
  for (int64_t i = 0; i < a.key_count + kPanel; ++i) {
    const int64_t distance = a.position - (a.key_count - 1) + i;
    offsets[i] = a.causal && distance < 0
                     ? -INFINITY
                     : a.bias[a.reach + std::clamp(distance, -a.reach, a.reach)];
  }

  if (a.query_count <= kLanes)
    Score<1>(a, queries, weights);
  else
    Score<kPanelVecs>(a, queries, weights);
  float totals[kPanel];
  for (int q = 0; q < a.query_count; q += kLanes)
    Store(totals + q, Softmax(a, offsets + q, weights + q));
  Mix(a, weights, sums);

  for (int q = 0; q < a.query_count; ++q)
    for (int64_t column = 0; column < a.dim; column += kPanel)
      for (int64_t c = 0, n = std::min<int64_t>(kPanel, a.dim - column); c < n; ++c)
        a.out[q * a.stride + column + c] = sums[(column + q) * kPanel + c] / totals[q];
}

// The index of the highest score, and the lowest such index. Finds the first run of scores that
// holds the maximum with vectors, then looks inside that run alone.
int32_t RunArgmax(const float* scores, int64_t count) {
  constexpr int64_t kRun = 256;
  int64_t winner = 0, start = 0;
  float best = -INFINITY;
  for (; start + kRun <= count; start += kRun) {
    Vec tops[4] = {Splat(best), Splat(best), Splat(best), Splat(best)};
    for (int64_t i = 0; i < kRun; i += 4 * kLanes)
      for (int v = 0; v < 4; ++v) tops[v] = Max(Load(scores + start + i + v * kLanes), tops[v]);
    const Vec top = Max(Max(tops[0], tops[1]), Max(tops[2], tops[3]));
    for (int lane = 0; lane < kLanes; ++lane)
      if (top[lane] > best) best = top[lane], winner = start;
  }
  for (; start < count; ++start)
    if (scores[start] > best) best = scores[start], winner = start;
  while (winner + 1 < count && scores[winner] != best) ++winner;
  return winner;
}
