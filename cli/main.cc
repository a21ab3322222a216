// lockstep: the command line, the coordinator and the agent.
#include <CLI/CLI.hpp>
#include <functional>
#include <limits>

#include "base/buckets.h"
#include "base/environment.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/completion/completion.h"
#include "cli/completion/describe_app.h"
#include "cli/terminal.h"
#include "store/s3_buckets.h"

namespace lockstep::cli {
namespace {

// Not CLI::Range, which lets NaN through.
template <typename Number>
CLI::Validator Between(Number least, Number most) {
  const std::string range = most == std::numeric_limits<Number>::max()
                                ? fmt::format("from {} up", least)
                                : fmt::format("from {} to {}", least, most);
  const auto problem_of = [=](const std::string& text) {
    Number value{};
    if (CLI::detail::lexical_cast(text, value) && value >= least &&
        value <= most)
      return std::string();
    return fmt::format("\"{}\" must be a {}number {}.", Excerpt(text),
                       std::is_integral_v<Number> ? "whole " : "", range);
  };
  return {problem_of, range};
}

template <typename Number>
CLI::Validator AtLeast(Number least) {
  return Between(least, std::numeric_limits<Number>::max());
}

// Declares the subcommands, holds their arguments, and runs the chosen one.
class CommandLine {
 public:
  CommandLine() {
    // Not CLI11's envname, which lets another subcommand's default win over a
    // flag.
    const std::string coordinator = Variable({"LOCKSTEP_COORDINATOR"});
    if (!coordinator.empty()) client_.coordinator = coordinator;
    client_.ca_file = Variable({"LOCKSTEP_CA_FILE"});
    client_.token_file = Variable({"LOCKSTEP_TOKEN_FILE"});
    app_.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "Examples:\n"
        "  lockstep run job.yaml\n"
        "  lockstep sample runs/notes/model --prompt \"Once upon a time\"\n"
        "  lockstep run --help\n\n"
        "Exit status: 0 done, 1 the job or request failed, 2 the command line "
        "or\njob file is wrong.");
    AddLocalCommands();
    AddModelCommands();
    AddSetUpCommands();
    AddServerCommands();
    AddClientCommands();
    AddDownloadCommand();
    AddDiagnosisCommands();
  }

  int Execute(int argc, char** argv) {
    if (argc > 1 && argv[1] == kCompleteRequest) {
      AnswerCompletion(DescribeApp(app_), client_, {argv + 2, argv + argc});
      return 0;
    }
    if (argc > 1 && argv[1][0] != '-' && !CheckCommandName(argv[1])) return 2;
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    if (app_.get_subcommands().empty()) {
      fmt::print(stderr, "{}", app_.help());
      return 2;
    }
    const absl::Status status = actions_.at(app_.get_subcommands().front())();
    if (status.ok()) return 0;
    PrintError(WithKeptBucketError(status));
    return absl::IsInvalidArgument(status) ? 2 : 1;
  }

 private:
  bool CheckCommandName(const std::string& word) const {
    std::vector<std::string> names;
    for (const CLI::App* command : app_.get_subcommands({}))
      names.push_back(command->get_name());
    if (std::ranges::count(names, word) > 0) return true;
    PrintRemark(
        fmt::format("error: \"{}\" is not a command. The nearest is `lockstep "
                    "{}`, and `lockstep --help` lists all.",
                    Excerpt(word), NearestWord(word.substr(0, 40), names)));
    return false;
  }

  CLI::App& Add(const std::string& name, const std::string& summary,
                const std::vector<std::string>& examples,
                std::function<absl::Status()> action) {
    CLI::App* command = app_.add_subcommand(name, summary)->group(group_);
    std::string footer = "Examples:";
    for (const std::string& example : examples)
      footer += fmt::format("\n  lockstep {} {}", name, example);
    command->footer(footer);
    actions_[command] = std::move(action);
    return *command;
  }

  CLI::App& WithJob(CLI::App& command) {
    command.add_option("JOB.yaml", job_.file, "The job file")
        ->required()
        ->type_name("");
    command
        .add_option("--set", job_.overrides, "Override a key of the job file")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    return command;
  }

