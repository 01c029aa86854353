// A stacked chart of the GPUs that owners held.

const HOUR_MS = 3600 * 1000;

// `layers` are from the bottom up, each with a `name`, a `colour` class and a value for each step.
function chart(series, layers, note) {
  const steps = layers[0].values.length;
  const [start, stepMs] = [timeOf(series.start), series.step_seconds * 1000];
  let level = Array(steps).fill(0);
  const tops = layers.map((layer) => (level = level.map((below, at) => below + layer.values[at])));
  const most = Math.ceil(Math.max(series.gpus, ...level, 1));
  const outline = (top) =>
    `M0 ${most}${top.map((value, at) => `V${(most - value).toFixed(2)}H${at + 1}`).join("")}V${most}Z`;
  const reading = (at) => [
    `${moment(start + at * stepMs, "short")}: ${level[at].toFixed(1)} GPUs`,
    ...layers.filter((layer) => layer.values[at]).map((layer) => `${layer.name} ${layer.values[at].toFixed(1)}`).reverse(),
  ].join("\n");
  const label = `GPUs held by owner: at most ${Math.max(...level).toFixed(1)} of ${series.gpus}`;
  return el("figure.card.chart",
    el("div.scale.small.dim", [most, most / 2, 0].map((value) => el("span", figure(value)))),
    el("svg", { viewBox: `0 0 ${steps} ${most}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      layers.map((layer, at) => el(`path.${layer.colour}`, { d: outline(tops[at]), "data-key": layer.name })).reverse(),
      level.map((_, at) => el("rect", { x: at, width: 1, height: most }, el("title", reading(at))))),
    el("div.ticks.small.dim", ticks(start, steps * stepMs)),
    el("figcaption.legend", layers.map((layer) => el("span", el(`i.swatch.${layer.colour}`), layer.name)),
      note && el("i", `(${note})`)));
}

// At each local midnight, and over a short time at every sixth hour too.
function ticks(start, length) {
  const byDay = length > 48 * HOUR_MS;
  const [labels, date] = [[], new Date(start)];
  for (date.setHours(0, 0, 0, 0); date < start + length; date.setHours(date.getHours() + (byDay ? 24 : 6))) {
    const share = (date - start) / length;
    const text = byDay ? date.toLocaleDateString([], { weekday: "short" })
      : date.toLocaleTimeString([], { hourCycle: "h23", timeStyle: "short" });
    if (share >= 0 && share < 0.93) labels.push(el("span", { style: `left: ${(100 * share).toFixed(2)}%` }, text));
  }
  return labels;
}
