// Vector types, loads and conversions. No other file in this folder uses intrinsics.
#pragma once

#include "cpu/simd/baseline.h"

namespace reduce::cpu::REDUCE_SET {

inline constexpr int kVectorBytes = REDUCE_VECTOR_BYTES;

template <class Element, int kCount>
struct VectorType {
  typedef Element Type __attribute__((vector_size(kCount * sizeof(Element))));
};

template <class Element, int kCount>
using Vector = typename VectorType<Element, kCount>::Type;

inline constexpr int kDoubles = kVectorBytes / 8;
using Doubles = Vector<double, kDoubles>;

// A vector of elements as they lie in memory. A 16-bit float is held as its bits.
template <class T, int kCount>
using Raw = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kCount>;

template <int kCount, class T>
REDUCE_INLINE Raw<T, kCount> load(const T* data) {
  Raw<T, kCount> raw;
  memcpy(&raw, data, sizeof raw);
  return raw;
}

template <class Word, class V>
REDUCE_INLINE void store(Word* data, V vector) {
  memcpy(data, &vector, sizeof vector);
}

// A mask with all bits set in the lanes below `count`, and none in the other lanes.
template <class Word, int kCount>
REDUCE_INLINE auto first_lanes(int count) {
  using Signed = std::make_signed_t<BitsOf<Word>>;
  static constexpr Signed kNumbers[kVectorLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                    8, 9, 10, 11, 12, 13, 14, 15};
  return load<kCount>(kNumbers) < static_cast<Signed>(count);
}

// Loads the first `count` elements, from 1 to kCount, and reads no memory past them. The other
// lanes are zero.
template <int kCount, class T>
REDUCE_INLINE Raw<T, kCount> load_first(const T* data, int count) {
  using Result = Raw<T, kCount>;
#if REDUCE_VECTOR_BYTES == 64
  const uint64_t bytes = ~uint64_t{0} >> (64 - count * sizeof(T));
  if constexpr (sizeof(Result) == 64) return Result(_mm512_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof(Result) == 32) return Result(_mm256_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof(Result) == 16) return Result(_mm_maskz_loadu_epi8(bytes, data));
#elif REDUCE_VECTOR_BYTES == 32
  if constexpr (sizeof(T) > 2) {
    const auto* words = reinterpret_cast<const int*>(data);
    const auto mask = first_lanes<T, kCount>(count);
    if constexpr (sizeof(Result) == 32) return Result(_mm256_maskload_epi32(words, __m256i(mask)));
    if constexpr (sizeof(Result) == 16) return Result(_mm_maskload_epi32(words, __m128i(mask)));
  } else {
    // A masked load takes whole pairs of 16-bit elements, so the last element is loaded by itself.
    using Halves = Vector<uint16_t, 8>;
    const auto pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(data),
                                          __m128i(first_lanes<float, 4>(count / 2)));
    const auto is_last = Halves(Halves{1, 2, 3, 4, 5, 6, 7, 8} == static_cast<uint16_t>(count));
    const Halves halves = Halves(pairs) | (is_last & load<1>(data + count - 1)[0]);
    if constexpr (kCount == 8) return halves;
    if constexpr (kCount == 4) return std::bit_cast<Result>(_mm_cvtsi128_si64(__m128i(halves)));
  }
#endif
  Result raw{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kCount; ++lane) {
    if (lane == 0 || lane < count) raw[lane] = load<1>(data + lane)[0];
  }
  return raw;
}

// A bit for each lane in which a comparison of two whole vectors of floats or doubles is true.
template <class Mask>
REDUCE_INLINE unsigned true_lanes(Mask mask) {
  constexpr bool kIsWide = sizeof(mask[0]) == 8;
#if REDUCE_VECTOR_BYTES == 64
  return kIsWide ? _mm512_movepi64_mask(__m512i(mask)) : _mm512_movepi32_mask(__m512i(mask));
#elif REDUCE_VECTOR_BYTES == 32
  return kIsWide ? _mm256_movemask_pd(__m256d(mask)) : _mm256_movemask_ps(__m256(mask));
#elif defined(__x86_64__)
  return kIsWide ? _mm_movemask_pd(__m128d(mask)) : _mm_movemask_ps(__m128(mask));
#else
  unsigned lanes = 0;
  for (int lane = 0; lane < (kIsWide ? 2 : 4); ++lane) lanes |= mask[lane] & 1 << lane;
  return lanes;
#endif
}

// Stands in for a count of elements that is known to fill the vector.
struct Whole {};

template <int kCount, class T>
REDUCE_INLINE Raw<T, kCount> load_first(const T* data, Whole /*count*/) {
  return load<kCount>(data);
}

