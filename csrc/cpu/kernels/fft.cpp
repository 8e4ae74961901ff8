#include "fft.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// exp(-2 pi i numerator / denominator)
Phase root_of_unity(Index numerator, Index denominator) {
  return Phase(std::polar(1.0, -2 * M_PI * (numerator % denominator) / denominator));
}

// Empty if the length has a larger prime factor than any radix, or is 1.
std::vector<int> factorise(Index length) {
  std::vector<int> radices;
  for (const int radix : {12, 10, 8, 6, 4, 2, 3, 5, 7, 11, 13}) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  }
  return length == 1 ? radices : std::vector<int>{};
}

// An in-place DFT of Radix points. Every Step-th of `roots` is one of that DFT's own.
template <int Radix, int Step = 1>
inline void butterfly(Complex (&a)[Radix], const Phase* roots) {
  if constexpr (Radix == 2) {
    const Complex difference = a[0] - a[1];
    a[0] = a[0] + a[1];
    a[1] = difference;
  } else if constexpr (Radix == 4) {
    const Complex even_sum = a[0] + a[2], even_difference = a[0] - a[2];
    const Complex odd_sum = a[1] + a[3], odd_difference = (a[1] - a[3]).times_minus_i();
    a[0] = even_sum + odd_sum;
    a[1] = even_difference + odd_difference;
    a[2] = even_sum - odd_sum;
    a[3] = even_difference - odd_difference;
  } else {
    // Points j and Radix - j share a cosine and have opposite sines, which halves the products.
    constexpr int kPairs = Radix / 2;
    const Complex first = a[0];
    Complex sums[kPairs], differences[kPairs];
#pragma GCC unroll 8
    for (int j = 0; j < kPairs; ++j) {
      sums[j] = a[j + 1] + a[Radix - 1 - j];
      differences[j] = a[j + 1] - a[Radix - 1 - j];
      a[0] = a[0] + sums[j];
    }
#pragma GCC unroll 8
    for (int k = 1; k <= kPairs; ++k) {
      Complex cosines = first + sums[0] * roots[k * Step].real();
      Complex sines = differences[0] * roots[k * Step].imag();
#pragma GCC unroll 8
      for (int j = 1; j < kPairs; ++j) {
        const Phase root = roots[(j + 1) * k % Radix * Step];
        cosines = cosines + sums[j] * root.real();
        sines = sines + differences[j] * root.imag();
      }
      a[k] = cosines - sines.times_minus_i();
      a[Radix - k] = cosines + sines.times_minus_i();
    }
  }
}

// A DFT from get(j) to put(k, bin). It gets each point as late and puts each bin as early as it
// can, because they do not all fit in the registers.
template <int Radix, typename Get, typename Put>
inline void transform_points(const Get& get, const Put& put, const Phase* roots) {
  if constexpr (Radix == 6 || Radix == 8 || Radix == 10 || Radix == 12) {
    // Two rounds of smaller ones in registers, which saves a pass through memory. If their sizes
    // are coprime, another order of the points saves the twiddles between them (Good and Thomas).
    constexpr int kFirst = Radix % 4 ? 2 : 4, kSecond = Radix / kFirst;
    constexpr bool kCoprime = Radix != 8;
    Complex between[kFirst][kSecond];
#pragma GCC unroll 8
    for (int j = 0; j < kSecond; ++j) {
      Complex part[kFirst];
#pragma GCC unroll 4
      for (int i = 0; i < kFirst; ++i) {
        part[i] = get((kSecond * i + (kCoprime ? kFirst : 1) * j) % Radix);
      }
      butterfly(part, roots);
#pragma GCC unroll 4
      for (int i = 0; i < kFirst; ++i) {
        between[i][j] = kCoprime || i * j == 0 ? part[i]
                        : i == 2               ? part[i].times_minus_i()
                                               : part[i] * roots[i];
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kFirst; ++i) {
      butterfly<kSecond, kFirst>(between[i], roots);
#pragma GCC unroll 8
      for (int k = i; k < Radix; k += kFirst)
        put(k, between[i][kCoprime ? k % kSecond : k / kFirst]);
    }
  } else {
    Complex a[Radix];
#pragma GCC unroll 16
    for (int j = 0; j < Radix; ++j) a[j] = get(j);
    butterfly(a, roots);
#pragma GCC unroll 16
    for (int k = 0; k < Radix; ++k) put(k, a[k]);
  }
}

// Every `step`-th element from `first` on.
template <typename T>
class Spaced {
 public:
  Spaced(T* first, Index step) : first_(first), bytes_(step * sizeof(T)) {
    // Else the compiler keeps a pointer for each element across a loop, and spills them all.
    asm volatile("" : "+r"(first_), "+r"(bytes_));
  }

  T& operator[](int i) const {
    return *reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(first_) + i * bytes_);
  }

 private:
  T* first_;
  std::uintptr_t bytes_;
};

struct Line {
  Complex* data;
  Index stride;
};

