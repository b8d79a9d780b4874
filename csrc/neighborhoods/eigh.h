// The eigenvalues and eigenvectors of a symmetric matrix of up to 3×3, by one fixed sequence of
// float64 operations. Each operation rounds correctly, so both devices give the same bits.
//
// Of three eigenvalues, the highest or the lowest is at least half their range away from the other
// two. Its eigenvector is therefore well conditioned, and has a closed form. What remains is a 2×2
// matrix in the plane normal to that vector, which one Jacobi rotation makes diagonal. No step
// divides by the gap between those last two eigenvalues, so they may be equal.
#pragma once

#include "exact/rounding.h"
#include "job/arrays.h"

namespace reduce {

inline constexpr int kMaxEighColumns = 3;

struct Vector3 {
  double x, y, z;

  REDUCE_INLINE double dot(Vector3 other) const { return x * other.x + y * other.y + z * other.z; }
  REDUCE_INLINE Vector3 times(double factor) const { return {x * factor, y * factor, z * factor}; }
  REDUCE_INLINE Vector3 plus(Vector3 other) const {
    return {x + other.x, y + other.y, z + other.z};
  }
  REDUCE_INLINE double operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
};

struct Symmetric3 {
  double xx, yx, yy, zx, zy, zz;

  REDUCE_INLINE Vector3 times(Vector3 v) const {
    return {v.dot({xx, yx, zx}), v.dot({yx, yy, zy}), v.dot({zx, zy, zz})};
  }

  REDUCE_INLINE Symmetric3 times(double factor) const {
    return {xx * factor, yx * factor, yy * factor, zx * factor, zy * factor, zz * factor};
  }

  // This matrix less `shift` times the identity. It has the same eigenvectors.
  REDUCE_INLINE Symmetric3 shifted(double shift) const {
    return {xx - shift, yx, yy - shift, zx, zy, zz - shift};
  }

  REDUCE_INLINE Symmetric3 adjugate() const {
    return {yy * zz - zy * zy, zx * zy - yx * zz, xx * zz - zx * zx,
            yx * zy - zx * yy, yx * zx - xx * zy, xx * yy - yx * yx};
  }

  // The exponent of the largest entry. It is 1024 if an entry is not finite.
  REDUCE_INLINE int top_exponent() const {
    const auto field = [](double entry) {
      return static_cast<int>(std::bit_cast<uint64_t>(entry) >> 52) & 0x7ff;
    };
    return max(max(max(field(xx), field(yx)), max(field(yy), field(zx))),
               max(field(zy), field(zz))) -
           1023;
  }