// Converts each lane of a 16-bit float type to float32, as as_real() does.
#if REDUCE_VECTOR_BYTES >= 32
template <class T, int kCount>
REDUCE_INLINE Vector<float, kCount> halves_as_reals(Raw<T, kCount> raw) {
  using Floats = Vector<float, kCount>;
  constexpr bool kIsBrain = std::is_same_v<T, BFloat16>;
  if constexpr (kCount == 4) {
    const __m128i bits = _mm_cvtsi64_si128(std::bit_cast<int64_t>(raw));
    return kIsBrain ? Floats(_mm_unpacklo_epi16(__m128i{}, bits)) : _mm_cvtph_ps(bits);
  } else if constexpr (kCount == 8) {
    const auto bits = __m128i(raw);
    return kIsBrain ? Floats(_mm256_cvtepu16_epi32(bits) << 16) : _mm256_cvtph_ps(bits);
  } else {
    const auto bits = __m256i(raw);
    return kIsBrain ? Floats(_mm512_maskz_cvtepu16_epi32(0xffff, bits) << 16)
                    : _mm512_maskz_cvtph_ps(0xffff, bits);
  }
}
#else
template <class T, int kCount>
REDUCE_INLINE Vector<float, kCount> halves_as_reals(Raw<T, kCount> raw) {
  using Packed = std::conditional_t<kCount == 2, uint32_t, uint64_t>;
  const auto halves = std::bit_cast<Raw<T, 4>>(uint64_t{std::bit_cast<Packed>(raw)});
  Vector<float, 4> floats{};
  if constexpr (std::is_same_v<T, BFloat16>) {
    floats = Vector<float, 4>(__builtin_convertvector(halves, Vector<uint32_t, 4>) << 16);
  } else {
#ifdef __aarch64__
    floats = vcvt_f32_f16(float16x4_t(halves));
#else
    // These are the steps of as_real(), on all lanes at once.
    using Ints = Vector<int32_t, 4>;
    const auto bits = __builtin_convertvector(halves, Vector<uint32_t, 4>);
    const auto magnitude = Ints(bits & 0x7fff);
    const Ints normal =
        ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    const auto subnormal = Ints(__builtin_convertvector(magnitude, Vector<float, 4>) * 0x1p-24F);
    floats =
        Vector<float, 4>((magnitude < 0x0400 ? subnormal : normal) | Ints((bits & 0x8000) << 16));
#endif
  }
  return load<kCount>(reinterpret_cast<const float*>(&floats));
}
#endif

template <class T, int kCount>
REDUCE_INLINE Vector<RealOf<T>, kCount> as_reals(Raw<T, kCount> raw) {
  if constexpr (sizeof(T) == 2) {
    return halves_as_reals<T, kCount>(raw);
  } else {
    return raw;
  }
}

REDUCE_INLINE Doubles magnitudes_of(Doubles values) {
  return Doubles(Vector<int64_t, kDoubles>(values) & INT64_MAX);
}

// a * b + c in each lane, rounded once.
REDUCE_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) {
#if REDUCE_VECTOR_BYTES == 64
  return _mm512_fmadd_pd(a, b, c);
#elif REDUCE_VECTOR_BYTES == 32
  return _mm256_fmadd_pd(a, b, c);
#else
  return Doubles{fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1])};
#endif
}

REDUCE_INLINE Doubles square_roots(Doubles values) {
#if REDUCE_VECTOR_BYTES == 64
  return _mm512_maskz_sqrt_pd(0xff, values);
#elif REDUCE_VECTOR_BYTES == 32
  return _mm256_sqrt_pd(values);
#else
  return Doubles{sqrt(values[0]), sqrt(values[1])};
#endif
}

// GCC splits the conversion of a generic vector into several instructions, so this function uses an
// intrinsic where there is one.
template <class T>
REDUCE_INLINE Doubles to_doubles(Raw<T, kDoubles> raw) {
  const auto values = as_reals<T, kDoubles>(raw);
  if constexpr (sizeof(T) == 8) {
    return values;
  } else {
#if REDUCE_VECTOR_BYTES == 64
    return _mm512_maskz_cvtps_pd(0xff, values);
#elif REDUCE_VECTOR_BYTES == 32
    return _mm256_cvtps_pd(values);
#elif defined(__x86_64__)
    return _mm_cvtps_pd(__m128(_mm_cvtsi64_si128(std::bit_cast<int64_t>(values))));
#elif defined(__aarch64__)
    return vcvt_f64_f32(values);
#else
    return __builtin_convertvector(values, Doubles);
#endif
  }
}

}  // namespace reduce::cpu::REDUCE_SET