  CLI::App& WithJson(CLI::App& command) {
    command.add_flag("--json", client_.json, "Print JSON on standard output");
    return command;
  }

  CLI::App& WithCoordinator(CLI::App& command) {
    command
        .add_option("--coordinator", client_.coordinator,
                    "The coordinator's address; default: LOCKSTEP_COORDINATOR")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    command
        .add_option("--ca-file", client_.ca_file,
                    "The coordinator's ca.pem; default: LOCKSTEP_CA_FILE")
        ->type_name("FILE");
    command
        .add_option(
            "--token-file", client_.token_file,
            "A file that holds your token; default: LOCKSTEP_TOKEN_FILE")
        ->type_name("FILE");
    return command;
  }

  CLI::App& WithMetrics(CLI::App& command, const std::string& what) {
    command
        .add_option("--metrics-listen", monitor_.listen,
                    "Serve " + what + " over HTTP")
        ->type_name("HOST:PORT");
    return command;
  }

  CLI::App& WithPrices(CLI::App& command) {
    command
        .add_option("--device-hour-price", monitor_.prices,
                    "Count jobs' cost at this price for an hour of a GPU or a "
                    "CPU slot; repeat it for each model")
        ->type_name("[MODEL=]PRICE")
        ->allow_extra_args(false);
    return command;
  }

  CLI::App& WithLogFormat(CLI::App& command) {
    command.add_option("--log-format", monitor_.log_format)
        ->check(CLI::IsMember({"text", "json"}))
        ->capture_default_str();
    return command;
  }

  CLI::App& WithCursor(CLI::App& command) {
    command
        .add_option("--after-cursor", client_.after_cursor,
                    "Start after this `cursor` of the --json output")
        ->check(AtLeast(int64_t{0}));
    return command;
  }

  CLI::App& WithBareId(CLI::App& command) {
    command
        .add_option("ID", client_.id, "The job's id, as `submit` printed it")
        ->required()
        ->type_name("");
    return command;
  }

  CLI::App& WithId(CLI::App& command) {
    return WithJson(WithCoordinator(WithBareId(command)));
  }

  CLI::App& WithIds(CLI::App& command) {
    command.add_option("ID", ids_, "Jobs' or sweeps' ids")
        ->required()
        ->type_name("");
    return WithJson(WithCoordinator(command));
  }

  CLI::App& WithCheckpoint(CLI::App& command) {
    command
        .add_option(
            "--step", model_.step,
            "Which of an output folder's checkpoints; default: the newest")
        ->check(AtLeast(1));
    command
        .add_flag("--best", model_.best,
                  "The checkpoint with the lowest validation loss")
        ->excludes("--step");
    return command;
  }

  CLI::App& WithQueueing(CLI::App& command) {
    WithJson(WithCoordinator(WithJob(command)));
    command.add_option("--request-id", submit_.request_id,
                       "Submitting again with the same id gives the same job");
    command.add_flag("--validate-only", submit_.validate_only,
                     "Check the job, and do not queue it");
    command
        .add_option("--after", submit_.after,
                    "Start only once this job has succeeded")
        ->type_name("ID");
    command.add_flag("--upload", submit_.upload,
                     "Send the job's local files along, and keep its output in "
                     "the coordinator's storage");
    return command;
  }

  CLI::App& WithModel(CLI::App& command) {
    command
        .add_option("MODEL_DIR", model_.model_dir,
                    "A model's or an adapter's folder, an output folder, or "
                    "ORG/NAME on the Hub")
        ->required()
        ->type_name("");
    WithCheckpoint(command)
        .add_option("--base", model_.base,
                    "An adapter's model; default: the one that it names")
        ->type_name("DIR");
    command.add_option("--tokenizer", model_.tokenizer,
                       "`bytes` or a folder; default: the model's");
    command.add_option(
        "--chat-template", model_.chat_template,
        "`chatml`, `plain` or a .jinja file; default: the tokenizer's");
    command.add_option("--precision", model_.precision)
        ->check(CLI::IsMember({"fp32", "bf16", "fp16"}))
        ->capture_default_str();
    command.add_option("--threads", model_.threads, "Default: one a core")
        ->check(Between(1, 1024));
    return WithDevice(command);
  }

