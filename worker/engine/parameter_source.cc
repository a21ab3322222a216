#include "worker/engine/parameter_source.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "base/checksum.h"
#include "base/random.h"

namespace lockstep {
namespace {

absl::StatusOr<std::vector<float>> MeanOfRows(const ParameterSource& source,
                                              const Parameter& table,
                                              int64_t rows) {
  constexpr int64_t kRowsAtOnce = 256;
  std::vector<double> sums(table.cols);
  std::vector<float> values(kRowsAtOnce * table.cols);
  for (int64_t i = 0; i < CeilDiv(rows, kRowsAtOnce); ++i) {
    const Range part = Block(rows, kRowsAtOnce, i);
    RETURN_IF_ERROR(source(table,
                           {part.begin * table.cols, part.end * table.cols},
                           values.data()));
    for (int64_t row = 0; row < part.size(); ++row) {
      for (int64_t col = 0; col < table.cols; ++col)
        sums[col] += values[row * table.cols + col];
    }
  }
  for (double& sum : sums) sum /= static_cast<double>(rows);
  return std::vector<float>(sums.begin(), sums.end());
}

double Draw(const Initializer& initializer, Random& random) {
  constexpr double kLeastUnderLog = 0.01;  // As in transformers.
  const double scale = initializer.scale;
  if (initializer.kind == Initializer::Kind::kNormal)
    return random.Normal() * scale;
  if (initializer.kind == Initializer::Kind::kUniform)
    return (2 * random.Uniform() - 1) * scale;
  return std::log(std::lerp(kLeastUnderLog, scale, random.Uniform()));
}

struct StartingSource {
  absl::Status operator()(const Parameter& parameter, Range elements,
                          float* out) const {
    if (parameter.role == ParameterRole::kAdapter)
      return (adapter ? adapter : random)(parameter, elements, out);
    if (!mean_rows.contains(parameter.name)) {
      RETURN_IF_ERROR(parameter.slice_of != nullptr
                          ? ReadSlice(parameter, elements, out)
                          : base(parameter, elements, out));
      return adapter ? adapter(parameter, elements, out) : absl::OkStatus();
    }

    const int64_t cols = parameter.cols;
    const Range stored =
        Intersection(elements, {0, added.stored_vocab_size() * cols});
    if (stored.size() > 0) RETURN_IF_ERROR(base(parameter, stored, out));
    const Range fresh = Intersection(
        elements,
        {KeptRows() * cols, (added.first_id() + added.count()) * cols});
    const std::vector<float>& mean = mean_rows.at(parameter.name);
    for (int64_t i = fresh.begin; i < fresh.end; ++i)
      out[i - elements.begin] = mean[i % cols];
    return absl::OkStatus();
  }

  // It has the same part of each expert's matrix.
  absl::Status ReadSlice(const Parameter& slice, Range elements,
                         float* out) const {
    const int64_t size = slice.size() / slice.matrices();
    const int64_t whole_size = slice.slice_of->size() / slice.matrices();
    for (int64_t matrix = elements.begin / size; matrix * size < elements.end;
         ++matrix) {
      const Range own =
          Intersection(elements.Shifted(-matrix * size), {0, size});
      RETURN_IF_ERROR(
          (*this)(*slice.slice_of,
                  own.Shifted(matrix * whole_size + slice.slice_begin), out));
      out += own.size();
    }
    return absl::OkStatus();
  }

  // The tokenizer may already have had tokens past the table's end.
  int64_t KeptRows() const {
    return std::min(added.first_id(), added.stored_vocab_size());
  }

  ParameterSource base;
  ParameterSource adapter;
  ParameterSource random;
  v1::ModelShape::AddedTokens added;
  std::map<std::string, std::vector<float>> mean_rows;
};

}  // namespace

ParameterSource RandomParameters(uint64_t seed) {
  return [seed](const Parameter& parameter, Range elements, float* out) {
    const Initializer& initializer = parameter.initializer;
    if (initializer.kind == Initializer::Kind::kConstant) {
      std::fill_n(out, elements.size(), static_cast<float>(initializer.scale));
      return absl::OkStatus();
    }
    const uint64_t parameter_seed =
        DeriveSeed(seed, Checksum().Add(parameter.name).Value());
    for (int64_t row = elements.begin / parameter.cols;
         row * parameter.cols < elements.end; ++row) {
      Random random(DeriveSeed(parameter_seed, row));
      for (int64_t i = row * parameter.cols;
           i < std::min(elements.end, (row + 1) * parameter.cols); ++i) {
        const double drawn = Draw(initializer, random);
        if (i >= elements.begin)
          out[i - elements.begin] =
              row == initializer.zero_row ? 0 : static_cast<float>(drawn);
      }
    }
    return absl::OkStatus();
  };
}

absl::StatusOr<ParameterSource> StartingParameters(
    const ModelDescription& model, ParameterSource base,
    ParameterSource adapter, uint64_t seed) {
  StartingSource source{std::move(base), std::move(adapter),
                        RandomParameters(seed), model.shape.added_tokens()};
  for (const Parameter& parameter : model.parameters()) {
    if (!parameter.has_row_for_each_token || source.added.count() == 0)
      continue;
    ASSIGN_OR_RETURN(source.mean_rows[parameter.name],
                     MeanOfRows(source.base, parameter, source.KeptRows()));
  }
  return ParameterSource(std::move(source));
}

}  // namespace lockstep