  // Dividing a finite matrix by 2 to this power brings its largest entry into [2^-52, 4), unless
  // that entry is zero.
  REDUCE_INLINE int scale() const { return min(max(top_exponent(), -1022), 1022); }
};

struct Eigenpair {
  double value;
  Vector3 vector;
};

struct Eigenpairs {
  Eigenpair pair[kMaxEighColumns];
};

// The highest root of t³ - 3t = 2q, for q in [0, 1]. It rises from √3 to 2, and the straight line
// between those errs by under 0.014. Each step of Halley's method more than cubes the error.
REDUCE_INLINE double highest_root(double q) {
  double t = 1.7320508075688772 + 0.2679491924311228 * q;
  for (int step = 0; step < 2; ++step) {
    const double value = t * (t * t - 3) - 2 * q;
    const double slope = 3 * (t * t - 1);
    t -= value * slope / (slope * slope - 3 * t * value);
  }
  return t;
}

// The unit eigenvector of the eigenvalue that lies farthest from the other two. The matrix must not
// be a multiple of the identity, and its entries must be under 4 in size.
REDUCE_INLINE Vector3 isolated_vector(Symmetric3 matrix) {
  // The first shift removes what the eigenvalues have in common, which may dwarf their differences.
  // The second then makes the trace zero, to within rounding errors of the size of what is left.
  Symmetric3 b = matrix.shifted(matrix.xx);
  b = b.times(power_of_two(-b.scale()));
  b = b.shifted((b.yy + b.zz) * (1.0 / 3));
  // With a trace of zero, the eigenvalues are p * t for the roots of t³ - 3t = det(b) / p³.
  const double p_squared = (b.xx * b.xx + b.yy * b.yy + b.zz * b.zz) * (1.0 / 6) +
                           (b.yx * b.yx + b.zx * b.zx + b.zy * b.zy) * (1.0 / 3);
  const double p = sqrt(p_squared);
  const Symmetric3 minors = b.adjugate();
  const double determinant = b.xx * minors.xx + b.yx * minors.yx + b.zx * minors.zx;
  const double size = p * highest_root(fabs(determinant) / (2 * p * p_squared));
  // The adjugate of b less that eigenvalue is a positive multiple of v vᵀ, for its eigenvector v.
  // The column with the largest diagonal entry is the longest, and so the most precise.
  const Symmetric3 outer = b.shifted(determinant < 0 ? -size : size).adjugate();
  const Vector3 column = outer.xx >= outer.yy && outer.xx >= outer.zz
                             ? Vector3{outer.xx, outer.yx, outer.zx}
                         : outer.yy >= outer.zz ? Vector3{outer.yx, outer.yy, outer.zy}
                                                : Vector3{outer.zx, outer.zy, outer.zz};
  return column.times(1 / sqrt(column.dot(column)));
}

// Three orthonormal vectors, of which `w` is an eigenvector.
struct Frame {
  Vector3 u, v, w;
};

REDUCE_INLINE Frame frame_for(Symmetric3 matrix) {
  // An axis that the matrix does not couple to the others is an exact eigenvector. So a diagonal
  // matrix, and the covariance of a plane normal to an axis, give exact results.
  constexpr Vector3 kX{1, 0, 0}, kY{0, 1, 0}, kZ{0, 0, 1};
  if (matrix.zx == 0 && matrix.zy == 0) return {kX, kY, kZ};
  if (matrix.yx == 0 && matrix.zy == 0) return {kX, kZ, kY};
  if (matrix.yx == 0 && matrix.zx == 0) return {kY, kZ, kX};
  // The other two vectors are columns of the Householder reflection that takes w to the z axis. The
  // sign keeps the divisor from cancelling.
  const Vector3 w = isolated_vector(matrix);
  const Vector3 normal{w.x, w.y, w.z + (w.z < 0 ? -1 : 1)};
  const double factor = -1 / fabs(normal.z);
  return {kX.plus(normal.times(factor * w.x)), kY.plus(normal.times(factor * w.y)), w};
}

// The eigenpairs of a finite matrix whose entries are under 4 in size, in no particular order. For
// a matrix that is zero outside its first C rows and columns, the first C pairs are those of that
// part.
REDUCE_INLINE Eigenpairs unsorted_eigenpairs(Symmetric3 matrix) {
  const auto [u, v, w] = frame_for(matrix);
  const Vector3 image = matrix.times(u);
  const double uu = u.dot(image);
  const double uv = v.dot(image);
  const double vv = v.dot(matrix.times(v));
  // The smaller angle that makes [[uu, uv], [uv, vv]] diagonal has the tangent opposite / adjacent.
  // An entry so small that its square could underflow is far below a last place of the matrix.
  const bool turns = fabs(uv) > 0x1p-500;
  const double half_gap = (vv - uu) / 2;
  const double half_spread = sqrt(half_gap * half_gap + uv * uv);
  const double opposite = half_gap < 0 ? -uv : uv;
  const double adjacent = fabs(half_gap) + half_spread;
  const double scale = turns ? 1 / sqrt(adjacent * adjacent + opposite * opposite) : 0;
  const double cosine = turns ? adjacent * scale : 1;
  const double sine = opposite * scale;
  // The two eigenvalues lie this much farther apart on each side than uu and vv do.
  const double push = turns ? (half_gap < 0 ? -half_spread : half_spread) - half_gap : 0;
  return {{{uu - push, u.times(cosine).plus(v.times(-sine))},
           {vv + push, u.times(sine).plus(v.times(cosine))},
           {w.dot(matrix.times(w)), w}}};
}

// The eigenpairs of the first `columns` rows and columns of a matrix that is otherwise zero, by
// rising eigenvalue. They are all NaN if an entry is not finite.
REDUCE_INLINE Eigenpairs eigenpairs_of(Symmetric3 matrix, int columns) {
  constexpr Eigenpair kUndefined{NAN, {NAN, NAN, NAN}};
  if (matrix.top_exponent() > 1023) return {{kUndefined, kUndefined, kUndefined}};
  const int scale = matrix.scale();
  Eigenpairs result = unsorted_eigenpairs(matrix.times(power_of_two(-scale)));
  // Equal eigenvalues keep their order, so that the identity gives the identity.
  const auto order = [](Eigenpair& a, Eigenpair& b) {
    const Eigenpair first = a;
    const bool swaps = b.value < a.value;
    a = swaps ? b : a;
    b = swaps ? first : b;
  };
  if (columns > 1) order(result.pair[0], result.pair[1]);
  if (columns > 2) order(result.pair[1], result.pair[2]);
  if (columns > 2) order(result.pair[0], result.pair[1]);
  for (Eigenpair& pair : result.pair) pair.value *= power_of_two(scale);
  return result;
}

// The bits of an eigenvector in `dtype`, with its largest component positive, or the first of its
// largest. The rounded components are compared, since rounding can make two of them tie.
struct OrientedVector {
  uint64_t bits[kMaxEighColumns];

