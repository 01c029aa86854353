// The queue in order, and the jobs that wait outside it.

const QUEUE_PAGE = 50;

function expectedStart(job, asOf) {
  const at = timeOf(job.expected_start);
  if (at === null || asOf !== null) return el("span.dim", { title: "No estimate" }, "–");
  const minutes = Math.ceil((at - now()) / 60000);
  return [minutes > 0 ? `in ${duration(60 * minutes)}` : "due", " ", el("span.dim", moment(at, "short"))];
}

// Since it last ran. A sweep that has begun has no one such moment.
function waited(job, asOf) {
  const since = timeOf(job.started_at ? job.reason?.since : job.submitted_at);
  const isKnown = !job.started_at || (job.state === "pending" && !job.array && since > timeOf(job.started_at));
  return !isKnown ? el("span.dim", { title: "It has begun to run" }, "–") : asOf === 0 ? "?" : span(since, asOf);
}

// `listed` has jobs whose names are known.
function waitsFor(job, listed = []) {
  const named = (id) => jobLink(id, listed.find((each) => each.id === id)?.name ?? id);
  const clause = (words, ids) => ids.length > 0 && [words, " ", joined(ids.map(named), ", ")];
  const isBlocked = job.state === "pending" && !job.started_at && !job.queue_position;
  const clauses = joined([
    clause("behind", job.behind),
    isBlocked && clause("after the success of", job.after), isBlocked && clause("after the end of", job.after_any),
  ]);
  return clauses.length > 0 && el("div.waits.small.dim", clauses);
}

// Without `others`, whose names it may need, it is the short form.
function queueTable(jobs, feed, others = null) {
  const asOf = (job) => asOfJob(job, feed);
  const columns = [
    ["Place", "number.place", (job) => job.queue_position && figure(job.queue_position)],
    ["Job", "name", jobName],
    ["Owner", "", (job) => job.owner],
    ["GPUs", "number", (job) => job.gpus || ""],
    ["Limit", "minor.number", (job) => job.timeout && duration(job.timeout)],
    ["Waited", "number.time", (job) => waited(job, asOf(job))],
    ["Starts", "start", (job) => expectedStart(job, asOf(job))],
    ["Waits for", "rest", (job) => [jobRemark(job, asOf(job)), others && waitsFor(job, others)]],
  ];
  const unused = jobs.some((job) => job.queue_position) ? others ? [] : ["Limit"] : ["Place", "Starts"];
  return table(columns.filter(([heading]) => !unused.includes(heading)), jobs, rowOfJob);
}

const emptyQueue = () => (clusterAsOf() === null ? "Nothing is queued." : "Nothing was queued.");

function queueView() {
  const { cursor, mine, owner } = address;
  const queue = watchJobs({ order: "queue", limit: QUEUE_PAGE, cursor, mine, owner }, 4000);
  const aside = watchJobs({ blocked: 1, order: "newest", limit: QUEUE_PAGE, mine, owner }, 5000);
  const running = watchRunning(100, 15000).data ?? [];
  const all = [...running, ...(queue.data ?? []), ...(aside.data ?? [])];
  return [
    section("queue", "Queue", ownerChoices(),
      fed(queue, (jobs) => queueTable(jobs, queue, all), emptyQueue()), pager(queue)),
    aside.data?.length > 0 && section("aside", "Held, or waiting for other jobs",
      aside.next && link({ view: "jobs", state: "pending", mine, owner }, "All that wait"),
      fed(aside, (jobs) => queueTable(jobs, aside, all))),
  ];
}