  CLI::App& WithDevice(CLI::App& command) {
    command
        .add_option("--device", model_.device,
                    "`auto` takes a GPU if this machine has one")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
    return command;
  }

  void AddLocalCommands() {
    group_ = "On this machine";
    CLI::App& run = WithJson(WithJob(
        Add("run", "Train here until done; run it again to resume",
            {"job.yaml",
             "job.yaml --set resources.workers=2 --set training.steps=500"},
            [this] { return Run(job_, monitor_, client_.json); })));
    WithMetrics(WithPrices(run), "/metrics and, on loopback, the page");
    CLI::App& plan =
        WithJson(WithJob(Add("plan", "Show a job's memory, FLOPs and traffic",
                             {"job.yaml", "job.yaml --gpu a100-80gb"}, [this] {
                               return Plan(job_, plan_, client_.json);
                             })));
    plan.add_option(
            "--tflops", plan_.tflops,
            "Estimate with this measured speed of one worker, in TFLOP/s")
        ->check(AtLeast(1e-6));
    plan.add_option("--link-gbps", plan_.link_gbps,
                    "Estimate with this measured speed of a worker's link, one "
                    "way, in Gbit/s")
        ->check(AtLeast(1e-6));
    plan.add_option("--gpu", plan_.gpu,
                    "Plan for this GPU, and not for this machine")
        ->type_name("NAME");
    CLI::App& preview =
        WithJob(Add("preview", "Show a job's examples as the model sees them",
                    {"job.yaml --examples 10"},
                    [this] { return Preview(job_, examples_, step_.file); }));
    preview
        .add_option("--examples", examples_, "How many to show of each source")
        ->check(Between(0, 1'000'000))
        ->capture_default_str();
    preview.add_option("--rollouts", step_.file, "A step's, for a policy job")
        ->type_name("FILE");
    CLI::App& tokenize =
        Add("tokenize", "Write text as a token shard",
            {"--tokenizer models/gpt2 corpus/*.txt --output train.bin"},
            [this] { return Tokenize(tokenize_); });
    tokenize
        .add_option("FILE", tokenize_.files, "Text or JSON files, or folders")
        ->required()
        ->type_name("");
    tokenize
        .add_option("--tokenizer", tokenize_.tokenizer,
                    "A folder with a tokenizer.json, or `bytes`")
        ->required();
    tokenize
        .add_option("--output", tokenize_.output,
                    "The shard, in llm.c's layout")
        ->required()
        ->type_name("FILE.bin");
    tokenize.add_option("--text-field", tokenize_.text_field,
                        "Where JSON records keep their text");
  }

