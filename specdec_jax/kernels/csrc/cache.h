// The handlers for attention and its cache, kv[batch, heads, 2, slots, dim].
// They touch only the slots that are filled, so the others take neither time nor memory.
// Where a kv is both given and returned, the two are one buffer.
#pragma once

#include "buffers.h"

namespace specdec {

struct Kv {
  float* data;
  int64_t planes, slots, dim;  // Each head has a plane of keys and one of values.

  explicit Kv(const Floats& kv)
      : data(kv.typed_data()),
        planes(kv.dimensions()[1] * 2),
        slots(kv.dimensions()[3]),
        dim(kv.dimensions()[4]) {}

  float* At(int64_t row, int64_t plane, int64_t slot) const {
    return data + ((row * planes + plane) * slots + slot) * dim;
  }

  // Writes a head's `count` keys and values from `start`, as far as they fit.
  void Write(int64_t row, int64_t head, int64_t start, const float* from, int64_t stride,
             int64_t count) const {
    for (int64_t t = 0; t < count && start + t < slots; ++t)
      for (int part = 0; part < 2; ++part)
        std::copy_n(from + t * stride + part * dim, dim, At(row, 2 * head + part, start + t));
  }
};

// Attends with all the live queries of one sequence and head, kPanel at a time.
inline void AttendAll(const Isa& isa, const Attention& all) {
  for (int first = 0; first < all.query_count; first += kPanel) {
    Attention a = all;
    a.query_count = std::min(kPanel, all.query_count - first);
    a.queries += first * a.query_stride, a.out += first * a.out_stride;
    a.position += first, a.first_node += first;
    if (a.sees) a.sees += first * a.nodes;
    if (a.causal) a.key_count = std::min(a.key_count, a.position + a.query_count);
    isa.attention(a);
  }
}

// Copies the keys and values side by side, and points `a` at the copy. A long source's are read many
// times, and at the stride of qkv they would all compete for a few sets of the processor's cache.
inline void PackKeys(Attention& a) {
  thread_local std::vector<float> packed;
  packed.resize(std::max<size_t>(packed.size(), 2 * a.key_count * a.dim));
  float *keys = packed.data(), *values = keys + a.key_count * a.dim;
  for (int64_t key = 0; key < a.key_count; ++key) {
    std::copy_n(a.keys + key * a.key_stride, a.dim, keys + key * a.dim);
    std::copy_n(a.values + key * a.key_stride, a.dim, values + key * a.dim);
  }
  a.keys = keys, a.values = values, a.key_stride = a.dim;
}

// qkv[batch, length, heads, 3, dim] -> [batch, length, heads, dim], and the kv with the block
// written at first_slot[batch]. With no slots, the block attends to itself. A tree begins at slot
// start[batch], and has depths[batch, nodes] and sees[batch, length, nodes].
inline ffi::Error AttendSelf(ffi::ThreadPool pool, Floats qkv, Floats, Floats bias, Counts start,
                             Counts first_slot, Counts live, Counts depths,
                             ffi::Buffer<ffi::PRED> sees,
                             ffi::Result<Floats> out, ffi::Result<Floats> cache, bool causal,
                             float scale, int32_t isa) {
  const Kv kv(*cache);
  const int64_t length = qkv.dimensions()[1], heads = qkv.dimensions()[2], dim = kv.dim;
  const int64_t distances = bias.dimensions()[1], stride = heads * 3 * dim;
  Team::Run(pool, qkv.dimensions()[0] * heads, [&](int64_t task) {
    const int64_t b = task / heads, h = task % heads, first = first_slot.typed_data()[b];
    const int count = LiveCount(live, b, length);
    const float* own = qkv.typed_data() + b * length * stride + h * 3 * dim;
    Attention a{own,
                out->typed_data() + (b * length * heads + h) * dim,
                stride,
                heads * dim,
                count,
                scale,
                0,
                own + dim,
                own + 2 * dim,
                stride,
                count,
                dim,
                causal,
                bias.typed_data() + h * distances,
                distances / 2};
    if (kv.slots) {
      kv.Write(b, h, first, own + dim, stride, count);
      a.keys = kv.At(b, 2 * h, 0), a.values = kv.At(b, 2 * h + 1, 0), a.key_stride = dim;
      a.position = first, a.key_count = std::min(first + count, kv.slots);
    } else if (count > 2 * kPanel) {
      PackKeys(a);
    }
    if (OrNull(depths)) {
      a.nodes = depths.dimensions()[1], a.first_node = first - start.typed_data()[b];
      a.depths = depths.typed_data() + b * a.nodes;
      a.sees = sees.typed_data() + b * length * a.nodes;
    }
    AttendAll(Choose(isa), a);
  });
  return ffi::Error::Success();
}

// queries[batch, length, heads, dim] -> the same, over each sequence's first filled[batch] slots.
inline ffi::Error Attend(ffi::ThreadPool pool, Floats queries, Floats cache, Counts filled,
                         Counts live, ffi::Result<Floats> out, float scale, int32_t isa) {
  const Kv kv(cache);
  const int64_t length = queries.dimensions()[1], heads = kv.planes / 2, stride = heads * kv.dim;
  const float no_bias = 0;
  Team::Run(pool, queries.dimensions()[0] * heads, [&](int64_t task) {
    const int64_t b = task / heads, h = task % heads, offset = b * length * stride + h * kv.dim;
    const int count = LiveCount(live, b, length);
    AttendAll(Choose(isa), {queries.typed_data() + offset, out->typed_data() + offset, stride,
                            stride, count, scale, 0, kv.At(b, 2 * h, 0), kv.At(b, 2 * h + 1, 0),
                            kv.dim, LiveCount(filled, b, kv.slots), kv.dim, false, &no_bias, 0});
  });
  return ffi::Error::Success();
}

// entries[batch, length, heads, 2, dim] -> a kv that holds the live ones.
inline ffi::Error StoreKv(ffi::ThreadPool pool, Floats entries, Counts live,
                       ffi::Result<Floats> cache) {
  const Kv kv(*cache);
  const int64_t length = entries.dimensions()[1], heads = kv.planes / 2,
                stride = kv.planes * kv.dim;
  Team::Run(pool, entries.dimensions()[0] * heads, [&](int64_t task) {
    const int64_t b = task / heads, h = task % heads;
    const float* own = entries.typed_data() + b * length * stride + h * 2 * kv.dim;
    kv.Write(b, h, 0, own, stride, LiveCount(live, b, length));
  });
  return ffi::Error::Success();
}

// Returns any number of kvs, with nothing written in them.
inline ffi::Error EmptyKv(ffi::RemainingRets) { return ffi::Error::Success(); }

// Copies slot start[b] + path[b, i] to slot start[b] + i. No path[b, i] is less than i.
inline ffi::Error KeepPath(Floats, Counts start, Counts path, ffi::Result<Floats> cache) {
  const Kv kv(*cache);
  const int64_t length = path.dimensions()[1];
  for (size_t at = 0; at < path.element_count(); ++at) {
    const int64_t b = at / length, first = start.typed_data()[b];
    const int64_t to = first + at % length, from = first + path.typed_data()[at];
    for (int64_t plane = 0; to < from && from < kv.slots && plane < kv.planes; ++plane)
      std::copy_n(kv.At(b, plane, from), kv.dim, kv.At(b, plane, to));
  }
  return ffi::Error::Success();
}

// Copies the first filled[rows[i]] slots of another kv's sequence rows[i] to sequence places[i].
inline ffi::Error CopySequences(Floats, Floats other, Counts rows, Counts places, Counts filled,
                       ffi::Result<Floats> cache) {
  const Kv kv(*cache), from(other);
  for (size_t i = 0; i < rows.element_count(); ++i) {
    const int64_t row = rows.typed_data()[i],
                  count = LiveCount(filled, row, std::min(from.slots, kv.slots));
    for (int64_t plane = 0; plane < kv.planes; ++plane)
      std::copy_n(from.At(row, plane, 0), count * kv.dim, kv.At(places.typed_data()[i], plane, 0));
  }
  return ffi::Error::Success();
}

}  // namespace specdec
