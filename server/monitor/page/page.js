// The coordinator's read-only page.
"use strict";

const REFRESH_MILLISECONDS = 2000;
const MAX_STEPS_KEPT = 100000;
const MAX_RANKS_SHOWN = 32;
const MAX_NODES_SHOWN = 500;
const MAX_LOG_LINES = 200;
// There are so many colours.
const MAX_RUNS_COMPARED = 8;
const PHASES = {
  data_wait: "Data wait",
  forward: "Forward",
  backward: "Backward",
  exposed_communication: "Exposed communication",
  optimizer: "Optimizer",
  checkpoint: "Checkpoint",
  validation: "Validation",
  idle: "Idle",
};

const charts = [
  new Chart("loss", { key: "loss", format: lossText, dots: "validation_loss" }),
  new Chart("throughput", { key: "tokens_per_second", format: compact, fromZero: true }),
  new Chart("rate", { key: "learning_rate", format: small, fromZero: true }),
  new Chart("norm", { key: "grad_norm", format: small, fromZero: true }),
];
// Only some objectives and models have these.
const figureCharts = [
  ["reward_accuracy", "Reward accuracy", percent],
  ["reward_margin", "Reward margin", digits],
  ["chosen_logprob", "Log-probability of chosen answers", digits],
  ["rejected_logprob", "Log-probability of rejected answers", digits],
  ["cross_entropy", "Cross-entropy", lossText],
  ["teacher_divergence", "Divergence from the teacher", lossText],
  ["clipped_fraction", "Clipped tokens", percent],
  ["sampler_kl", "Distance from the sampler", small],
  ["router_balance_loss", "Router balance loss", digits],
  ["expert_load_max", "Busiest expert over the mean", digits],
  ["effective_experts_min", "Fewest experts in use", digits],
].map(([key, title, format]) => {
  byId("figure-charts").append(html("section", "card",
    html("h2", "", `${title} `, fill(html("output"), { id: `${key}-readout` }, [])),
    svg("svg", { id: key, role: "img", "aria-label": `${title} by step` })));
  return new Chart(key, { key, format, dots: `validation_${key}` });
});
const validationChart = new Chart("validation", { key: "validation_loss", format: lossText, dots: "validation_loss" });

// ---- The cluster

const URGENCY = { RUNNING: 0, STOPPING: 0, QUEUED: 1, PAUSED: 2 };

// Running jobs first, and otherwise the newest.
function inOrder(jobs) {
  const urgency = (job) => URGENCY[job.state] ?? 3;
  return [...jobs].sort(
    (a, b) => urgency(a) - urgency(b) || Date.parse(b.create_time) - Date.parse(a.create_time));
}

function jobItem(job, chosen) {
  const isChosen = chosen.includes(job.id);
  const link = html("a", "card",
    titleRow(job.name, job.state),
    html("div", "row quiet small",
      html("span", "", [job.id, job.owner].filter(Boolean).join(" · ")),
      job.total_steps > 0 && html("span", "", stepText(job))),
    job.state === "RUNNING" && meter(job.step / job.total_steps));
  const toggled = isChosen ? chosen.filter((id) => id !== job.id) : [...chosen, job.id];
  const title = isChosen ? "Leave out of the comparison" : "Compare with this job";
  const toggle = toggled.length > 0 && toggled.length <= MAX_RUNS_COMPARED &&
    fill(html("a", "toggle", isChosen ? "−" : "+"), { href: `#${toggled.join(",")}`, title, "aria-label": title }, []);
  return html("li", "", fill(link, { href: `#${job.id}`, "aria-current": isChosen }, []), toggle);
}

function showJobs({ jobs, total }, chosen) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = jobs.filter((job) => `${job.name} ${job.id} ${job.state} ${job.owner}`.toLowerCase().includes(wanted));
  const footer = [
    matches.length === 0 && (wanted ? "None matches." : "None."),
    total > jobs.length && `${whole(total - jobs.length)} more are in \`lockstep jobs\`.`,
  ];
  show("jobs", ...matches.map((job) => jobItem(job, chosen)),
    ...footer.map((text) => note(text, "li")));
}

// Its GPUs if it has any, and otherwise its CPU slots.
function devicesOf(node) {
  const gpus = node.gpus.length > 0;
  const count = gpus ? node.gpus.length : node.cpu_slots;
  const free = gpus ? node.free_gpus : node.free_cpu_slots;
  return { count, free, noun: gpus ? "GPU" : "CPU slot" };
}