  void AddModelCommands() {
    CLI::App& eval = WithJson(WithModel(Add(
        "eval", "Print a model's loss on text, chats, token shards or pairs",
        {"runs/notes/model held-out.txt"},
        [this] { return Eval(model_, eval_, client_.json); })));
    eval.add_option("FILE", eval_.files, "Files or folders")
        ->required()
        ->type_name("");
    eval.add_option(
            "--sequence-length", eval_.sequence_length,
            "Default: what Lockstep trained the model at, or else up to 1024")
        ->check(Between(1, 1 << 24));
    eval.add_option(
        "--dtype", eval_.dtype,
        "For token shards with no header: uint16, uint32, int32 or int64");
    eval.add_option("--fields", eval_.fields,
                    "Where records keep their parts, as a job's `fields` says")
        ->type_name("PART=KEY,...")
        ->delimiter(',')
        ->allow_extra_args(false);
    eval.add_flag(
        "--pairs", eval_.pairs,
        "Score records as preference pairs, even if they also hold a chat");
    eval.add_option("--reference", eval_.reference,
                    "For pairs, the model to measure rewards against. Default: "
                    "the one that the model's DPO job started from")
        ->type_name("MODEL");
    CLI::App& exporting = WithCheckpoint(
        Add("export", "Make a Hugging Face folder of any kept checkpoint",
            {"runs/notes --best --to models/notes"},
            [this] { return Export(model_, export_to_); }));
    exporting
        .add_option("OUTPUT_DIR", model_.model_dir, "The job's output folder")
        ->required()
        ->type_name("");
    exporting.add_option("--to", export_to_, "A new folder")
        ->required()
        ->type_name("DIR");
    CLI::App& sample = WithModel(Add(
        "sample", "Continue a prompt with a model",
        {"runs/notes/model --prompt \"Once upon a time\"",
         "runs/chat/model --chat --prompt \"Who are you?\" --temperature 0"},
        [this] { return Sample(model_, sample_); }));
    sample.add_option("--prompt", sample_.prompt, "The text to continue");
    sample.add_flag("--chat", sample_.chat,
                    "Answer the prompt as a user's message, or with none each "
                    "line that is typed");
    sample.add_option("--system", sample_.system, "The chat's system prompt")
        ->needs("--chat");
    sample
        .add_option("--context", sample_.context,
                    "The most tokens that a conversation keeps")
        ->check(Between(16, 1 << 24))
        ->capture_default_str();
    sample.add_option("--max-tokens", sample_.max_tokens)
        ->check(Between(1, 1'000'000))
        ->capture_default_str();
    sample
        .add_option("--temperature", sample_.temperature,
                    "0 always takes the likeliest token")
        ->check(Between(0.0, 100.0))
        ->capture_default_str();
    sample
        .add_option("--top-k", sample_.top_k,
                    "Choose among this many; 0 for all")
        ->check(Between(0, 1 << 24))
        ->capture_default_str();
    sample.add_option("--seed", sample_.seed)->capture_default_str();
    WithDevice(Add("selftest",
                   "Check this machine's kernels against the reference",
                   {"--device cuda"},
                   [this] { return SelfTest(model_.device, only_); }))
        .add_option("--only", only_, "Run the cases whose name holds this");
  }

  void AddSetUpCommands() {
    CLI::App& doctor = WithJson(WithCoordinator(
        Add("doctor", "Check this machine's GPUs, libraries and network",
            {"--device cuda --coordinator head:7420"}, [this] {
              doctor_.coordinator_named =
                  app_.get_subcommand("doctor")->count("--coordinator") > 0 ||
                  !Variable({"LOCKSTEP_COORDINATOR"}).empty();
              return Doctor(client_, doctor_);
            })));
    doctor
        .add_option("--device", doctor_.device,
                    "`cuda` requires a GPU, and `cpu` ignores any")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
    Add("completion", "Print a script that completes commands in a shell",
        {"bash >~/.local/share/bash-completion/completions/lockstep"},
        [this] { return PrintCompletionScript(shell_); })
        .add_option("SHELL", shell_)
        ->check(CLI::IsMember({"bash", "fish", "zsh"}))
        ->required()
        ->type_name("");
  }

  void AddServerCommands() {
    group_ = "Running a cluster";
    AddCoordinatorCommand();
    AddCredentialsCommand();
    AddAgentCommand();
  }

