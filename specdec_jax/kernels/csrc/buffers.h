// Helpers for the FFI handlers, each of which cuts XLA's arrays into tasks. kernels/cpu.py has
// checked the shapes.
#pragma once

#include "jobs.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace specdec {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Counts = ffi::Buffer<ffi::S32>;  // This is any int32 array, also one of token ids.
using Bytes = ffi::Buffer<ffi::S8>;

// Returns the instruction sets that this processor runs, best first. Handlers take an index into
// it.
inline const std::vector<Isa>& Supported() {
  static const auto supported = [] {
    std::vector<Isa> found{kPortable};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(kAvx2);
    if (__builtin_cpu_supports("avx512f")) found.push_back(kAvx512);
#elif defined(__aarch64__)
    found.push_back(kNeon);
#endif
#ifdef SPECDEC_AVX512_EXTENSIONS
    Isa extended = kAvx512;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")) {
      extended.name = "avx512vnni", extended.integer_product = Avx512VnniProduct;
      found.push_back(extended);
    }
    if (__builtin_cpu_supports("avx512bf16")) {
      extended.name = "avx512bf16", extended.product = Avx512Bfloat16Product;
      found.push_back(extended);
    }
#endif
    return std::vector<Isa>(found.rbegin(), found.rend());
  }();
  return supported;
}

// Compiled code can come from a cache that a better processor filled, hence the clamp.
inline const Isa& Choose(size_t isa) { return Supported()[std::min(isa, Supported().size() - 1)]; }

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int64_t LiveCount(const Counts& live, int64_t row, int64_t length) {
  return std::clamp<int64_t>(live.typed_data()[row], 0, length);
}

// Returns the flat indices of the live positions of an array [batch, length, ...].
inline std::vector<int64_t> LivePositions(const Counts& live, int64_t length) {
  std::vector<int64_t> positions;
  for (size_t b = 0; b < live.element_count(); ++b)
    for (int64_t t = 0; t < LiveCount(live, b, length); ++t) positions.push_back(b * length + t);
  return positions;
}

// An array with no elements stands for one that is left out.
template <typename Buffer>
auto OrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

}  // namespace specdec
