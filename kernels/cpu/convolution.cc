// `taps` is the weight in FP32 as [W, C], whose row j meets the token j back.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/convolution.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/sigmoid-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// One token's SiLU and its slope, for at most a head's columns.
struct Convolved {
  Convolved(const ConvolutionForward& op, const Tensor& taps, int64_t token,
            Range cols) {
    const int64_t reach =
        std::min<int64_t>({taps.rows - 1, op.positions.As<int32_t>()[token],
                           op.tail.present() ? taps.rows : token});
    for (int64_t back = 0; back <= reach; ++back) {
      const Row in =
          back <= token ? Row(op.in, token - back, cols.begin)
                        : Row(op.tail, op.tail.rows + token - back, cols.begin);
      const Row weight(taps.As<float>(back) + cols.begin);
      ForEachVector(cols.size(), [&](Lanes at) SIMD_LAMBDA {
        Put(values, at,
            hn::MulAdd(in.Load(at), weight.Load(at),
                       back == 0 ? Splat(0) : Get(values, at)));
      });
    }
    Floats squares = Splat(0);
    ForEachVector(cols.size(), [&](Lanes at) SIMD_LAMBDA {
      const ValueAndSlope silu = Silu(Get(values, at));
      Put(values, at, silu.value);
      Put(slopes, at, silu.slope);
      squares = hn::MulAdd(silu.value, silu.value, squares);
    });
    if (op.head_size > 0)
      scale = 1 / std::sqrt(SumOf(squares) + kL2NormEpsilon);
  }

  using Head = std::array<float, kMaxDeltaHeadSize>;
  static HWY_INLINE Floats Get(const Head& head, Lanes at) {
    return hn::LoadU(FloatTag(), &head[at.first]);
  }
  static HWY_INLINE void Put(Head& head, Lanes at, Floats v) {
    hn::StoreU(v, FloatTag(), &head[at.first]);
  }

  HWY_INLINE Floats Result(Lanes at) const {
    return hn::Mul(Get(values, at), Splat(scale));
  }

  alignas(64) Head values;
  alignas(64) Head slopes;
  float scale = 1;
};

int64_t WidthAtOnce(const ConvolutionForward& op) {
  return op.head_size > 0 ? op.head_size : kMaxDeltaHeadSize;
}

}  // namespace

void ConvolveToken(const ConvolutionForward& op, const Tensor& taps,
                   int64_t token) {
  for (int64_t head = 0; head * WidthAtOnce(op) < op.in.cols; ++head) {
    const Range cols = Block(op.in.cols, WidthAtOnce(op), head);
    const Convolved convolved(op, taps, token, cols);
    const Row out(op.out, token, cols.begin);
    ForEachVector(cols.size(), [&](Lanes at) SIMD_LAMBDA {
      out.Store(at, convolved.Result(at));
    });
  }
}

// Replaces d_out by the gradient before the SiLU.
void DifferentiateActivation(const ConvolutionBackward& op, const Tensor& taps,
                             int64_t token) {
  const ConvolutionForward& in = op.forward;
  for (int64_t head = 0; head * WidthAtOnce(in) < in.in.cols; ++head) {
    const Range cols = Block(in.in.cols, WidthAtOnce(in), head);
    const Convolved convolved(in, taps, token, cols);
    const Row d_out(op.d_out, token, cols.begin);
    Floats dot = Splat(0);
    ForEachVector(in.head_size, [&](Lanes at) SIMD_LAMBDA {
      dot = hn::MulAdd(d_out.Load(at), convolved.Result(at), dot);
    });
    const Floats along = Splat(SumOf(dot));
    ForEachVector(cols.size(), [&](Lanes at) SIMD_LAMBDA {
      d_out.Store(at, hn::Mul(hn::NegMulAdd(along, convolved.Result(at),
                                            d_out.Load(at)),
                              hn::Mul(Convolved::Get(convolved.slopes, at),
                                      Splat(convolved.scale))));
    });
  }
}