  void AddCoordinatorCommand() {
    CLI::App& coordinator =
        Add("coordinator", "Queue jobs and place them on agents",
            {"--state-dir /var/lib/lockstep"},
            [this] { return ServeCoordinator(coordinator_, monitor_); });
    coordinator
        .add_option("--state-dir", coordinator_.state_dir,
                    "A folder that this coordinator alone uses")
        ->required()
        ->type_name("DIR");
    coordinator
        .add_option("--listen", coordinator_.listen,
                    "Port 0 takes any free port")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    CLI::Option* insecure = coordinator.add_flag(
        "--insecure", coordinator_.insecure,
        "Allow an address other than loopback, with no authentication");
    coordinator
        .add_option("--credentials", coordinator_.credentials,
                    "Require TLS and tokens, from `lockstep credentials`")
        ->type_name("DIR")
        ->excludes(insecure);
    coordinator
        .add_option(
            "--allow-path", coordinator_.allowed_paths,
            "Jobs read and write only under these folders or s3:// prefixes")
        ->type_name("DIR")
        ->allow_extra_args(false);
    coordinator
        .add_option(
            "--allow-group", coordinator_.allowed_groups,
            "Without tokens, serve this Unix group besides you and root")
        ->type_name("GROUP")
        ->allow_extra_args(false);
    coordinator
        .add_option("--storage", coordinator_.storage,
                    "Where uploads and their jobs' outputs lie: a folder that "
                    "all nodes see, or s3://BUCKET/PREFIX; default: the state "
                    "folder")
        ->type_name("DIR")
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    coordinator
        .add_option("--policy", coordinator_.policy_file,
                    "Users' quotas, priorities, hours, storage and folders")
        ->type_name("FILE.yaml")
        ->needs("--credentials");
    coordinator
        .add_option("--lease-seconds", coordinator_.lease_seconds,
                    "A node that is silent for this long is lost")
        ->check(Between(1.0, 3600.0))
        ->capture_default_str();
    coordinator
        .add_option("--hang-seconds", coordinator_.hang_seconds,
                    "A gang that stands still for this long, and for ten of "
                    "its steps, is restarted")
        ->check(Between(1.0, 86'400.0))
        ->capture_default_str();
    WithPrices(coordinator)
        .add_option(
            "--move-stragglers-seconds", coordinator_.move_stragglers_seconds,
            "Move a job off a node that has held it back for this long; "
            "default: only `lockstep move` does")
        ->check(Between(1.0, 86'400.0));
    WithLogFormat(
        WithMetrics(coordinator, "the page, /metrics, /healthz and /readyz"));
  }

  void AddCredentialsCommand() {
    CLI::App& credentials =
        Add("credentials", "Create a coordinator's certificates and tokens",
            {"/etc/lockstep --host head.example.org",
             "/etc/lockstep --add-user NAME"},
            [this] { return ChangeCredentials(credentials_); });
    credentials
        .add_option("DIR", credentials_.folder, "The folder that holds them")
        ->required()
        ->type_name("");
    credentials
        .add_option("--host", credentials_.hosts,
                    "A name or address by which the coordinator is reached")
        ->allow_extra_args(false);
    credentials
        .add_option("--add-user", credentials_.add_user,
                    "Make a token, and print its file's path")
        ->type_name("NAME");
    credentials
        .add_flag("--admin", credentials_.admin,
                  "They may change any job, and drain nodes")
        ->needs("--add-user");
    credentials.add_flag("--reader", credentials_.reader, "They may only look")
        ->needs("--add-user")
        ->excludes("--admin");
    credentials
        .add_option("--remove-user", credentials_.remove_user,
                    "Revoke a user's token")
        ->type_name("NAME");
  }

  void AddAgentCommand() {
    CLI::App& agent = WithCoordinator(
        Add("agent", "Offer this machine to a coordinator", {"--cpu-slots 2"},
            [this] { return ServeAgent(client_, agent_, monitor_); }));
    agent.add_option("--name", agent_.name, "Default: the host name");
    agent
        .add_option("--device", agent_.device,
                    "`cuda` requires a GPU, and `cpu` offers none")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
    agent
        .add_option("--cpu-slots", agent_.cpu_slots,
                    "Workers at once; default: one a core")
        ->check(Between(1, 4096));
    agent
        .add_option("--advertise-address", agent_.advertise_address,
                    "Where other nodes reach this one; default: the address "
                    "that faces the coordinator")
        ->type_name("HOST");
    agent
        .add_option("--stop-grace-seconds", agent_.stop_grace_seconds,
                    "How long a stopped worker may take to save")
        ->check(Between(0, 86'400))
        ->capture_default_str();
    agent
        .add_option(
            "--gpu-power-limit-watts", agent_.gpu_power_limit_watts,
            "Hold each GPU to this power until the agent exits; needs root")
        ->check(Between(1, 10'000));
    agent
        .add_option("--allow-group", agent_.allowed_groups,
                    "Without tokens, also work for a coordinator whose user is "
                    "in this Unix group")
        ->type_name("GROUP")
        ->allow_extra_args(false);
    WithLogFormat(WithMetrics(agent, "/metrics, /healthz and /readyz"))
        .add_option("--metrics-token-file", monitor_.token_file,
                    "Require one of this file's tokens for /metrics")
        ->type_name("FILE")
        ->needs("--metrics-listen");
  }

  void AddClientCommands() {
    group_ = "Using a cluster";
    WithQueueing(Add("submit", "Queue a job, and print its id",
                     {"job.yaml --set resources.priority=1"},
                     [this] { return Submit(client_, job_, submit_); }));
    WithQueueing(
        Add("sweep", "Queue a job for each combination of settings",
            {"job.yaml --vary optimizer.adamw.learning_rate=1e-4,3e-4"},
            [this] { return Sweep(client_, job_, submit_, axes_); }))
        .add_option("--vary", axes_, "A key of the job file, and its values")
        ->type_name("KEY=VALUE,...")
        ->required()
        ->allow_extra_args(false);
    WithJson(
        WithCoordinator(Add("compare", "Show how runs differ, and how each did",
                            {"job-3f2a91c4 runs/notes"},
                            [this] { return Compare(client_, runs_); })))
        .add_option("RUN", runs_, "Jobs' or sweeps' ids, or output folders")
        ->required()
        ->type_name("");
    WithJson(WithCoordinator(
        Add("usage", "Add up device-hours, energy and cost by user", {"--json"},
            [this] { return ShowUsage(client_); })));
    WithCursor(WithJson(
        WithCoordinator(Add("changes", "List who changed what", {"--json"},
                            [this] { return ShowChanges(client_); }))));
    CLI::App& jobs = WithJson(
        WithCoordinator(Add("jobs", "List jobs", {"--state queued,running"},
                            [this] { return ListJobs(client_, list_); })));
    jobs.add_option("--state", list_.states, "Only jobs in these states")
        ->delimiter(',');
    jobs.add_option("--name", list_.name, "Only jobs with this name");
    jobs.add_option("--sweep", list_.sweep, "Only the jobs of this sweep");
    jobs.add_option("--page-size", list_.page_size, "Default: all")
        ->check(Between(1, 1000));
    jobs.add_option("--page-token", list_.page_token, "From the page before");
    WithJson(WithCoordinator(Add("nodes", "List agents and their devices",
                                 {"--coordinator head:7420"},
                                 [this] { return ListNodes(client_, all_); })))
        .add_flag("--all", all_, "Also those that are not connected");
    CLI::App& drain = WithJson(WithCoordinator(
        Add("drain", "Move a node's jobs away, and give it no more",
            {"node-7", "node-7 --undo"},
            [this] { return Drain(client_, undo_); })));
    drain.add_option("NODE", client_.id, "As `nodes` lists it")
        ->required()
        ->type_name("");
    drain.add_flag("--undo", undo_,
                   "Return it to service, from a drain or a quarantine");
    WithId(Add("status", "Show a job", {"job-3f2a91c4"},
               [this] { return ShowStatus(client_); }));
    WithCursor(
        WithId(Add("watch", "Show a job's progress until it ends",
                   {"job-3f2a91c4"}, [this] { return Watch(client_); })));
    WithIds(Add("wait", "Wait for jobs, and fail unless all succeed",
                {"\"$(lockstep submit job.yaml)\"", "sweep-5d1c07b2e9a4"},
                [this] { return Wait(client_, ids_); }));
    WithCursor(WithId(Add("logs", "Print what a job's workers wrote",
                          {"job-3f2a91c4 --follow"},
                          [this] { return ShowLogs(client_, follow_); })))
        .add_flag("-f,--follow", follow_, "Go on until the job ends");
    CLI::App& step = WithCoordinator(WithBareId(
        Add("step", "Train a policy job's next step on a file of rollouts",
            {"job-3f2a91c4 rollouts.jsonl --step 1 --figure reward=0.31"},
            [this] { return Step(client_, step_); })));
    step.add_option("ROLLOUTS", step_.file, "JSON lines, one for each rollout")
        ->required()
        ->type_name("FILE");
    step.add_option("--step", step_.step, "From 1")
        ->required()
        ->check(Between(1, 1'000'000'000));
    step.add_option("--figure", step_.figures,
                    "A number for the step's metrics")
        ->allow_extra_args(false)
        ->type_name("NAME=NUMBER");
    WithIds(Add("cancel", "Stop jobs after their step, with a checkpoint",
                {"job-3f2a91c4", "sweep-5d1c07b2e9a4"},
                [this] { return Cancel(client_, ids_); }));
    WithId(Add("pause", "Save a job, and free its devices until it is resumed",
               {"job-3f2a91c4"}, [this] { return Pause(client_); }));
    WithId(Add("resume", "Queue a paused job again", {"job-3f2a91c4"},
               [this] { return Resume(client_); }));
    WithId(Add(
        "delete",
        "Forget a job that has ended; its output stays, unless it was uploaded",
        {"job-3f2a91c4"}, [this] { return Delete(client_); }));
  }

  void AddDownloadCommand() {
    CLI::App& download = WithCoordinator(WithBareId(
        Add("download", "Fetch a job's model, its adapter or a kept step",
            {"job-3f2a91c4 --to models/notes",
             "job-3f2a91c4 --adapter --best --to adapters/notes"},
            [this] { return Download(client_, download_); })));
    download.add_option("--to", download_.to, "A new folder")
        ->required()
        ->type_name("DIR");
    download.add_flag("--adapter", download_.adapter, "Only the PEFT folder");
    download
        .add_option("--step", download_.step,
                    "A kept checkpoint, even of a job that still runs")
        ->check(AtLeast(1));
    download
        .add_flag("--best", download_.best,
                  "The kept step with the lowest validation loss")
        ->excludes("--step");
  }

  void AddDiagnosisCommands() {
    group_ = "When a job is slow";
    WithId(Add("diagnose", "Rank what costs a job time, and say what to change",
               {"job-3f2a91c4"}, [this] { return Diagnose(client_); }));
    WithId(Add("move", "Save a job, and go on away from a slow node",
               {"job-3f2a91c4", "job-3f2a91c4 --from node-7"},
               [this] { return Move(client_, node_); }))
        .add_option("--from", node_, "Default: what `diagnose` blames")
        ->type_name("NODE");
    CLI::App& trace = WithCoordinator(WithBareId(
        Add("trace", "Record a few steps of every rank, for Perfetto",
            {"job-3f2a91c4 --steps 5"},
            [this] { return Trace(client_, trace_); })));
    trace.add_option("--steps", trace_.steps)
        ->check(Between(1, 100))
        ->capture_default_str();
    trace
        .add_option("-o,--output", trace_.output,
                    "`-` for standard output; default: ID.trace.json")
        ->type_name("FILE");
  }

  CLI::App app_{
      "Lockstep trains and fine-tunes language models, data-parallel.",
      "lockstep"};
  std::string group_;
  std::map<const CLI::App*, std::function<absl::Status()>> actions_;
  JobArguments job_;
  ClientArguments client_;
  CoordinatorArguments coordinator_;
  AgentArguments agent_;
  SubmitArguments submit_;
  DownloadArguments download_;
  ListArguments list_;
  StepArguments step_;
  MonitorArguments monitor_;
  PlanArguments plan_;
  TraceArguments trace_;
  std::string node_;
  CredentialsArguments credentials_;
  std::vector<std::string> axes_;
  std::vector<std::string> runs_;
  std::vector<std::string> ids_;
  std::string export_to_;
  ModelArguments model_;
  SampleArguments sample_;
  TokenizeArguments tokenize_;
  EvalArguments eval_;
  DoctorArguments doctor_;
  std::string shell_;
  std::string only_;
  int examples_ = 3;
  bool follow_ = false;
  bool all_ = false;
  bool undo_ = false;
};

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  lockstep::EnableBuckets();
  return lockstep::cli::CommandLine().Execute(argc, argv);
}
