// The first view, which is made to be left on a wall.

const ON_HOSTS = "unknown,stopping,starting,running";
const SHOWN = { running: 12, queued: 6, ended: 5 };

const watchRunning = (limit, everyMs) => watchJobs({ state: ON_HOSTS, order: "newest", limit }, everyMs);
const byLatestEnd = (a, b) => timeOf(b.ended_at) - timeOf(a.ended_at);

function overview(status) {
  const running = watchRunning(SHOWN.running, 2000);
  const queue = watchJobs({ order: "queue", limit: SHOWN.queued }, 5000);
  const ended = watchJobs({ state: FINAL.join(), finished: SHOWN.ended }, 5000);
  const nodes = present(status);
  const hosts = hostsView(status, nodes);
  const wide = nodes.length >= DENSE_FROM;
  const live = clusterAsOf() === null;
  return [
    problemsView(status),
    summaryView(status),
    wide && hosts,
    el("div.columns",
      el("div.stack",
        !wide && hosts,
        section("running", "Jobs on hosts", running.next && link({ view: "jobs", state: ON_HOSTS }, "All of them"),
          fed(running, (jobs) => jobTable(jobs, running), live ? "Nothing is running." : "Nothing was running.")),
        section("queue", "Next in the queue", link({ view: "queue" }, "The whole queue"),
          fed(queue, (jobs) => queueTable(jobs, queue), emptyQueue())),
        section("ended", "Finished", link({ view: "jobs" }, "All jobs"),
          fed(ended, (jobs) => jobTable(jobs.toSorted(byLatestEnd), ended), "No job has finished."))),
      el("div.stack",
        section("day", "GPUs held, last day", link({ view: "usage" }, "Usage"), usageChart("1d")),
        section("events", "Events", "", fed(watchEvents(), eventList, "None.")))),
  ];
}
