// The pieces that the views are built from.

const TONES = {
  good: ["alive", "running", "succeeded", "new_head", "node_back", "stall_over", "gpu_back",
    "network_back", "rest_over"],
  busy: ["suspect", "draining", "pending", "starting", "stopping", "node_draining", "task_moved",
    "job_restarted", "resting"],
  bad: ["failed", "unknown", "silent", "node_lost", "task_lost", "no_head", "job_failed", "stalled",
    "gpu_fault", "network_fault", "launch_failed", "instance_lost"],
};
const MARKS = {
  pending: "○", starting: "◔", running: "▶", stopping: "■", unknown: "?", succeeded: "✓", failed: "✕",
  cancelled: "–",
};
const FINAL = ["succeeded", "failed", "cancelled"];
const END_KEPT = 24;

const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "dim";
const link = (to, ...content) => el("a", { href: place(to) }, content);
const jobLink = (id, text = id) => link({ job: id }, text);
const nodeLink = (name) => link({ node: name }, name);
const joined = (items, between = " · ") => items.filter(Boolean).map((item, at) => [at > 0 && between, item]);

// With `asOf`, the state is only the last that was known.
function stateLabel(state, asOf = null) {
  if (asOf !== null && !FINAL.includes(state)) return el("span.state.was", `was ${state}`);
  return el(`span.state.${tone(state)}`, el("i", { "aria-hidden": "true" }, MARKS[state]), state);
}

// One line that gives way in its middle, since long texts mostly differ at the end.
const oneLine = (text) => el("code.one-line", { title: text.slice(0, 2000) },
  text.length > END_KEPT && el("span", text.slice(0, -END_KEPT).slice(0, 300)), el("span", text.slice(-END_KEPT)));

// Each column is a heading, the classes of its cells, and a function that fills one.
function table(columns, items, attributesOf = () => ({})) {
  const row = (item) => el("tr", attributesOf(item),
    columns.map(([heading, kind, fill]) => el(`td.${kind}`, { "data-label": heading }, fill(item))));
  return items.length > 0 && el("table.card",
    el("thead", el("tr", columns.map(([heading, kind]) => el(`th.${kind}`, heading)))),
    el("tbody", items.map(row)));
}

const section = (id, title, aside, ...content) =>
  el("section", { id }, el("div.heading", el("h2", title), el("span.aside.dim", aside)), content);

// What `draw` makes of a feed's answer, or else why there is nothing to show.
function fed(feed, draw, ifEmpty) {
  if (feed.data === null) return el("p.empty", feed.error?.message ?? "Loading…");
  const content = nodesOf([draw(feed.data)]);
  return [
    feed.isFailing && clusterAsOf() === null &&
      el("p.small.busy", `${feed.error?.message ?? "The answer is late."} ${howOld(feed.staleSince)}`),
    content.length ? content : el("p.empty", ifEmpty),
  ];
}

// `feed` is one page of the list at this address.
const pager = (feed) => (address.cursor || feed.next) && el("nav.pager", { "aria-label": "Pages" },
  address.cursor && el("a", { id: "first-page", href: place({ ...address, cursor: null }) }, "‹ First page"),
  feed.next && el("a", { id: "next-page", href: place({ ...address, cursor: feed.next }) }, "Next page ›"));

// A link to the first page of this list with other `filters`.
function choice(label, filters) {
  const current = Object.entries(filters).every(([name, value]) => (address[name] ?? null) === value);
  return el("a.chip", { href: place({ ...address, cursor: null, ...filters }), "aria-current": current && "true" }, label);
}

const ownerChoices = () => el("span.choices",
  choice("Everyone's", { mine: null, owner: null }), choice("Mine", { mine: "1", owner: null }),
  address.owner && choice(`Of ${address.owner}`, { owner: address.owner }));
