// One host: its GPUs, problems and jobs.

function gpuHolder(node, gpu) {
  if (gpu.fault) return el("span.bad", gpu.fault.message);
  const holder = gpu.job ? jobLink(gpu.job) : gpu.foreign ?? gpu.drained?.message;
  if (isKnown(node)) return holder ?? GPU_STATES[gpuState(node, gpu)];
  return el("span.dim", "unknown", holder && ["; last known: ", holder]);
}

function hostView() {
  const feed = watch(["nodes", address.node], {}, 2000);
  return fed(feed, (node) => {
    const has = [
      ...["head", "voter"].filter((role) => node[role]), node.address, count(node.cpus, "CPU"),
      `${gib(node.memory_mib)} GiB`, node.docker ? "Docker" : "no working Docker",
      `head_priority ${node.head_priority}`, `nodeagent ${node.version}`, ...labelsOf(node),
    ];
    const gpus = table([
      ["GPU", "", (gpu) => [gpuCell(node, gpu), " ", gpu.index]],
      ["Model", "", (gpu) => gpu.model],
      ["UUID", "minor", (gpu) => el("code.dim", gpu.uuid)],
      ["Use", "", (gpu) => (isKnown(node) ? gpuUse(gpu) : "?")],
      ["Held by", "rest", (gpu) => gpuHolder(node, gpu)],
    ], node.gpus);
    return [
      el("div", { id: "detail" }, el("h2.title", node.name),
        el("p", el("b", hostStateLabel(node)), el("span.dim", " · ", joined(has))),
        node.problems.map((problem) => el("p.bad", withAge(problem, feed.staleSince)))),
      gpus && section("gpus", "GPUs", "", gpus),
      section("jobs", "Jobs here", "", jobTable(node.jobs, feed) || el("p.empty", isKnown(node) ? "None." : "None is known.")),
    ];
  });
}
