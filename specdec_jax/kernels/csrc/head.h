// The best token, with float32 scores for only the few tokens that could be it.
//
// Write token v's weights as w = c + d * u, where c is the mean of all tokens' and d scales each
// dimension. With y = d * x, its score is x.c + y.u. Round u to u' and y to y', both in int8. Then
//
//   y.u = y'.u' + (y - y').u' + y.(u - u')  <=  y'.u' + |y - y'| |u'| + |y| |u - u'|
//
// by Cauchy-Schwarz. With room for float32's own rounding, that bounds the score which the full
// head would compute. A bias and a penalty keep the order of scores, so they apply to the bound
// too. A token whose bound is under a score that has been computed cannot win, or even tie.
#pragma once

#include <numeric>

#include "linear.h"

namespace specdec {

// weights -> the screen: u' in int8, terms[3, columns] and inputs[2, depth], largest[1].
// The terms are each token's step, |u'| and |u - u'|. The inputs are c and d. The largest is of
// |w|.
inline ffi::Error Screen(ffi::ThreadPool pool, ffi::AnyBuffer weights, ffi::Result<Bytes> bytes,
                         ffi::Result<Floats> terms, ffi::Result<Floats> inputs,
                         ffi::Result<Floats> largest) {
  const Matrix w(weights, inputs->dimensions()[1], terms->dimensions()[1]);
  float *centre = inputs->typed_data(), *scales = centre + w.depth;
  // Any c and d give a true bound, so a sample of the tokens is enough to choose them.
  std::vector<float> row(w.depth);
  std::vector<double> sums(w.depth), squares(w.depth);
  int64_t samples = 0;
  for (int64_t v = 0; v < w.columns; v += w.columns / 2048 + 1, ++samples) {
    w.Read(v, row.data());
    for (int64_t k = 0; k < w.depth; ++k) sums[k] += row[k], squares[k] += double{row[k]} * row[k];
  }
  for (int64_t k = 0; k < w.depth; ++k) {
    const double mean = sums[k] / samples, variance = squares[k] / samples - mean * mean;
    centre[k] = mean, scales[k] = variance > 1e-30 ? std::sqrt(variance) : 1;
  }

  std::vector<double> norms(w.panels);
  std::fill_n(bytes->typed_data(), bytes->element_count(), 0);
  Team::Run(pool, w.panels, [&](int64_t panel) {
    std::vector<float> row(w.depth);
    std::vector<double> u(w.depth);
    for (int64_t v = panel * kPanel; v < std::min(w.columns, (panel + 1) * kPanel); ++v) {
      w.Read(v, row.data());
      double top = 1e-30, whole = 0, rounded = 0, error = 0;
      for (int64_t k = 0; k < w.depth; ++k) {
        u[k] = (double{row[k]} - centre[k]) / scales[k];
        top = std::max(top, std::abs(u[k])), whole += double{row[k]} * row[k];
      }
      const float step = top / 127;
      const double inverse = 1.0 / step;
      for (int64_t k = 0; k < w.depth; ++k) {
        const int units = static_cast<int>(u[k] * inverse + 128.5) - 128;
        const double near = units * double{step};
        bytes->typed_data()[((panel * w.Words() + k / 4) * kPanel + v % kPanel) * 4 + k % 4] =
            units;
        rounded += near * near, error += (u[k] - near) * (u[k] - near);
      }
      float* own = terms->typed_data() + v;
      own[0] = step, own[w.columns] = std::sqrt(rounded), own[2 * w.columns] = std::sqrt(error);
      norms[panel] = std::max(norms[panel], whole);
    }
  });
  largest->typed_data()[0] = std::sqrt(*std::max_element(norms.begin(), norms.end()));
  return ffi::Error::Success();
}

// Rounds y for one position into `bytes`, and gives the terms of its bounds.
inline Bounds Prepare(const Isa& isa, const float* x, int64_t depth, const float* inputs,
                      float largest, int8_t* bytes, Rounded& rounded) {
  std::vector<float> y(depth);
  for (int64_t k = 0; k < depth; ++k) y[k] = x[k] * inputs[depth + k];
  rounded = isa.round(y.data(), depth, bytes);
  double shift = 0, x_norm = 0, y_norm = 0, error = 0;
  for (int64_t k = 0; k < depth; ++k) {
    const double exact = double{x[k]} * inputs[depth + k],
                 off = exact - bytes[k] * double{rounded.step};
    shift += double{x[k]} * inputs[k], x_norm += double{x[k]} * x[k];
    y_norm += exact * exact, error += off * off;
  }
  // A float32 sum of n products is within n / 2^24 of |x| |w|; this allows twice that. The other
  // allowances cover the rounding of the bound itself. A sum that might overflow has no bound.
  const double most = std::sqrt(x_norm) * largest;
  const double room = most < 1e37 ? most * (depth + 8) * 0x1p-23 + 1e-30 : INFINITY;
  return {nullptr,
          nullptr,
          nullptr,
          static_cast<float>(1.001 * std::sqrt(error) + 0x1p-18 * std::sqrt(y_norm)),
          static_cast<float>(1.001 * std::sqrt(y_norm)),
          static_cast<float>(shift + room)};
}

// One position's banned and penalised tokens. Ids outside the vocabulary stand for none.
class Limits {
 public:
  Limits(const Counts& banned, const Counts& penalised, int64_t at, float penalty, int64_t columns)
      : banned_(Of(banned, at, columns)),
        penalised_(Of(penalised, at, columns)),
        penalty_(penalty) {}

