// The cluster in a few lines: its problems, and a tile for each figure.

const REMARKS_OF_A_KIND = 3;

function remarks(items, kind, asOf) {
  const kinds = new Map();
  for (const item of items) kinds.set(item.code, [...(kinds.get(item.code) ?? []), item]);
  return [...kinds.values()].flatMap((alike) => {
    const rest = alike.slice(REMARKS_OF_A_KIND);
    const nodes = [...new Set(rest.map((item) => item.node).filter(Boolean))];
    const links = nodes.slice(0, 12).map((name) => [" ", nodeLink(name)]);
    const lines = alike.slice(0, REMARKS_OF_A_KIND).map((item) => el(kind, withAge(item, asOf)));
    const more = el(kind, `${rest.length} more like that.`, links, nodes.length > 12 && " …");
    return rest.length ? [...lines, more] : lines;
  });
}

function problemsView(status) {
  const { staleSince } = watchStatus();
  const lines = [...remarks(status.problems, "li", staleSince), ...remarks(status.warnings, "li.note", staleSince)];
  return lines.length > 0 && el("ul", { id: "problems", "aria-label": "Problems" }, lines);
}

const raysOf = (status) => status.ray_clusters ?? [];
const tile = (name, value, note, bad) => el("div.card", { "data-tile": name },
  el("dt.small.dim", name), el(`dd.figure.${bad ? "bad" : ""}`, value), el("dd.small.dim", note));

function gpuTile(status) {
  const gpus = present(status).flatMap((node) => node.gpus.map((gpu) => gpuState(node, gpu)));
  const free = clusterAsOf() === null ? gpus.filter((gpu) => gpu === "free").length : "?";
  const { free: _, ...others } = GPU_STATES;
  return gpus.length > 0 && tile("GPUs", `${free} of ${figure(gpus.length)} free`, tally(gpus, others));
}

function jobTile({ jobs, work_known: known }) {
  if (!known) return tile("Jobs", "unknown", "no voter answers", true);
  const counts = (states) =>
    states.filter((state) => jobs[state]).map((state) => `${figure(jobs[state])} ${state}`).join(", ");
  const others = ["unknown", "starting", "stopping", "pending"];
  if (clusterAsOf() === null) return tile("Jobs", `${figure(jobs.running)} running`, counts(others) || "none waiting");
  return tile("Jobs", "unknown", `last known: ${counts(["running", ...others]) || "none"}`, true);
}

function summaryView(status) {
  const { head, standbys } = status;
  const nodes = present(status);
  const states = nodes.map(hostState);
  const up = states.filter((state) => ["alive", "draining"].includes(state)).length;
  const waiting = standbys.length > 2 ? count(standbys.length, "host") : standbys.join(", ");
  const voters = count(nodes.filter((node) => node.voter).length, "voter");
  return el("dl", { id: "summary" },
    gpuTile(status),
    jobTile(status),
    tile("Hosts", `${up} of ${nodes.length} up`,
      tally(states, { failed: "failed", silent: "silent", suspect: "suspect", draining: "draining" }),
      up < nodes.length),
    tile("Head", head?.name ?? "none", head && `epoch ${head.epoch}; ${waiting || "nobody"} standing by`, !head),
    tile("Quorum", status.quorum ? "yes" : "lost",
      status.quorum ? `${voters}; can bear ${count(status.bearable_failures, "failure")}` : voters,
      !status.quorum),
    raysOf(status).map((ray) =>
      tile(`Ray: ${ray.name}`, `${ray.workers.ready} of ${count(ray.workers.wanted, "worker")}`,
        (ray.owner ? `${ray.owner}'s; ` : "") +
          (ray.head ? `head on ${ray.head}; dashboard at ${ray.dashboard}` : "no head"),
        !ray.ready)),
    (status.pools ?? []).map((pool) =>
      tile(`Pool: ${pool.name}`, `${pool.ready} of ${pool.wanted} ready`,
        tally(pool.hosts.map((host) => host.state), { starting: "starting", stopping: "stopping", off: "off" }),
        ["failing", "short"].includes(pool.reason?.code))));
}
