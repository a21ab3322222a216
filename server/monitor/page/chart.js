// Curves by step, of one run or several.
"use strict";

// Round values that cover [low, high].
function ticksBetween(low, high, { most = 4, leastGap = 0 } = {}) {
  const span = high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1;
  const rough = Math.max(span / most, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.999 * rough);
  const first = Math.floor(low / gap);
  const count = Math.max(2, Math.ceil(high / gap) - first + 1);
  return Array.from({ length: count }, (_, i) => (first + i) * gap);
}

// At most `count` runs of neighbouring steps. Each keeps its extremes, so no spike is lost.
function summarize(steps, key, count) {
  const size = Math.ceil(steps.length / count);
  const runs = [];
  for (let i = 0; i < steps.length; i += size) {
    const run = steps.slice(i, i + size);
    const values = run.map((step) => step[key]);
    runs.push({
      step: (run[0].step + run.at(-1).step) / 2,
      mean: sum(values) / run.length,
      low: Math.min(...values),
      high: Math.max(...values),
    });
  }
  return runs;
}

const legendItem = (classes, text) => html("li", "", html("i", classes), text);

class Chart {
  // `dots` names a second series, which only some steps have.
  constructor(id, { key, format, dots, fromZero }) {
    Object.assign(this, { id, key, format, dots, fromZero, runs: [], pointer: null });
    const point = (x) => {
      this.pointer = x;
      this.readOut();
    };
    byId(id).onpointermove = (event) => point(event.clientX - byId(id).getBoundingClientRect().x);
    byId(id).onpointerleave = () => point(null);
    new ResizeObserver(() => this.draw(...this.runs)).observe(byId(id).parentNode);
  }

  // Each run is a list of steps, and takes the colour of its place.
  draw(...runs) {
    this.runs = runs.map((steps) => steps.filter((step) => Number.isFinite(step[this.key])));
    const drawn = this.runs.filter((steps) => steps.length > 0);
    const { width, height } = byId(this.id).getBoundingClientRect();
    if (drawn.length === 0 || width < 100) {
      show(this.id, svg("text", { x: "50%", y: "50%", "text-anchor": "middle" }, "No steps yet"));
      show(`${this.id}-readout`);
      this.x = null;
      return;
    }
    const [left, right, top, bottom] = [48, width - 16, 8, height - 20];
    const curves = this.runs.map((steps) => ({
      line: summarize(steps, this.key, (right - left) / 3),
      dots: summarize(steps.filter((step) => Number.isFinite(step[this.dots])), this.dots, (right - left) / 8),
    }));
    const extremes = curves.flatMap(({ line, dots }) => [...line, ...dots]).flatMap((part) => [part.low, part.high]);
    const levels = ticksBetween(this.fromZero ? 0 : Math.min(...extremes), Math.max(...extremes));
    const first = Math.min(...drawn.map((steps) => steps[0].step));
    const last = Math.max(...drawn.map((steps) => steps.at(-1).step));
    const x = (step) => left + ((right - left) * (step - first)) / (last - first || 1);
    const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
    const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
    const curve = ({ line, dots }, place) => {
      const points = (key) => line.map((part) => `${x(part.step).toFixed(1)},${y(part[key]).toFixed(1)}`);
      return svg("g", { class: `run-${place}` },
        svg("polygon", { class: "spread", points: [...points("high"), ...points("low").reverse()].join(" ") }),
        // The first point twice, so that a lone step shows as a dot.
        svg("polyline", { class: "curve", points: [...points("mean").slice(0, 1), ...points("mean")].join(" ") }),
        ...dots.map((dot) =>
          svg("circle", { class: "validation", cx: x(dot.step), cy: y(dot.mean), r: 3.5 },
            svg("title", {}, `Validation: ${this.format(dot.mean)}`))));
    };
    this.x = x;
    this.cursor = svg("line", { class: "cursor", y1: top, y2: bottom });
    byId(this.id).replaceChildren(
      ...levels.flatMap((level) => [
        svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
        label(small(level, 4), left - 6, y(level) + 4, "end"),
      ]),
      ...ticksBetween(first, last, { most: width / 60, leastGap: 1 })
        .filter((step) => step >= first && step <= last)
        .map((step) => label(compact(step, 7), x(step), height - 4, "middle")),
      ...curves.map(curve),
      this.cursor,
    );
    this.readOut();
  }

  // Each run's step under the pointer, or else its last.
  readOut() {
    if (!this.x) return;
    const pointed = (steps) => this.pointer !== null && steps.find((step) => this.x(step.step) >= this.pointer);
    const shown = this.runs.map((steps) => pointed(steps) || steps.at(-1));
    const furthest = Math.max(...shown.map((step) => step?.step ?? 0));
    const x = this.x(furthest);
    fill(this.cursor, { x1: x, x2: x, visibility: this.runs.some(pointed) ? "visible" : "hidden" }, []);
    if (shown.length === 1) return show(`${this.id}-readout`, `${this.format(shown[0][this.key])} at step ${whole(furthest)}`);
    show(`${this.id}-readout`, ...shown.map((step, place) =>
      step && fill(html("span", `run-${place}`, this.format(step[this.key])), { title: `Step ${step.step}` }, [])));
  }
}
