// The entry points that XLA calls. Each cuts its arrays into tasks; kernels/cpu.py checks shapes.
#include "jobs.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace specdec {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Counts = ffi::Buffer<ffi::S32>;

// The instruction sets that this processor runs, best first. Handlers take an index into it.
const std::vector<const Isa*>& Supported() {
  static const auto supported = [] {
    std::vector<const Isa*> found;
#ifdef SPECDEC_AVX512_BF16
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&kAvx512Bf16);
#endif
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) found.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#elif defined(__aarch64__)
    found.push_back(&kNeon);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return supported;
}

// Compiled code can come from a cache that a better processor filled, hence the clamp.
const Isa& Choose(size_t isa) { return *Supported()[std::min(isa, Supported().size() - 1)]; }

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t LiveCount(const Counts& live, int64_t row, int64_t length) {
  return std::clamp<int64_t>(live.typed_data()[row], 0, length);
}

// Zeroes the positions of out[batch, length, ...] that are not live.
void ZeroDead(const Floats& out, const Counts& live) {
  const int64_t batch = out.dimensions()[0], length = out.dimensions()[1];
  const int64_t width = out.element_count() / (batch * length);
  for (int64_t b = 0; b < batch; ++b)
    std::fill(out.typed_data() + (b * length + LiveCount(live, b, length)) * width,
              out.typed_data() + (b + 1) * length * width, 0.f);
}

// x[batch, length, depth], weights[panels, depth, kPanel], live[batch] -> [batch, length, columns]
ffi::Error Linear(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Counts live,
                  ffi::Result<Floats> out, int32_t isa) {
  const int64_t batch = x.dimensions()[0], length = x.dimensions()[1];
  ZeroDead(*out, live);
  std::vector<int64_t> rows;
  for (int64_t b = 0; b < batch; ++b)
    for (int64_t t = 0; t < LiveCount(live, b, length); ++t) rows.push_back(b * length + t);
  if (rows.empty()) return ffi::Error::Success();

  const int64_t count = rows.size(), panels = weights.dimensions()[0];
  const int64_t blocks = CeilDiv(count, kRowBlock);
  const int bytes = ffi::ByteWidth(weights.element_type());
  // Several runs of panels for each thread, so that one that starts late still helps.
  const int64_t groups = CeilDiv(panels, kStreams);
  const int64_t runs = std::clamp<int64_t>(4 * pool.num_threads(), 1, groups);
  Team::Run(pool, blocks * runs, [&](int64_t task) {
    const int64_t block = task / runs, run = task % runs;
    const int64_t first = count * block / blocks, end = count * (block + 1) / blocks;
    Choose(isa).product({x.typed_data(), weights.untyped_data(),
                         bytes, out->typed_data(), x.dimensions()[2],
                         out->dimensions()[2], rows.data() + first, static_cast<int>(end - first),
                         groups * run / runs * kStreams,
                         std::min(panels, groups * (run + 1) / runs * kStreams)});
  });
  return ffi::Error::Success();
}

// The sum of term(0) .. term(count - 1), in an order that the compiler can vectorise as it stands.
template <typename Term>
float Sum(int64_t count, Term term) {
  float lanes[kPanel] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kPanel <= count; i += kPanel)
    for (int lane = 0; lane < kPanel; ++lane) lanes[lane] += term(i + lane);
  for (; i < count; ++i) sum += term(i);
  for (float lane : lanes) sum += lane;
  return sum;
}

// x[..., width], weight[width], bias[width] -> [..., width]. XLA is as fast at this, but orders
// its sums by the array's shape, so a block of rows would round unlike a single row.
ffi::Error Normalize(Floats x, Floats weight, Floats bias, ffi::Result<Floats> out, bool centre,
                     float epsilon) {
  const int64_t width = weight.element_count();
  const float *gains = weight.typed_data(), *offsets = bias.typed_data();
  for (size_t first = 0; first < x.element_count(); first += width) {
    const float* row = x.typed_data() + first;
    float* result = out->typed_data() + first;
    const float mean = centre ? Sum(width, [&](int64_t i) { return row[i]; }) / width : 0;
    const float squares = Sum(width, [&](int64_t i) { return (row[i] - mean) * (row[i] - mean); });
    const float scale = 1 / std::sqrt(squares / width + epsilon);
    for (int64_t i = 0; i < width; ++i) result[i] = (row[i] - mean) * scale * gains[i] + offsets[i];
  }
  return ffi::Error::Success();
}