function nodeItem(node) {
  const { count, free, noun } = devicesOf(node);
  const ready = node.state === "READY";
  return html("li", "card",
    titleRow(node.name, node.state),
    note(ready ? `${count - free} of ${plural(count, noun)} busy` : plural(count, noun)),
    note([...new Set(node.gpus.map((gpu) => gpu.model))].join(", ")),
    note(node.message),
    note(node.gpus.length > 0 && node.gpu_problem),
    ready && meter(1 - free / count));
}

function showNodes(nodes) {
  const troubledFirst = [...nodes].sort((a, b) => (a.state === "READY") - (b.state === "READY"));
  const more = nodes.length - MAX_NODES_SHOWN;
  show("nodes", ...troubledFirst.slice(0, MAX_NODES_SHOWN).map(nodeItem),
    more > 0 && note(`${whole(more)} more are in \`lockstep nodes\`.`, "li"),
    nodes.length === 0 && note("None. Start `lockstep agent`.", "li"));
}

function showSummary({ jobs, total }, nodes) {
  const running = jobs.filter((job) => job.state === "RUNNING").length;
  const ready = nodes.filter((node) => node.state === "READY").length;
  show("summary", `${running} of ${plural(total, "job")} running · ${ready} of ${plural(nodes.length, "node")} ready`);
}

// ---- One job

function showHeadline(job, speed) {
  const { model, training, output_dir } = job.spec;
  const facts = [
    job.id,
    job.owner,
    model.hub || model.preset || model.path,
    training.precision.replace("PRECISION_", ""),
    job.workers.length > 0 && plural(job.workers.length, "worker"),
    job.restarts > 0 && plural(job.restarts, "restart"),
  ];
  const left = job.state === "RUNNING" && speed.step_seconds * (job.total_steps - job.step);
  const progress = [
    job.total_steps > 0 && `Step ${stepText(job)}`,
    left >= 1 && `about ${duration(left)} left`,
    job.checkpoint_step > 0 && `saved at ${whole(job.checkpoint_step)}`,
  ];
  const line = (parts) => html("span", "", parts.filter(Boolean).join(" · "));
  show("headline",
    html("div", "row",
      html("h2", "", html("span", "", job.name), stateLabel(job.state)),
      fill(html("span", "quiet small clipped", output_dir), { title: output_dir }, [])),
    html("div", "row quiet", line(facts), line(progress)),
    meter(job.step / job.total_steps),
    job.message && html("p", job.state === "FAILED" ? "FAILED" : "", ...prose(job.message)));
}

function showFigures(job, speed) {
  const usage = job.usage ?? {};
  const figures = [
    ["Loss", job.metrics?.loss, lossText],
    ["Validation loss", job.validation_loss, lossText],
    [`Best, at step ${whole(job.best_step)}`, job.best_validation_loss, lossText],
    ["Reward accuracy", job.metrics?.reward_accuracy, percent],
    ["Validation accuracy", job.last_validated?.validation_reward_accuracy, percent],
    ["Tokens a second", speed.tokens_per_second, compact],
    ["Step", speed.step_seconds, duration],
    ["MFU", speed.mfu, percent],
    ["Bus bandwidth", speed.bus_bytes_per_second, rate],
    ["Useful time", usage.useful_seconds / usage.running_seconds, percent],
    ["Energy a token", speed.joules_per_token, (joules) => `${digits(joules)} J`],
    ["Cost", usage.cost, (cost) => cost.toFixed(2)],
  ];
  show("figures", ...figures
    .filter(([, value]) => Number.isFinite(value))
    .map(([name, value, format]) => html("div", "card", html("dt", "", name), html("dd", "", format(value)))));
}

const secondsIn = (rank, phase) => rank[`${phase}_seconds`];
const stepSecondsOf = (rank) => sum(Object.keys(PHASES).map((phase) => secondsIn(rank, phase)));

function rankRow(rank, longest, atFault) {
  const segments = Object.entries(PHASES).map(([phase, name]) => {
    const seconds = secondsIn(rank, phase);
    return fill(withWidth(html("div", phase), seconds / longest), { title: `${name}: ${duration(seconds)}` }, []);
  });
  return html("div", `rank small${atFault ? " at-fault" : ""}`,
    html("span", "clipped", `${rank.rank} · ${rank.node}`),
    html("div", "bar", ...segments),
    html("span", "quiet", duration(stepSecondsOf(rank))));
}

