// A card for each host, with a square for each GPU.

const DENSE_FROM = 17;
const SHORT_NAME = 12;
const GPU_STATES = {
  free: "free", held: "held", foreign: "in outside use", fault: "faulty", idle: "out of service",
  unknown: "unknown",
};

const present = (status) => status.nodes.filter((node) => node.state !== "left");
const labelsOf = (node) => Object.entries(node.labels).map(([name, value]) => `${name}=${value}`);
const isKnown = (node) => node.state !== "failed" && !node.silent_since && clusterAsOf() === null;

function hostState(node) {
  if (node.state === "failed" || node.state === "left") return node.state;
  if (node.silent_since && clusterAsOf() === null) return "silent";
  return node.draining && node.state === "alive" ? "draining" : node.state;
}

function hostStateLabel(node) {
  const [state, { staleSince }] = [hostState(node), watchStatus()];
  if (staleSince !== null) return el("span.state.was", `was ${state}`);
  return el(`span.${tone(state)}`, state, ["failed", "silent"].includes(state) && node.silent_since && ` for ${span(timeOf(node.silent_since))}`);
}

function gpuState(node, gpu) {
  if (!gpu.healthy) return "fault";
  if (!isKnown(node)) return "unknown";
  if (gpu.job) return "held";
  if (!gpu.use_known) return "unknown";
  if (gpu.foreign) return "foreign";
  return node.draining || gpu.drained ? "idle" : "free";
}

const gpuUse = (gpu) => `${gpu.use_percent ?? "?"}%, ${gib(gpu.memory_used_mib)} of ${gib(gpu.memory_mib)} GiB`;

function gpuCell(node, gpu) {
  const state = gpuState(node, gpu);
  const holder = gpu.fault?.message ?? (gpu.job ? `job ${gpu.job}` : gpu.foreign) ?? gpu.drained?.message;
  const title = state === "unknown"
    ? `${gpu.model}: unknown${holder ? `; last known: ${holder}` : ""}`
    : `${gpu.model}: ${gpuUse(gpu)}; ${holder ?? GPU_STATES[state]}`;
  return el(`i.gpu.${state}`, { title, style: state === "held" && `--use: ${gpu.use_percent ?? 0}%` });
}

// For small cards: long names lose what all of them share at either end, up to a separator.
function shortener(names) {
  if (names.every((name) => name.length <= SHORT_NAME)) return (name) => name;
  const words = names.map((name) => name.split(/(?=[-._])/));
  const most = Math.min(...words.map((each) => each.length)) - 1;
  const shared = (at) => words.every((each) => each.at(at) === words[0].at(at));
  let [first, last] = [0, 0];
  while (last < most && shared(-1 - last)) last++;
  while (first + last < most && shared(first)) first++;
  return (name) => (first ? "…" : "") + name.split(/(?=[-._])/).slice(first, -last || undefined).join("");
}

function hostCard(status, node, dense, title) {
  const state = hostState(node);
  const isHead = status.head?.name === node.name;
  const models = [...new Set(node.gpus.map((gpu) => gpu.model.replace(/^NVIDIA /, "")))];
  const badges = [
    isHead && el("span.badge.head", "head"),
    !dense && raysOf(status).some((ray) => ray.head === node.name) && el("span.badge", "Ray head"),
    !dense && status.standbys.includes(node.name) && el("span.badge", "standby"),
    node.voter && !(dense && isHead) && el("span.badge.voter", "voter"),
  ];
  const tasks = isKnown(node) ? count(node.tasks, "task") : "tasks unknown";
  const cells = node.gpus.map((gpu) => gpuCell(node, gpu));
  return el(`a.card.host.is-${state}`,
    { href: place({ node: node.name }), "data-key": node.name, title: `${node.name}: ${state}, ${tasks}` },
    el("div.top", el("b", title), dense && state !== "alive" ? el(`span.state.${tone(state)}`, state) : badges),
    el("div.gpus", cells.length ? cells : el("span.small.dim", dense ? tasks : "no GPUs")),
    !dense && el("div.small.dim", joined([hostStateLabel(node), tasks, ...models, ...labelsOf(node)])));
}

function hostsView(status, nodes) {
  const dense = nodes.length >= DENSE_FROM;
  const shorten = dense ? shortener(nodes.map((node) => node.name)) : (name) => name;
  const seen = new Set(nodes.flatMap((node) => node.gpus.map((gpu) => gpuState(node, gpu))));
  const legend = Object.entries({ ...GPU_STATES, held: "held, filled by use" })
    .filter(([state]) => seen.has(state)).map(([state, name]) => el("span", el(`i.gpu.${state}`), name));
  const sorted = nodes.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  return section("hosts", "Hosts", el("span.legend", legend),
    el(`div.cards.${dense ? "dense" : ""}`, sorted.map((node) => hostCard(status, node, dense, shorten(node.name)))));
}
