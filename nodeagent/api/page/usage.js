// Who used the GPUs, over the last day and the last week.

const PERIODS = { "1d": "Last day", "7d": "Last week" };
const COLOURS = 10;

const watchSeries = (since) => watch(["usage", "series"], { since }, since === "1d" ? 60000 : 300000);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

// The largest users of either period, in an order that seldom changes, so that each keeps one colour everywhere.
function colouredOwners() {
  const means = Object.keys(PERIODS).flatMap((since) => Object.entries(watchSeries(since).data?.owners ?? {}))
    .map(([owner, values]) => [owner, sum(values) / values.length]).sort((a, b) => b[1] - a[1]);
  return [...new Set(means.map(([owner]) => owner))].slice(0, COLOURS).sort();
}

const colourOf = (owner, coloured) => (coloured.includes(owner) ? `owner-${coloured.indexOf(owner)}` : "others");

function usageChart(since) {
  const coloured = colouredOwners();
  return fed(watchSeries(since), (series) => {
    const owners = Object.entries(series.owners).filter(([, values]) => values.some(Boolean));
    const layers = owners.filter(([name]) => coloured.includes(name))
      .sort(([a], [b]) => coloured.indexOf(a) - coloured.indexOf(b))
      .map(([name, values]) => ({ name, values, colour: colourOf(name, coloured) }));
    const rest = owners.filter(([name]) => !coloured.includes(name)).map(([, values]) => values);
    if (rest.length) {
      const values = rest[0].map((_, at) => sum(rest.map((each) => each[at])));
      layers.push({ name: count(rest.length, "other"), values, colour: "others" });
    }
    const counted = timeOf(series.counted_since);
    return layers.length > 0 && chart(series, layers, counted > timeOf(series.start) && `counted since ${moment(counted, "short")}`);
  }, "No GPU was held in this time.");
}

function usageTable(rows) {
  const [coloured, all] = [colouredOwners(), sum(rows.map((row) => row.gpu_hours))];
  const hours = (value) => value?.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 }) ?? "?";
  return table([
    ["Owner", "name", ({ owner }) =>
      el("div", el(`i.swatch.${colourOf(owner, coloured)}`), link({ view: "jobs", owner }, owner))],
    ["GPU-hours", "number", (row) => hours(row.gpu_hours)],
    ["Share", "number", (row) => all > 0 && `${Math.round((100 * row.gpu_hours) / all)}%`],
    ["Held but idle", "number", (row) => hours(row.idle_gpu_hours)],
    ["Lost to faults", "number", (row) => hours(row.lost_gpu_hours)],
  ], rows.toSorted((a, b) => b.gpu_hours - a.gpu_hours), (row) => ({ "data-key": row.owner }));
}

const usageView = () => el("div.halves", Object.entries(PERIODS).map(([since, title]) =>
  section(`usage-${since}`, title, "GPUs held, by owner",
    el("div.stack", usageChart(since), fed(watch(["usage"], { since }, 60000), usageTable, "No GPU-hours.")))));