function showRanks(diagnosis) {
  const all = diagnosis.performance?.ranks ?? [];
  if (all.length === 0) return show("ranks", html("p", "quiet", "No steps to show."));
  // The ranks that wait least for the others are the ones that set the pace.
  const ranks = [...all]
    .sort((a, b) => a.exposed_communication_seconds - b.exposed_communication_seconds)
    .slice(0, MAX_RANKS_SHOWN)
    .sort((a, b) => a.rank - b.rank);
  const longest = Math.max(...ranks.map(stepSecondsOf));
  const atFault = new Set(diagnosis.findings.flatMap((finding) => finding.ranks));
  const legend = Object.entries(PHASES).map(([phase, name]) => {
    const share = sum(all.map((rank) => secondsIn(rank, phase))) / sum(all.map(stepSecondsOf));
    return share >= 0.005 && legendItem(phase, `${name} ${percent(share)}`);
  });
  show("ranks", ...ranks.map((rank) => rankRow(rank, longest, atFault.has(rank.rank))),
    html("ul", "legend quiet small", ...legend),
    note(ranks.length < all.length && `The ${ranks.length} of ${all.length} ranks that wait least for the others.`));
}

function showDiagnosis({ findings, message }) {
  show("diagnosis", findings.length === 0 && html("p", "quiet", message), ...findings.map((finding) =>
    html("div", "finding",
      html("div", "", ...(finding.cause === "ROUTER_COLLAPSE" ? [] : [
        html("div", "share", `${finding.estimated ? "~" : ""}${percent(finding.lost_share)}`), note("of a step")])),
      html("div", "",
        html("strong", "", finding.title), html("p", "quiet", finding.evidence), html("p", "", ...prose(finding.advice))))));
}

function showFailures({ failures }) {
  byId("failures-card").hidden = failures.length === 0;
  show("failures", ...[...failures].reverse().map(({ attempt, step, time, message }) =>
    html("li", "", note(`Attempt ${attempt}, after step ${whole(step)} · ${new Date(time).toLocaleString()}`), message)));
}

function showSettings(settings) {
  show("settings", ...Object.entries(settings).map(([key, value]) =>
    html("tr", "", html("td", "quiet", key), html("td", "", value))));
}

function showLogs(lines, refusal) {
  const box = byId("logs");
  const follows = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  show("logs", lines.map(({ rank, text }) => `[rank ${rank}] ${text}`).join("\n") || refusal || "Nothing yet.");
  if (follows) box.scrollTop = box.scrollHeight;
}

// ---- Several jobs

// Each run has its `job`, and its `settings` by key.
function showComparison(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].sort().filter((key) =>
    key !== "name" && key !== "output_dir" && runs.some((run) => run.settings[key] !== runs[0].settings[key]));
  const known = (value, format) => (value === undefined ? "–" : format(value));
  const row = (tag, cells) => html("tr", "", ...cells.map((cell) => html(tag, "", cell)));
  const breakable = (key) => html("span", "", ...key.split(/(?<=\.)/).flatMap((part) => [part, html("wbr", "")]));
  const accuracyOf = (job) => job.last_validated?.validation_reward_accuracy;
  const hasPairs = runs.some(({ job }) => accuracyOf(job) !== undefined);
  show("comparison",
    row("th", ["Run", ...keys.map(breakable), "State", "Step", "Loss", "Best validation",
      ...(hasPairs ? ["Validation accuracy"] : [])]),
    ...runs.map(({ job, settings }, place) => row("td", [
      fill(html("a", `run-${place}`, html("i", "swatch"), job.name), { href: `#${job.id}` }, []),
      ...keys.map((key) => known(settings[key], String)),
      stateLabel(job.state),
      whole(job.step),
      known(job.metrics?.loss, lossText),
      known(job.best_validation_loss, (loss) => `${lossText(loss)} at ${whole(job.best_step)}`),
      ...(hasPairs ? [known(accuracyOf(job), percent)] : []),
    ])));
}

// ---- Fetching

async function get(path) {
  // Not a relative address, which would inherit any password in the page's own.
  const base = location.origin + location.pathname.replace(/[^/]*$/, "");
  const reply = await fetch(`${base}api/${path}`, { signal: AbortSignal.timeout(30000) });
  if (reply.ok) return reply.json();
  const { error } = await reply.json().catch(() => ({ error: `HTTP status ${reply.status}.` }));
  throw Object.assign(new Error(error), { status: reply.status });
}

let listing = { jobs: [], total: 0 };
// What has been fetched of each chosen job, by its id.
let histories = new Map();
let turn = 0;
let timer = 0;

