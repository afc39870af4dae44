// The arguments of a convolution, as the CPU and CUDA kernels both see them.
#pragma once

#include "core/any_floats.h"

namespace ts3d {

// A weight in torch's layout: [out, in / groups, taps], or [in, out / groups, taps] if transposed.
// One of three dimensions is channels-last, as spconv stores it: the taps come second. One of
// four is [taps, 1, in, out], as MinkowskiEngine stores it, and is given as transposed.
struct Weight {
  AnyFloats values;
  int groups, inputs, outputs, taps;  // inputs and outputs are per group
  int tap_step, trailing_step;        // one of them is 1
  int leading_step;
  bool transposed;
  bool mirrored;  // taps are read in reverse, which turns a submanifold table into its inverse

  Weight(const Array& weight, int64_t group_count, bool transposed, bool mirrored)
      : values(weight, weight.numel()), transposed(transposed), mirrored(mirrored) {
    TS3D_REQUIRE(weight.numel() > 0 && weight.numel() <= INT32_MAX / 8);
    const bool channels_last = weight.dims == 3, taps_first = weight.dims == 4;
    const int64_t all_leading = weight.size(taps_first ? 2 : 0);
    TS3D_REQUIRE(group_count > 0 && all_leading % group_count == 0);
    TS3D_REQUIRE(group_count == 1 || !taps_first);
    groups = int(group_count);
    const int leading = int(all_leading / groups),
              trailing = int(weight.size(taps_first ? 3 : 1 + channels_last));
    inputs = transposed ? leading : trailing;
    outputs = transposed ? trailing : leading;
    taps = int(weight.numel() / all_leading / trailing);
    tap_step = taps_first ? int(all_leading) * trailing : channels_last ? trailing : 1;
    trailing_step = taps_first || channels_last ? 1 : taps;
    leading_step = taps_first ? trailing : trailing * taps;
  }

  TS3D_HD int in_channels() const { return groups * inputs; }
  TS3D_HD int out_channels() const { return groups * outputs; }

  TS3D_HD int input_step() const { return transposed ? leading_step : trailing_step; }
  TS3D_HD int output_step() const { return transposed ? trailing_step : leading_step; }

  TS3D_HD int offset(int group, int tap, int input, int output) const {
    return group * inputs * outputs * taps + (mirrored ? taps - 1 - tap : tap) * tap_step +
           input * input_step() + output * output_step();
  }

  // Zero beyond the last channel, for kernels that pad.
  template <typename T>
  TS3D_HD T at(int group, int tap, int input, int output) const {
    if (input >= inputs || output >= outputs) return T(0);
    return values.get<T>(offset(group, tap, input, output));
  }

  // The same for several inputs, in groups of `kGroup` consecutive ones that start `kApart` apart.
  template <int kGroup = 1, int kApart = 1, int kCount>
  TS3D_HD void run_at(int group, int tap, int input, int output, float (&run)[kCount]) const {
    const int first = offset(group, tap, input, output);
    const int step = input_step();
    const int present = output < outputs ? inputs - input : 0;
    const auto place = [](int i) { return i / kGroup * kApart + i % kGroup; };
    values.with_elements([&](const auto* elements) {
      for (int i = 0; i < kCount; ++i)
        run[i] = convert<float>(elements[place(i) < present ? first + place(i) * step : 0]);
    });
    for (int i = 0; i < kCount; ++i) run[i] = place(i) < present ? run[i] : 0;
  }
};

// A bias and then a batch norm with fixed statistics, folded into out = scale * sum + shift.
struct OutputAffine {
  AnyFloats bias, gamma, beta, mean, variance;
  double epsilon;

  OutputAffine(int channels, const Array& bias, const Array& gamma, const Array& beta,
               const Array& mean, const Array& variance, double epsilon)
      : bias(bias, channels),
        gamma(gamma, channels),
        beta(beta, channels),
        mean(mean, channels),
        variance(variance, channels),
        epsilon(epsilon) {}

  TS3D_HD bool is_identity() const { return !bias && !gamma && !beta && !mean && !variance; }

  template <typename T>
  TS3D_HD void fold(int channel, T& scale, T& shift) const {
    const T b = bias.get_or(channel, T(0));
    T g, offset, m, v;
    const DType type = gamma.dtype;
    if (gamma && beta && mean && variance && beta.dtype == type && mean.dtype == type &&
        variance.dtype == type) {
      gamma.with_elements([&](const auto* elements) {
        const auto at = [&](const AnyFloats& all) {
          return convert<T>(static_cast<decltype(elements)>(all.data)[channel]);
        };
        g = at(gamma), offset = at(beta), m = at(mean), v = at(variance);
      });
    } else {
      g = gamma.get_or(channel, T(1)), offset = beta.get_or(channel, T(0));
      m = mean.get_or(channel, T(0)), v = variance.get_or(channel, T(1));
    }
    scale = variance ? g / std::sqrt(v + T(epsilon)) : g;
    shift = (b - m) * scale + offset;
  }
};

}  // namespace ts3d