  // To the scores of the tokens from `first` to `end`.
  void Apply(float* scores, int64_t first, int64_t end) const {
    for (const int32_t v : penalised_)
      if (first <= v && v < end)
        scores[v] = scores[v] < 0 ? scores[v] * penalty_ : scores[v] / penalty_;
    for (const int32_t v : banned_)
      if (first <= v && v < end) scores[v] = -INFINITY;
  }

 private:
  static std::vector<int32_t> Of(const Counts& lists, int64_t at, int64_t columns) {
    const int64_t size = lists.dimensions()[2];
    std::vector<int32_t> ids;
    std::copy_if(lists.typed_data() + at * size, lists.typed_data() + (at + 1) * size,
                 std::back_inserter(ids), [&](int32_t v) { return 0 <= v && v < columns; });
    std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    return ids;
  }

  std::vector<int32_t> banned_, penalised_;
  float penalty_;
};

// Replaces bounds by scores, a panel at a time, until the highest of them all is a score.
inline int32_t BestWithin(const Isa& isa, const Matrix& w, const float* x, const Finish& finish,
                          const Limits& limits, float* scores) {
  float best = -INFINITY;
  const auto compute = [&](int64_t token) {
    const int64_t row = 0, panel = token / kPanel;
    const int64_t first = panel * kPanel, end = std::min(w.columns, first + kPanel);
    isa.product({x, w.data, w.type, scores, w.depth, w.columns, &row, 1, panel, panel + 1});
    isa.finish(finish, scores, nullptr, first, end);
    limits.Apply(scores, first, end);
    for (int64_t v = first; v < end; ++v) best = scores[v] > best ? scores[v] : best;
    return end;
  };
  const int64_t likeliest = isa.argmax(scores, w.columns), after = compute(likeliest);
  for (int64_t v = 0; (v = isa.find_reaching(scores, v, w.columns, best)) < w.columns;)
    v = v / kPanel == likeliest / kPanel ? after : compute(v);
  return isa.argmax(scores, w.columns);
}

// x[batch, length, depth] -> the best token [batch, length] under its limits; 0 where not live.
// int8 weights, with their scale, give their scores at once and have no screen.
inline ffi::Error Best(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Counts live,
                       Floats scale, Floats bias, Counts banned, Counts penalised, Bytes screen,
                       Floats terms, Floats inputs, Floats largest, ffi::Result<Counts> out,
                       int64_t columns, float penalty, int32_t index) {
  constexpr int64_t kPositions = 32;  // whose scores are held at once
  const Isa& isa = Choose(index);
  const Matrix w(weights, x.dimensions()[2], columns);
  const bool screened = w.type != Type::kInt8;
  const int8_t* bytes = screened ? screen.typed_data() : static_cast<const int8_t*>(w.data);
  const Finish finish{OrNull(scale), OrNull(bias), false};
  const std::vector<int64_t> all = LivePositions(live, x.dimensions()[1]);
  std::fill_n(out->typed_data(), out->element_count(), 0);

  thread_local std::vector<float> kept;
  kept.resize(std::max<size_t>(kept.size(), std::min<int64_t>(kPositions, all.size()) * columns));
  float* scores = kept.data();
  RoundedRows rows(kPositions, w.Words());
  Bounds bounds[kPositions];
  int64_t numbers[kPositions];
  std::iota(numbers, numbers + kPositions, 0);

  for (size_t done = 0; done < all.size(); done += kPositions) {
    const int64_t count = std::min<int64_t>(kPositions, all.size() - done);
    const auto input = [&](int64_t i) { return x.typed_data() + all[done + i] * w.depth; };
    for (int64_t i = 0; i < count; ++i)
      if (screened)
        bounds[i] = Prepare(isa, input(i), w.depth, inputs.typed_data(), largest.typed_data()[0],
                            rows.Row(i), rows.rounded[i]);
      else
        rows.rounded[i] = isa.round(input(i), w.depth, rows.Row(i));
    ForEachPart(pool, count, w.panels, [&](int64_t, int size, int64_t panel, int64_t end) {
      isa.integer_product({rows.Row(0), rows.rounded.data(), bytes, scores, w.Words(), columns,
                           numbers, size, panel, end});
    });
    Team::Run(pool, count, [&](int64_t i) {
      float* own = scores + i * columns;
      if (Bounds b = bounds[i]; screened) {
        b.steps = terms.typed_data(), b.norms = b.steps + columns, b.errors = b.norms + columns;
        isa.bounds(b, own, columns);
      }
      isa.finish(finish, own, nullptr, 0, columns);
      const Limits limits(banned, penalised, all[done + i], penalty, columns);
      limits.Apply(own, 0, columns);
      out->typed_data()[all[done + i]] =
          screened ? BestWithin(isa, w, input(i), finish, limits, own) : isa.argmax(own, columns);
    });
  }
  return ffi::Error::Success();
}

// scores[..., count] -> the log of the sum of their exponentials, with the same bits in any shape.
inline ffi::Error LogTotal(Floats scores, ffi::Result<Floats> out, int32_t isa) {
  const int64_t count = scores.dimensions().back();
  for (size_t row = 0; row < out->element_count(); ++row)
    out->typed_data()[row] = Choose(isa).log_total(scores.typed_data() + row * count, count);
  return ffi::Error::Success();
}

// scores[..., count] -> [...]
inline ffi::Error Argmax(Floats scores, ffi::Result<Counts> out, int32_t isa) {
  const int64_t count = scores.dimensions().back();
  for (size_t row = 0; row < out->element_count(); ++row)
    out->typed_data()[row] = Choose(isa).argmax(scores.typed_data() + row * count, count);
  return ffi::Error::Success();
}

}  // namespace specdec
