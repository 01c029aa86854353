// Lists of jobs.

const HARMLESS = ["not_ready", "results_left_behind"];
const TROUBLE = /^(stalled|host_silent|gpu_(error|lost|reset|memory|ecc|sram)|fabric_|infiniband_|nvswitch_)/;

const watchJobs = (query, everyMs) => watch(["jobs"], { ...query, tasks: 0 }, everyMs);
const rowOfJob = (job) => ({ "data-key": job.id });

// Unless all of a job's tasks run, its reason may be only that others wait or have ended.
const isInTrouble = (job) => job.state === "running" && job.reason !== null &&
  (job.counts.running === job.task_count ? !HARMLESS.includes(job.reason.code) : TROUBLE.test(job.reason.code));

const jobTags = (job) => ["held", "preemptible", "service"].filter((tag) => job[tag])
  .map((tag) => [" ", el(`span.badge.${tag}`, tag)]);

// A name is wrapped and never cut.
const jobName = (job) => el("div", { title: job.id }, jobLink(job.id, job.name ?? job.id), jobTags(job));

function jobTime(job, asOf) {
  const silentSince = job.state === "unknown" ? timeOf(job.reason?.since) : null;
  const end = timeOf(job.ended_at) ?? earliest(asOf, silentSince);
  return end === 0 ? "?" : span(timeOf(job.started_at ?? job.submitted_at), end);
}

function taskCounts(job, asOf) {
  const was = (state) => (asOf !== null && !FINAL.includes(state) ? "were " : "");
  return joined(["failed", "unknown", "succeeded", "running", "starting", "stopping", "pending", "cancelled"]
    .filter((state) => job.counts[state])
    .map((state) => el(tone(state) === "bad" ? "b.state.bad" : "span.state", `${figure(job.counts[state])} ${was(state)}${state}`)));
}

function jobRemark(job, asOf) {
  const isPlain = job.reason === null || (job.state === "succeeded" && job.reason.code === "exited");
  const reason = !isPlain && el(`div.${isInTrouble(job) ? "bad" : ""}`, job.reason.message);
  if (!job.array) return reason || oneLine(commandOf(job));
  return [el("div", taskCounts(job, asOf)), (job.state !== "running" || isInTrouble(job)) && reason];
}

function jobPlace(job) {
  const nodes = job.nodes ?? [...new Set(job.tasks.map((task) => task.node).filter(Boolean))];
  return nodes.length > 2 ? count(job.node_count ?? nodes.length, "host") : nodes.join(", ");
}

const jobTable = (jobs, feed, dated = false) => table([
  ["Job", "name", jobName],
  ["Owner", "", (job) => job.owner],
  ["State", "", (job) => stateLabel(job.state, asOfJob(job, feed))],
  ["Where", "minor.where", (job) => el("span", jobPlace(job))],
  ["GPUs", "number", (job) => job.gpus || ""],
  ...(dated ? [["Submitted", "minor.number", (job) => moment(timeOf(job.submitted_at), "short")]] : []),
  ["Time", "number.time", (job) => jobTime(job, asOfJob(job, feed))],
  ["Reason or command", "rest", (job) => jobRemark(job, asOfJob(job, feed))],
], jobs, rowOfJob);
