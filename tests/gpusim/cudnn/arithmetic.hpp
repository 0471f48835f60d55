// The arithmetic of a convolution's three passes, on packed host memory.
#pragma once

#include <array>

#include "../host/matmul.hpp"

namespace gpusim {

enum class Pass { kForward, kBackwardData, kBackwardFilter };

struct Convolution {
  struct Axis {
    long in = 1, out = 1, kernel = 1, stride = 1, pad = 0, dilation = 1;
  };

  long images, groups, inputs, outputs;  // Channels are those of one group.
  std::array<Axis, 3> axes;
  Rounding rounding;

  long volume(long Axis::* size) const { return axes[0].*size * axes[1].*size * axes[2].*size; }

  // For each tap and then each output position: the place in an input plane, or -1 for padding.
  std::vector<long> places() const {
    std::vector<long> result;
    for (long tap = 0; tap < volume(&Axis::kernel); ++tap) {
      for (long position = 0; position < volume(&Axis::out); ++position) {
        long place = 0, step = 1, t = tap, p = position;
        bool inside = true;
        for (auto a = axes.rbegin(); a != axes.rend(); ++a) {
          const long at = p % a->out * a->stride + t % a->kernel * a->dilation - a->pad;
          inside &= at >= 0 && at < a->in;
          place += at * step;
          step *= a->in, t /= a->kernel, p /= a->out;
        }
        result.push_back(inside ? place : -1);
      }
    }
    return result;
  }

  // Adds alpha times the pass's result to the array that it writes.
  void add(Pass pass, float alpha, float* x, float* w, float* y) const {
    const std::vector<long> from = places();
    const long in = volume(&Axis::in), out = volume(&Axis::out);
    const long depth = inputs * volume(&Axis::kernel);
    std::vector<float> windows(depth * out);
    for (long n = 0; n < images * groups; ++n, x += inputs * in, y += outputs * out) {
      float* filters = w + n % groups * outputs * depth;
      const auto with_each_input = [&](auto act) {
        float* cell = windows.data();
        for (long channel = 0; channel < inputs; ++channel) {
          for (const long place : from) {
            if (place >= 0) act(*cell, x[channel * in + place]);
            ++cell;
          }
        }
      };
      std::fill(windows.begin(), windows.end(), 0.0f);
      if (pass == Pass::kBackwardData) {
        add_product({y, 1, out}, {filters, 1, depth}, out, depth, outputs, alpha, rounding,
                    windows.data(), out);
        with_each_input([](float& cell, float& input) { input += cell; });
        continue;
      }
      with_each_input([](float& cell, float& input) { cell = input; });
      if (pass == Pass::kForward) {
        add_product({windows.data(), 1, out}, {filters, depth, 1}, out, outputs, depth, alpha, rounding,
                    y, out);
      } else {
        add_product({windows.data(), out, 1}, {y, out, 1}, depth, outputs, out, alpha, rounding,
                    filters, depth);
      }
    }
  }
};

}  // namespace gpusim
