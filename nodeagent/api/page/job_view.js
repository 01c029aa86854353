// One job: its tasks, the chosen task's attempts, and one attempt's log. The task and the attempt
// are chosen once and written into the address, so only a person changes them.

const TASK_ROWS_UP_TO = 8;

const isBystander = (task) => task.state === "failed" && task.reason?.code === "gang_stopped";
const hasFailedItself = (task) => task.state === "failed" && !isBystander(task);

// The task of a gang that ended its latest attempt.
const culpritOf = (job) => (job.story?.gang ? job.story.tasks[0].attempts.at(-1)?.task ?? null : null);

function firstToShow(job) {
  const task = job.tasks.find(hasFailedItself) ?? job.tasks.find((each) => each.state === "running") ?? job.tasks[0];
  return culpritOf(job) ?? task?.rank ?? null;
}

function runsOf(job) {
  if (job.tasks.length === job.task_count) return { data: job.tasks.map((task) => [task.rank, task.rank, task.state]) };
  const feed = watch(["jobs", job.id, "grid"], {}, job.ended_at ? 60000 : 3000, { version: job.ended_at });
  return { data: feed.data?.runs, error: feed.error };
}

// The task, or else the words for why there is none to show.
function taskOf(job, index) {
  const found = (task) => (task ? { task } : { lack: "There is no such task." });
  const task = job.tasks.find((each) => each.rank === index);
  if (task || index === null || job.tasks.length === job.task_count) return found(task);
  const { data, error } = watch(["jobs", job.id, "tasks"], { from: index, limit: 1 }, 3000, { settled: job.ended_at !== null });
  return data ? found(data.tasks.find((each) => each.rank === index)) : { lack: error?.message ?? "Loading…" };
}

function jobHeading(job, asOf) {
  const facts = [
    `${job.service ? "service" : "job"} ${job.id}`, ["of ", link({ view: "jobs", owner: job.owner }, job.owner)],
    `submitted ${moment(timeOf(job.submitted_at))}`, job.started_at && `${job.ended_at ? "took" : "time"} ${jobTime(job, asOf)}`,
    job.gpus > 0 && count(job.gpus, "GPU"), job.timeout && `limit ${duration(job.timeout)}`,
    job.priority !== 0 && `priority ${job.priority}`, job.array && `array ${job.array.slice(0, 100)}`, job.image,
  ];
  return el("div", { id: "detail" },
    el("h2.title", job.name ?? job.id, jobTags(job)),
    el("p", el("b", stateLabel(job.state, asOf)), job.updating && ", and being updated", el("span.dim", " · ", joined(facts))),
    job.reason && el(`p.${isInTrouble(job) ? "bad" : ""}`, job.ended_at || asOf === 0 ? job.reason.message : withAge(job.reason, asOf)),
    job.update_note && el("p.dim", `${job.updating ? "This" : "The last"} update: ${job.update_note}`),
    job.queue_position && el("p", { id: "prospect" }, `Place ${figure(job.queue_position)} in the queue`,
      job.expected_start && asOf === null && ["; expected to start ", expectedStart(job, asOf)]),
    waitsFor(job),
    el("code.command.dim", { tabindex: 0 }, commandOf(job).slice(0, 10000)));
}

const taskRemark = (task) => task.reason?.message ?? (task.restarted && `restarted after: ${task.restarted.message}`);

const taskTable = (job, tasks, chosen, asOf) => table([
  ["Task", "", (task) => el("a", { href: taskPlace(job, task.rank) }, `task ${task.rank}`)],
  ["State", "", (task) => stateLabel(task.state, asOf)],
  ["Host", "where", (task) => task.node && nodeLink(task.node)],
  ["Exit", "number", (task) => task.exit_code],
  ["Reason", "rest", taskRemark],
], tasks, (task) =>
  ({ "data-key": task.rank, "aria-current": task.rank === chosen && "true", class: isBystander(task) && "bystander" }));

function tasksView(job, chosen, asOf) {
  // A copy that its service has replaced is listed, and not counted.
  if (job.task_count <= 1 && job.tasks.length <= 1) return null;
  const title = count(job.task_count, "task");
  if (job.task_count <= TASK_ROWS_UP_TO) {
    return section("tasks", title, taskCounts(job, asOf), taskTable(job, job.tasks, chosen, asOf));
  }
  const runs = runsOf(job);
  return section("tasks", title, taskCounts(job, asOf), el("div.stack",
    runs.error && el("p.small.busy", runs.error.message),
    runs.data ? taskGrid(job, runs.data, chosen, asOf) : el("p.empty", "Loading…")));
}

function jobView() {
  const asked = numberIn(address.task);
  const url = urlOf(["jobs", address.job], { story: 1, task: asked });
  const name = `job ${address.job}`;
  const feed = watchSource(name, { url, version: url, everyMs: 1500, settled: Boolean(feeds.get(name)?.data?.ended_at) });
  return fed(feed, (job) => {
    const asOf = asOfJob(job, feed);
    const chosen = asked ?? firstToShow(job);
    const { task, lack } = taskOf(job, chosen);
    const attempt = numberIn(address.attempt) ?? (task?.attempt || null);
    // A name may come to mean another job. And a gang that has yet to start may fail in any task.
    if (attempt !== null || job.id !== address.job) {
      replaceAddress({ ...address, job: job.id, task: attempt === null ? asked : chosen, attempt });
    }
    const [tasks, attempts] = [tasksView(job, chosen, asOf), task && attemptsView(job, task, attempt, asOf)];
    const hasGrid = job.task_count > TASK_ROWS_UP_TO;
    const [left, right] = [nodesOf([tasks, !hasGrid && attempts]), [
      hasGrid && task && section("task", "Chosen task", "", taskTable(job, [task], null, asOf)),
      task ? logView(job, task, attempt) : el("p.empty", lack),
      hasGrid && attempts,
    ]];
    return [
      jobHeading(job, asOf),
      el("div.job", left.length > 0 && el("div.stack", left), el("div.stack", { id: "chosen" }, right)),
    ];
  });
}