// Adds to `d_taps`, if it is present.
void DifferentiateInput(const ConvolutionBackward& op, const Tensor& taps,
                        const Tensor& d_taps, int64_t token) {
  const int32_t* positions = op.forward.positions.As<int32_t>() + token;
  int64_t readers = 1;
  while (readers < std::min(taps.rows, op.d_in.rows - token) &&
         positions[readers] >= readers)
    ++readers;
  const Row in(op.forward.in, token);
  const Row d_in(op.d_in, token);
  ForEachVector(taps.cols, [&](Lanes at) SIMD_LAMBDA {
    const Floats x = in.Load(at);
    Floats sum = Splat(0);
    for (int64_t back = 0; back < readers; ++back) {
      const Floats d = Row(op.d_out, token + back).Load(at);
      sum = hn::MulAdd(d, Row(taps, back).Of(DType::kF32).Load(at), sum);
      if (d_taps.present())
        Row(d_taps, back).Of(DType::kF32).Add(at, hn::Mul(d, x));
    }
    d_in.Store(at, sum);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

// The taps, and after them room for `spare` more matrices of their shape.
TensorStack TapsOf(const Tensor& weight, int64_t spare, Context& context) {
  const int64_t rows = (1 + spare) * weight.cols;
  const int64_t stride = RoundUp(weight.rows, 16);
  const Tensor all{context.shared().Get<std::byte>(rows * stride * 4),
                   DType::kF32, rows, weight.rows, stride};
  for (int64_t col = 0; col < weight.rows; ++col) {
    for (int64_t back = 0; back < weight.cols; ++back) {
      all.As<float>(back)[col] = static_cast<float>(
          LoadElement(weight.At(col), weight.dtype, weight.cols - 1 - back));
    }
  }
  return TensorStack::Of(all, 1 + spare);
}

}  // namespace

HWY_EXPORT(ConvolveToken);
HWY_EXPORT(DifferentiateActivation);
HWY_EXPORT(DifferentiateInput);

void Run(const ConvolutionForward& op, Context& context) {
  const Tensor taps = TapsOf(op.weight, 0, context)[0];
  context.ForEachRange(op.in.rows, op.in.cols, [&](Range tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      HWY_DYNAMIC_DISPATCH(ConvolveToken)(op, taps, token);
    }
  });
  for (int64_t row = 0; row < op.tail.rows; ++row) {
    const int64_t token = op.in.rows - op.tail.rows + row;
    std::copy_n(token < 0 ? op.tail.At(row + op.in.rows) : op.in.At(token),
                op.in.cols * SizeOf(op.in.dtype), op.tail.At(row));
  }
}

void Run(const ConvolutionBackward& op, Context& context) {
  const int64_t tokens = op.d_in.rows;
  // The cut depends on the shape alone, so the sums' order ignores threads.
  const int64_t parts = std::min<int64_t>(64, CeilDiv(tokens, 64));
  const bool trains = op.d_weight.present();
  const TensorStack stack =
      TapsOf(op.forward.weight, trains ? parts : 0, context);
  const Tensor taps = stack[0];
  context.ForEachRange(tokens, taps.cols, [&](Range range) {
    for (int64_t token = range.begin; token < range.end; ++token) {
      HWY_DYNAMIC_DISPATCH(DifferentiateActivation)(op, taps, token);
    }
  });
  context.ForEachTask(parts, [&](int64_t part, ThreadScratch&) {
    const Tensor d_taps = trains ? stack[1 + part] : Tensor();
    if (trains) ZeroOnThisThread(d_taps);
    const Range range = EvenPart(tokens, parts, part);
    for (int64_t token = range.begin; token < range.end; ++token) {
      HWY_DYNAMIC_DISPATCH(DifferentiateInput)(op, taps, d_taps, token);
    }
  });
  if (!trains) return;
  context.ForEachRange(taps.cols, parts * taps.rows, [&](Range cols) {
    const Tensor sums = stack[1].Cols(cols);
    for (int64_t part = 1; part < parts; ++part)
      ConvertOnThisThread(stack[1 + part].Cols(cols), sums, sums);
    for (int64_t col = 0; col < cols.size(); ++col) {
      for (int64_t back = 0; back < taps.rows; ++back) {
        op.d_weight.As<float>(cols.begin + col)[taps.rows - 1 - back] +=
            sums.As<float>(back)[col];
      }
    }
  });
}

}  // namespace lockstep::cpu
#endif