  REDUCE_INLINE OrientedVector(Vector3 vector, DType dtype) {
    const uint64_t sign = format_of(dtype).sign(true);
    uint64_t largest = 0;
    for (int axis = 0; axis < kMaxEighColumns; ++axis) {
      bits[axis] = round_to(vector[axis], dtype);
      if ((bits[axis] & ~sign) > (largest & ~sign)) largest = bits[axis];
    }
    const bool is_negated = (largest & sign) != 0;
    for (uint64_t& word : bits) word = (word & ~sign) == 0 ? 0 : is_negated ? word ^ sign : word;
  }
};

// The work of the `eigh` operator. The results are contiguous, and have the type of the matrices.
struct Eigh {
  Operand matrices;  // [count, columns, columns], of which only the lower triangles are read
  int64_t count = 0;
  int columns = 0;
  void* values = nullptr;
  void* vectors = nullptr;

  // Writes the bits of one matrix's results to the two arrays. `T` is the type of the matrices.
  template <class T>
  REDUCE_INLINE void solve(int64_t number, StoredBitsOf<T>* its_values,
                           StoredBitsOf<T>* its_vectors) const {
    using Word = StoredBitsOf<T>;
    const T* matrix = static_cast<const T*>(matrices.data) + matrices.start_of(number);
    const auto entry = [&](int row, int column) {
      if (row >= columns) return 0.0;
      return as_double(matrix[row * matrices.row_stride + column * matrices.column_stride]);
    };
    const Eigenpairs result = eigenpairs_of(
        {entry(0, 0), entry(1, 0), entry(1, 1), entry(2, 0), entry(2, 1), entry(2, 2)}, columns);
    for (int column = 0; column < kMaxEighColumns; ++column) {
      if (column >= columns) break;
      const auto [value, vector] = result.pair[column];
      its_values[column] = static_cast<Word>(round_to(value + 0.0, kDTypeOf<T>));
      const OrientedVector oriented(vector, kDTypeOf<T>);
      for (int row = 0; row < kMaxEighColumns; ++row) {
        if (row < columns)
          its_vectors[row * columns + column] = static_cast<Word>(oriented.bits[row]);
      }
    }
  }
};

}  // namespace reduce
