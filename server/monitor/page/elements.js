// Text and elements. Users' text goes in only as text nodes.
"use strict";

const digits = (value, count = 3) => String(Number(value.toPrecision(count)));
const whole = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const lossText = (loss) => (Number.isFinite(loss) ? loss.toFixed(4) : "not finite");
const stepText = (job) => `${whole(job.step)} of ${whole(job.total_steps)}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

function compact(value, count = 3) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: count });
}

// As compact, but 0.0003 is 3e-4.
function small(value, count = 3) {
  return value !== 0 && Math.abs(value) < 0.01 ? Number(value.toPrecision(count)).toExponential() : compact(value, count);
}

function duration(seconds) {
  if (seconds < 0.9995) return `${digits(1000 * seconds)} ms`;
  if (seconds < 100) return `${digits(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 100 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function rate(bytes) {
  return bytes < 0.9995e9 ? `${digits(bytes / 1e6)} MB/s` : `${digits(bytes / 1e9)} GB/s`;
}

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

function html(tag, classes, ...children) {
  return fill(document.createElement(tag), classes ? { class: classes } : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Leaves alone what has not changed, so that a selection or the focus survives a refresh.
function show(id, ...children) {
  const parent = byId(id);
  const wanted = html("div", "", ...children);
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function withWidth(node, share) {
  node.style.width = `${(100 * Math.min(1, share || 0)).toFixed(2)}%`;
  return node;
}

const meter = (share) => html("div", "meter", withWidth(html("div"), share));
const stateLabel = (state) => html("span", `state ${state}`, state.toLowerCase());
// Messages put commands between backticks.
const prose = (text) => text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? html("code", "", part) : part));
const note = (text, tag = "p") => text && html(tag, "quiet small", ...prose(text));

function titleRow(name, state) {
  return html("div", "row", html("strong", "", name), stateLabel(state));
}