// queries[batch, length, heads, dim], kv[batch, heads, 2, slots, dim], bias[heads, distances],
// and filled, start, live[batch] -> [batch, length, heads, dim]
ffi::Error Attend(ffi::ThreadPool pool, Floats queries, Floats kv, Floats bias, Counts filled,
                  Counts start, Counts live, ffi::Result<Floats> out, bool causal, int32_t isa) {
  const auto shape = queries.dimensions();
  const int64_t batch = shape[0], length = shape[1], heads = shape[2], dim = shape[3];
  const int64_t slots = kv.dimensions()[3], distances = bias.dimensions()[1];
  const int64_t blocks = CeilDiv(length, kPanel);
  ZeroDead(*out, live);
  Team::Run(pool, batch * heads * blocks, [&](int64_t task) {
    const int64_t b = task / blocks / heads, h = task / blocks % heads, t = task % blocks * kPanel;
    const int count = std::min<int64_t>(kPanel, LiveCount(live, b, length) - t);
    if (count <= 0) return;
    const int64_t position = start.typed_data()[b] + t;
    int64_t keys = filled.typed_data()[b];
    if (causal) keys = std::min(keys, position + count);
    const int64_t offset = ((b * length + t) * heads + h) * dim;
    const float* entries = kv.typed_data() + (b * heads + h) * 2 * slots * dim;
    Choose(isa).attention({queries.typed_data() + offset, out->typed_data() + offset, heads * dim,
                           count, position, entries, entries + slots * dim,
                           std::clamp<int64_t>(keys, 1, slots), dim, causal,
                           bias.typed_data() + h * distances, distances / 2});
  });
  return ffi::Error::Success();
}

// Puts entries[batch, length, heads, 2, dim] into kv[batch, heads, 2, slots, dim] at start[batch].
// The result is the kv's own buffer.
ffi::Error Write(Floats, Floats entries, Counts start, ffi::Result<Floats> kv) {
  const auto shape = entries.dimensions();
  const int64_t length = shape[1], planes = shape[2] * 2, dim = shape[4];
  const int64_t slots = kv->dimensions()[3];
  for (int64_t b = 0; b < shape[0]; ++b)
    for (int64_t t = 0; t < length; ++t) {
      const int64_t slot = start.typed_data()[b] + t;
      if (slot < 0 || slot >= slots) continue;
      for (int64_t plane = 0; plane < planes; ++plane)
        std::copy_n(entries.typed_data() + ((b * length + t) * planes + plane) * dim, dim,
                    kv->typed_data() + ((b * planes + plane) * slots + slot) * dim);
    }
  return ffi::Error::Success();
}

// Makes row b of kv[batch, heads, 2, slots, dim] its row rows[b], as far as filled[b].
// The result is the kv's own buffer.
ffi::Error Reorder(Floats, Counts rows, Counts filled, ffi::Result<Floats> kv) {
  const auto shape = kv->dimensions();
  const int64_t batch = shape[0], planes = shape[1] * 2, size = shape[3] * shape[4];
  const int32_t* from = rows.typed_data();
  const auto count = [&](int64_t b) {
    return from[b] == b ? 0 : LiveCount(filled, b, shape[3]) * shape[4];
  };
  std::vector<float> moved;
  for (int64_t plane = 0; plane < planes; ++plane) {
    const auto row = [&](int64_t b) { return kv->typed_data() + (b * planes + plane) * size; };
    moved.clear();
    for (int64_t b = 0; b < batch; ++b)
      moved.insert(moved.end(), row(from[b]), row(from[b]) + count(b));
    for (int64_t b = 0, first = 0; b < batch; first += count(b++))
      std::copy_n(moved.data() + first, count(b), row(b));
  }
  return ffi::Error::Success();
}

// scores[..., count] -> [...]
ffi::Error Argmax(Floats scores, ffi::Result<Counts> out, int32_t isa) {
  const int64_t count = scores.dimensions().back();
  for (size_t row = 0; row < out->element_count(); ++row)
    out->typed_data()[row] = Choose(isa).argmax(scores.typed_data() + row * count, count);
  return ffi::Error::Success();
}

}  // namespace

// The name of the index-th best instruction set, or null past the last.
extern "C" const char* specdec_isa(int index) {
  return static_cast<size_t>(index) < Supported().size() ? Supported()[index]->name : nullptr;
}

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_linear, Linear, ffi::Ffi::Bind()
    .Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Counts>().Ret<Floats>()
    .Attr<int32_t>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_normalize, Normalize, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
    .Attr<bool>("centre").Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_attend, Attend, ffi::Ffi::Bind()
    .Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
    .Arg<Counts>().Arg<Counts>().Arg<Counts>().Ret<Floats>()
    .Attr<bool>("causal").Attr<int32_t>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_write, Write, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Counts>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_reorder, Reorder, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Counts>().Arg<Counts>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_argmax, Argmax, ffi::Ffi::Bind()
    .Arg<Floats>().Ret<Counts>().Attr<int32_t>("isa"));
// clang-format on

}  // namespace specdec