// Splits `signals` interleaved transforms into Radix times as many shorter ones.
template <int Radix>
__attribute__((flatten)) void stockham_pass(Line from, Line to, Index signals,
                                            const std::vector<Phase>& roots) {
  const Index butterflies = static_cast<Index>(roots.size()) / Radix;
  const Phase* all_roots = roots.data();
  Phase own_roots[Radix];
  for (int k = 0; k < Radix; ++k) own_roots[k] = roots[k * butterflies];
  const auto run = [&](Index start, const auto& twiddle) {
    for (Index signal = 0; signal < signals; ++signal) {
      const Spaced in(from.data + (start + signal) * from.stride, butterflies * from.stride);
      const Spaced out(to.data + (start * Radix + signal) * to.stride, signals * to.stride);
      const Spaced twiddles(all_roots, start);
      transform_points<Radix>(
          [&](int j) { return in[j]; },
          [&](int k, Complex bin) { out[k] = k ? twiddle(bin, twiddles[k]) : bin; }, own_roots);
    }
  };
  run(0, [](Complex bin, Phase) { return bin; });
  for (Index start = signals; start < butterflies; start += signals) {
    run(start, [](Complex bin, Phase root) { return bin * root; });
  }
}

template <int... Radix>
void run_pass(int radix, Line from, Line to, Index signals, const std::vector<Phase>& roots) {
  ((radix == Radix ? stockham_pass<Radix>(from, to, signals, roots) : void()), ...);
}

}  // namespace

Fft::Fft(Index length) : length_(length), radices_(factorise(length)) {
  if (length > 1 && radices_.empty()) {
    prepare_bluestein();
  } else {
    for (Index k = 0; k < length; ++k) roots_.push_back(root_of_unity(k, length));
  }
}

void Fft::operator()(Complex* line, Index stride, Complex* work) const {
  if (padded_) return run_bluestein(line, stride, work);
  Line from{line, stride};
  Index signals = 1;
  for (std::size_t i = 0; i < radices_.size(); ++i) {
    const Line to = i + 1 == radices_.size() ? Line{line, stride} : Line{work + i % 2 * length_, 1};
    run_pass<2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13>(radices_[i], from, to, signals, roots_);
    signals *= radices_[i];
    from = to;
  }
}

RealFft::RealFft(Index length)
    : length_(length), fft_(length), rows_(2 * length), line_(length), work_(fft_.work_size()) {}

void RealFft::forward(Complex* first, Complex* second, Index stride) {
  for (Index i = 0; i < length_; ++i) line_[i] = {rows_[i], rows_[length_ + i]};
  fft_(line_.data(), 1, work_.data());
  for (Index bin = 0; bin <= length_ / 2; ++bin) {
    const Complex own = line_[bin], mirrored = line_[bin ? length_ - bin : 0].conjugate();
    second[bin * stride] = (own - mirrored).times_minus_i();
    first[bin * stride] = own + mirrored;
  }
}

// The inverse transform is the forward one of the bins in reverse order.
void RealFft::backward(const Complex* first, const Complex* second, Index stride) {
  for (Index bin = 0; bin <= length_ / 2; ++bin) {
    const Complex a = first[bin * stride], b = second[bin * stride];
    line_[bin ? length_ - bin : 0] = a - b.times_minus_i();
    line_[bin] = a.conjugate() - b.conjugate().times_minus_i();
  }
  fft_(line_.data(), 1, work_.data());
  for (Index i = 0; i < length_; ++i) rows_[i] = line_[i].re, rows_[length_ + i] = line_[i].im;
}

void Fft::prepare_bluestein() {
  Index size = ceil_div(2 * length_ - 1, 4) * 4;
  while (factorise(size).empty() || size % 7 == 0 || size % 11 == 0 || size % 13 == 0) size += 4;
  padded_ = std::make_unique<Fft>(size);
  std::vector<Complex> filter(size), work(padded_->work_size());
  for (Index k = 0; k < length_; ++k) {
    chirp_.push_back(root_of_unity(k * k, 2 * length_));
    filter[k] = filter[(size - k) % size] = {splat(chirp_[k].real()), splat(-chirp_[k].imag())};
  }
  (*padded_)(filter.data(), 1, work.data());
  for (const Complex& bin : filter)
    chirp_spectrum_.emplace_back(bin.re[0] / size, bin.im[0] / size);
}

void Fft::run_bluestein(Complex* line, Index stride, Complex* work) const {
  const Index size = padded_->length_;
  Complex* signal = work + padded_->work_size();
  for (Index k = 0; k < length_; ++k) signal[k] = line[k * stride] * chirp_[k];
  std::fill(signal + length_, signal + size, Complex{});
  (*padded_)(signal, 1, work);
  for (Index k = 0; k < size; ++k) signal[k] = (signal[k] * chirp_spectrum_[k]).conjugate();
  (*padded_)(signal, 1, work);
  for (Index k = 0; k < length_; ++k) line[k * stride] = signal[k].conjugate() * chirp_[k];
}

}  // namespace uavkernels::UAVKERNELS_ISA
