// Running the real `lockstep`, as a user would.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/subprocess.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

using Arguments = std::vector<std::string>;

struct Result {
  int exit_code = 0;  // 128 + the signal, if one ended it.
  std::string out;
  std::string err;
};

// `lockstep` in the background. The destructor kills it if it still runs.
class Command {
 public:
  explicit Command(Arguments arguments);

  Subprocess& process() { return *process_; }
  std::string ErrorsSoFar() const;
  Result Finish();

 private:
  TempFolder output_;
  std::unique_ptr<Subprocess> process_;
};

Result Lockstep(const Arguments& arguments);

// Polls for up to a minute.
testing::AssertionResult Eventually(const std::function<bool()>& condition);

testing::AssertionResult Succeeded(const Result& result);
testing::AssertionResult Exited(const Result& result, int code,
                                std::initializer_list<std::string> mentioning);

std::string Golden(const std::string& name);

// A scratch folder with a job file in it: the job that tests/golden's figures
// are for, on the Llama model in FP32, writing to "out".
class JobTest : public testing::Test {
 protected:
  JobTest();

  // `command` JOB.yaml, with a --set for each setting.
  Arguments With(const std::string& command, const Arguments& settings) const;
  Result Run(const Arguments& settings = {}) const {
    return Lockstep(With("run", settings));
  }

  // A setting that makes `key` a path in the scratch folder.
  std::string Set(const std::string& key, const std::string& name) const {
    return key + "=" + folder_.Path(name);
  }

  // The whole lines of an output folder's metrics.jsonl, so far.
  std::vector<Json> Metrics(const std::string& output = "out") const;
  std::vector<double> Column(const std::string& key,
                             const std::string& output = "out") const;
  std::string Weights(const std::string& output = "out") const;

  // A copy of a golden model, as "model".
  std::string CopyModel(const std::string& family) const;

  TempFolder folder_;
  std::string job_file_;
};

}  // namespace lockstep