// The jobs in the address. Without one, the first that was shown stays.
function chosenIds() {
  if (location.hash.length > 1) return [...new Set(location.hash.slice(1).split(","))].slice(0, MAX_RUNS_COMPARED);
  const shown = listing.jobs.find((job) => histories.has(job.id)) ?? listing.jobs[0];
  return shown ? [shown.id] : [];
}

function extendCurves(history, { cursor, steps }) {
  for (const step of steps) {
    // A restart takes steps again, and the later ones stand.
    while (history.steps.at(-1)?.step >= step.step) history.steps.pop();
    history.steps.push(step);
  }
  history.steps = history.steps.slice(-MAX_STEPS_KEPT);
  history.cursor = cursor;
}

function showNoJob(reason) {
  byId("job").hidden = Boolean(reason);
  byId("no-job").hidden = !reason;
  show("no-job", ...prose(reason));
  document.title = "Lockstep";
}

async function fetchRun(id, isAlone) {
  const { cursor, logCursor } = histories.get(id);
  const paths = { job: "", settings: "/settings", steps: `/steps?after_cursor=${cursor}`,
    ...(isAlone && { diagnosis: "/diagnosis", logs: `/logs?after_cursor=${logCursor}` }) };
  // Another user's logs are refused, and the rest of the job is still shown.
  const fetchPart = (part, path) => get(`jobs/${encodeURIComponent(id)}${path}`).catch((error) => {
    if (part !== "logs" || error.status !== 403) throw error;
    return { cursor: logCursor, lines: [], refusal: error.message };
  });
  return Object.fromEntries(await Promise.all(Object.entries(paths).map(
    async ([part, path]) => [part, await fetchPart(part, path)])));
}

function showJob({ job, settings, diagnosis, logs }) {
  const history = histories.get(job.id);
  history.lines = [...history.lines, ...logs.lines].slice(-MAX_LOG_LINES);
  history.logCursor = logs.cursor;
  document.title = `${job.name} · Lockstep`;
  const speed = (diagnosis.steps > 0 ? diagnosis.performance : job.metrics) ?? {};
  showHeadline(job, speed);
  showFigures(job, speed);
  showRanks(diagnosis);
  showDiagnosis(diagnosis);
  showFailures(job);
  showSettings(settings);
  showLogs(history.lines, logs.refusal);
}

async function refreshJobs(ids, isCurrent) {
  if (ids.length === 0) return showNoJob("There are no jobs yet. Queue one with `lockstep submit job.yaml`.");
  histories = new Map(ids.map((id) => [id, histories.get(id) ?? { cursor: 0, steps: [], logCursor: 0, lines: [] }]));
  const isAlone = ids.length === 1;
  const runs = await Promise.all(ids.map((id) => fetchRun(id, isAlone)));
  if (!isCurrent()) return;
  ids.forEach((id, i) => extendCurves(histories.get(id), runs[i].steps));
  showNoJob("");
  byId("job").className = isAlone ? "alone" : "compared";
  if (isAlone) showJob(runs[0]);
  else showComparison(runs);
  const curves = ids.map((id) => histories.get(id).steps);
  for (const { id, key } of figureCharts)
    byId(id).parentNode.hidden = !curves.some((steps) => key in (steps.at(-1) ?? {}));
  byId("figure-charts").hidden = figureCharts.every(({ id }) => byId(id).parentNode.hidden);
  for (const chart of [...charts, ...figureCharts, validationChart]) chart.draw(...curves);
}

// A later call takes over from one that still waits for its answers.
async function refresh() {
  const ours = ++turn;
  const isCurrent = () => ours === turn;
  clearTimeout(timer);
  let outage = "";
  try {
    const [{ jobs, total }, { nodes }] = await Promise.all([get("jobs"), get("nodes")]);
    if (!isCurrent()) return;
    listing = { jobs: inOrder(jobs), total };
    showSummary(listing, nodes);
    showJobs(listing, chosenIds());
    showNodes(nodes);
    await refreshJobs(chosenIds(), isCurrent);
  } catch (error) {
    if (!isCurrent()) return;
    if (error.status === 404) showNoJob(error.message);
    else outage = `Out of date: ${error.status ? error.message : "the coordinator does not answer."} Trying again.`;
    if (!error.status) console.warn(error);
  }
  if (!isCurrent()) return;
  byId("outage").hidden = !outage;
  show("outage", outage);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

byId("filter").oninput = () => showJobs(listing, chosenIds());
window.onhashchange = refresh;
document.onvisibilitychange = refresh;
refresh();
