// A task's attempts, each with a link to its log.

const ATTEMPT_CHOICES = 5;

const attemptsOf = (job, task) =>
  job.story?.tasks.find((each) => each.rank === null || each.rank === task.rank)?.attempts ?? [];

function attemptsView(job, task, chosen, asOf) {
  const ending = (attempt) => {
    if (!attempt.over) return stateLabel(task.state, asOf);
    if (attempt.end === null) return stateLabel("succeeded");
    return [attempt.task !== null && `task ${attempt.task}: `, attempt.end.message];
  };
  // While nothing is heard of an attempt, its time stands at the last moment that it was.
  const until = earliest(asOf, task.state === "unknown" ? timeOf(task.reason?.since) : null) ?? Infinity;
  const ran = (attempt) =>
    duration(Math.min(attempt.ran_seconds, attempt.over ? Infinity : (until - timeOf(attempt.started_at)) / 1000));
  const attempts = table([
    ["Log", "", ({ number, task: culprit }) => el("a", { href: taskPlace(job, culprit ?? task.rank, number) }, `attempt ${number}`)],
    ["Started", "number", (attempt) => moment(timeOf(attempt.started_at))],
    ["Ran", "number.time", ran],
    ["End", "rest", ending],
  ], attemptsOf(job, task).toReversed(), ({ number }) => ({ "data-key": number, "aria-current": number === chosen && "true" }));
  const whose = job.story?.gang ? "of the gang" : job.task_count > 1 && `of task ${task.rank}`;
  return attempts && section("attempts", "Attempts", whose, attempts);
}

// The latest few, for beside the log.
const attemptChoices = (job, task, chosen) => el("span.choices", { id: "attempt-choices" },
  task.attempt > chosen ? el("b.busy", "A later attempt has started:") : "Attempts:",
  Array.from({ length: Math.min(task.attempt, ATTEMPT_CHOICES) }, (_, back) => task.attempt - back).reverse()
    .map((number) => el("a.chip",
      { href: taskPlace(job, task.rank, number), "data-key": number, "aria-current": number === chosen && "true" }, number)));
