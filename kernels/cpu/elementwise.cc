#include <cstring>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

void ConvertRows(const Tensor& in, const Tensor& addends, const Tensor& out) {
  const int64_t cols = in.cols;
  const auto convert = [&](DType from_type, DType to_type) SIMD_LAMBDA {
    for (int64_t r = 0; r < in.rows; ++r) {
      const Row from = Row(in, r).Of(from_type);
      const Row to = Row(out, r).Of(to_type);
      const Row addend(addends, addends.rows > 1 ? r : 0);
      if (addend.present()) {
        ForEachVector(cols, [&](Lanes at) SIMD_LAMBDA {
          to.Store(at, hn::Add(from.Load(at), addend.Load(at)));
        });
      } else {
        ForEachVector(
            cols, [&](Lanes at) SIMD_LAMBDA { to.Store(at, from.Load(at)); });
      }
    }
  };
  if (in.dtype != DType::kF32) return convert(in.dtype, out.dtype);
  WithConstant(out.dtype, [&](auto to_type)
                              SIMD_LAMBDA { convert(DType::kF32, to_type); });
}

void ConvertScaledRows(const Convert& op) {
  const Floats scale = Splat(op.scale);
  for (int64_t r = 0; r < op.in.rows; ++r) {
    const Row in(op.in, r);
    const Row addend(op.addend, r);
    const Row out(op.out, r);
    ForEachVector(op.in.cols, [&](Lanes at) SIMD_LAMBDA {
      out.Store(at, hn::MulAdd(in.Load(at), scale,
                               addend.present() ? addend.Load(at) : Splat(0)));
    });
  }
}

void ScaleRows(const Tensor& values, float factor) {
  for (int64_t r = 0; r < values.rows; ++r) {
    const Row row(values, r);
    ForEachVector(values.cols, [&](Lanes at) SIMD_LAMBDA {
      row.Store(at, hn::Mul(row.Load(at), Splat(factor)));
    });
  }
}

void AddRowsTo(const Tensor& in, const Tensor& out) {
  if (out.dtype != DType::kF32) return ConvertRows(in, out, out);
  const Row sum(out.As<float>());
  WithConstant(in.dtype, [&](auto dtype) SIMD_LAMBDA {
    for (int64_t r = 0; r < in.rows; ++r) {
      const Row row = Row(in, r).Of(dtype);
      ForEachVector(in.cols,
                    [&](Lanes at) SIMD_LAMBDA { sum.Add(at, row.Load(at)); });
    }
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(ConvertRows);
HWY_EXPORT(ConvertScaledRows);
HWY_EXPORT(ScaleRows);
HWY_EXPORT(AddRowsTo);

namespace {

// Shares out a matrix by rows and a vector by columns. `function` gets what
// cuts the same part from any tensor of that shape.
template <typename Function>
void ForEachPart(const Tensor& shape, Context& context,
                 const Function& function) {
  const bool by_rows = shape.rows > 1;
  context.ForEachRange(by_rows ? shape.rows : shape.cols,
                       by_rows ? shape.cols : 1, [&](Range range) {
                         function([&](const Tensor& t) {
                           return by_rows ? t.Rows(range) : t.Cols(range);
                         });
                       });
}

}  // namespace

void ConvertOnThisThread(const Tensor& in, const Tensor& addend,
                         const Tensor& out) {
  HWY_DYNAMIC_DISPATCH(ConvertRows)(in, addend, out);
}

void ScaleOnThisThread(const Tensor& values, float factor) {
  HWY_DYNAMIC_DISPATCH(ScaleRows)(values, factor);
}

void ZeroOnThisThread(const Tensor& out) {
  for (int64_t r = 0; r < out.rows; ++r) {
    std::memset(out.At(r), 0, out.cols * SizeOf(out.dtype));
  }
}

void Run(const Zero& op, Context& context) {
  ForEachPart(op.out, context,
              [&](const auto& part) { ZeroOnThisThread(part(op.out)); });
}

void Run(const Convert& op, Context& context) {
  float scale = op.scale;
  if (op.factor.present())
    scale *=
        static_cast<float>(LoadElement(op.factor.data, op.factor.dtype, 0));
  ForEachPart(op.out, context, [&](const auto& part) {
    const Convert own{part(op.in), part(op.out),
                      op.addend.present() ? part(op.addend) : Tensor(), scale};
    if (scale == 1) return ConvertOnThisThread(own.in, own.addend, own.out);
    HWY_DYNAMIC_DISPATCH(ConvertScaledRows)(own);
  });
}

void Run(const GatherRows& op, Context& context) {
  context.ForEachRange(op.out.rows, op.out.cols, [&](Range rows) {
    const size_t bytes = op.out.cols * SizeOf(op.out.dtype);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int32_t from = op.indexes.As<int32_t>()[r];
      if (from < 0) {
        std::memset(op.out.At(r), 0, bytes);
      } else {
        std::memcpy(op.out.At(r), op.in.At(from), bytes);
      }
    }
  });
}

void Run(const AddRows& op, Context& context) {
  const int64_t strip = RoundUp(CeilDiv(op.in.cols, context.threads()), 64);
  context.ForEachTask(
      CeilDiv(op.in.cols, strip), [&](int64_t task, ThreadScratch&) {
        const Range cols = Block(op.in.cols, strip, task);
        HWY_DYNAMIC_DISPATCH(AddRowsTo)(op.in.Cols(cols), op.out.Cols(cols));
      });
}

void Run(const GroupedAddRows& op, Context& context) {
  constexpr int64_t kStrip = 1024;
  const int64_t strips = CeilDiv(op.in.cols, kStrip);
  context.ForEachTask(op.out.rows * strips, [&](int64_t task, ThreadScratch&) {
    const int64_t expert = task / strips;
    const Range cols = Block(op.in.cols, kStrip, task % strips);
    const Tensor in = op.in.Rows(RowsOfGroup(op.ends, expert)).Cols(cols);
    const Tensor out = op.out.Rows({expert, expert + 1}).Cols(cols);
    HWY_DYNAMIC_DISPATCH(AddRowsTo)(in, out);
  });
}

}  // namespace lockstep::cpu
#endif
