#include "model/hf_tensor.h"

#include "absl/strings/str_replace.h"
#include "model/peft.h"

namespace lockstep {
namespace {

Range ElementsOf(const Parameter& parameter, int64_t expert, Range outputs) {
  return parameter.ElementsOf(outputs.Shifted(expert * parameter.outputs()));
}

HfTensor::Layout UntransposedLayoutOf(const Module& module) {
  return module.interleaving.run > 0 ? HfTensor::Layout::kInterleaved
                                     : HfTensor::Layout::kAsIs;
}

}  // namespace

std::string Module::NameFor(int64_t expert) const {
  return form == Form::kEachExpert
             ? absl::StrReplaceAll(name, {{"{}", std::to_string(expert)}})
             : name;
}

std::vector<int64_t> HfTensor::Shape() const {
  const int64_t experts = parameter->experts;
  const int64_t outputs = parameter->outputs();
  const int64_t cols = parameter->cols;
  if (!vector_shape.empty()) return vector_shape;
  if (parameter->is_vector())
    return layout == Layout::kFusedExperts ? std::vector{experts, outputs}
                                           : std::vector{elements.size()};
  switch (layout) {
    case Layout::kTransposed:
      return {cols, elements.size() / cols};
    case Layout::kFusedExperts:
      return {experts, cols, outputs};
    case Layout::kStackedExperts:
      return {experts, outputs, cols};
    case Layout::kFusedAdapterB:
      return {outputs, cols * experts};
    case Layout::kAsIs:
    case Layout::kInterleaved:
      break;
  }
  return {elements.size() / cols, cols};
}

std::vector<HfTensor> TensorsOf(const Module& module,
                                const Parameter& parameter, Range outputs,
                                bool transposed) {
  using Layout = HfTensor::Layout;
  const bool is_bias = parameter.role == ParameterRole::kBias;
  const Range all{0, parameter.size()};
  if (module.form == Module::Form::kTensor)
    return {{module.name, &parameter, all}};
  if (module.form == Module::Form::kFusedExperts)
    return {{module.name + (is_bias ? "_bias" : ""), &parameter, all,
             Layout::kFusedExperts, module.interleaving}};
  if (module.form == Module::Form::kStackedExperts)
    return {{module.name, &parameter, all, Layout::kStackedExperts}};
  std::vector<HfTensor> tensors;
  tensors.reserve(parameter.matrices());
  for (int64_t expert = 0; expert < parameter.matrices(); ++expert)
    tensors.push_back(
        {module.NameFor(expert) + (is_bias ? ".bias" : ".weight"), &parameter,
         ElementsOf(parameter, expert, outputs),
         transposed ? Layout::kTransposed : UntransposedLayoutOf(module),
         module.interleaving, module.vector_shape});
  return tensors;
}

std::vector<HfTensor> AdapterTensorsOf(const Module& module, const Parameter& a,
                                       Range ranks, const Parameter& b) {
  if (Module::IsFused(module.form))
    return {{PeftTensorName(module.name, kPeftA), &a, {0, a.size()}},
            {PeftTensorName(module.name, kPeftB),
             &b,
             {0, b.size()},
             HfTensor::Layout::kFusedAdapterB,
             module.interleaving}};
  std::vector<HfTensor> tensors;
  for (int64_t expert = 0; expert < a.matrices(); ++expert) {
    const std::string name = module.NameFor(expert);
    tensors.push_back(
        {PeftTensorName(name, kPeftA), &a, ElementsOf(a, expert, ranks)});
    tensors.push_back({PeftTensorName(name, kPeftB), &b,
                       ElementsOf(b, expert, {0, b.outputs()}),
                       UntransposedLayoutOf(module), module.interleaving});
  }
  return tensors;
}

}  // namespace lockstep
