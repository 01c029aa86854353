// A job's tasks as a grid. Beyond a thousand they come in blocks, of which one is open.
// `runs` are [first index, last index, state], in order. Indexes may have gaps between them.

const BLOCK_TASKS = 1000;
const NUMBERED_UP_TO = 100;
const FAILED_LISTED = 30;

const sizeOf = ([first, last]) => last - first + 1;

function blocksOf(runs) {
  const blocks = [];
  let room = 0;
  for (let [first, last, state] of runs) {
    while (first <= last) {
      if (room === 0) blocks.push([]);
      room ||= BLOCK_TASKS;
      const size = Math.min(room, last - first + 1);
      blocks.at(-1).push([first, first + size - 1, state]);
      [first, room] = [first + size, room - size];
    }
  }
  return blocks;
}

const tasksIn = (runs) =>
  runs.flatMap((run) => Array.from({ length: sizeOf(run) }, (_, at) => [run[0] + at, run[2]]));
const drawnState = (state, asOf) => (asOf !== null && !FINAL.includes(state) ? "unknown" : state);

// A gang's tasks share their attempts, so a step from one to another stays in the same.
const taskPlace = (job, task, attempt = job.story?.gang && address.attempt) => place({ job: job.id, task, attempt });

// Only one cell of a grid takes the Tab key, and the arrow keys go on from there.
function cells(kind, label, items) {
  const focused = document.activeElement.closest(`.cells.${kind.split(".")[0]}`) && document.activeElement.dataset.key;
  const entry = items.find((item) => item.dataset.key === focused) ??
    items.find((item) => item.hasAttribute("aria-current")) ?? items[0];
  for (const item of items) item.tabIndex = item === entry ? 0 : -1;
  return el(`div.cells.${kind}`, { role: "group", "aria-label": label }, items);
}

function blockCell(job, block, isOpen, asOf) {
  const sizes = {};
  for (const run of block) sizes[drawnState(run[2], asOf)] = (sizes[drawnState(run[2], asOf)] ?? 0) + sizeOf(run);
  const [first, last] = [block[0][0], block.at(-1)[1]];
  const states = Object.keys(MARKS).filter((state) => sizes[state]).reverse();
  const title = `Tasks ${first} to ${last}: ${states.map((state) => `${sizes[state]} ${state}`).join(", ")}`;
  const href = place({ ...address, from: first });
  return el("a.block", { href, title, "aria-label": title, "data-key": first, "aria-current": isOpen && "true" },
    states.map((state) => el(`i.is-${state}`, { style: `flex-grow: ${sizes[state]}` })),
    sizes.failed && el("b", MARKS.failed));
}

function taskCell(job, [index, known], chosen, asOf, numbered, bystanders) {
  const state = drawnState(known, asOf);
  const title = `Task ${index}: ${state === known ? "" : "was "}${known}`;
  return el(`a.cell.is-${state}.${bystanders.has(index) ? "bystander" : ""}`,
    { href: taskPlace(job, index), title, "aria-label": title, "data-key": index, "aria-current": index === chosen && "true" },
    numbered && index, state !== "pending" && el("i", MARKS[state]));
}

// A window of them that holds the chosen task, so that the last link always leads further on.
function failedList(job, runs, chosen, bystanders) {
  const failed = tasksIn(runs.filter((run) => run[2] === "failed")).map(([index]) => index)
    .filter((index) => !bystanders.has(index));
  const from = Math.max(Math.min(failed.findLastIndex((index) => index <= chosen) - 2, failed.length - FAILED_LISTED), 0);
  const links = failed.slice(from, from + FAILED_LISTED).map((index) =>
    el("a.chip", { href: taskPlace(job, index), "data-key": index, "aria-current": index === chosen && "true" }, index));
  return failed.length > 0 && el("p.choices", { id: "failed" }, el("b.bad", `${MARKS.failed} Failed:`),
    from > 0 && el("span.dim", `${figure(from)} before`), links,
    from + links.length < failed.length && el("span.dim", `${figure(failed.length - from - links.length)} more`));
}

function taskGrid(job, runs, chosen, asOf) {
  const blocks = blocksOf(runs);
  const open = blocks.findLast((block) => block[0][0] <= (numberIn(address.from) ?? chosen)) ?? blocks[0];
  if (!open) return null;
  const tasks = tasksIn(open);
  const numbered = blocks.length === 1 && tasks.length <= NUMBERED_UP_TO;
  const seen = new Set(runs.map((run) => drawnState(run[2], asOf)));
  const bystanders = new Set(job.tasks.filter(isBystander).map((task) => task.rank));
  return el("div.card.grid",
    failedList(job, runs, chosen, bystanders),
    blocks.length > 1 && [
      cells("blocks", "Blocks of tasks", blocks.map((block) => blockCell(job, block, block === open, asOf))),
      el("p.small.dim", { id: "open-block" }, `Each block is ${figure(BLOCK_TASKS)} tasks. These are ${tasks[0][0]} to ${tasks.at(-1)[0]}:`),
    ],
    cells(`tasks.${numbered ? "numbered" : ""}`, "Tasks", tasks.map((task) => taskCell(job, task, chosen, asOf, numbered, bystanders))),
    el("p.legend", { id: "grid-legend" }, Object.keys(MARKS).filter((state) => seen.has(state))
      .map((state) => el("span", el(`span.cell.is-${state}`, state !== "pending" && el("i", MARKS[state])), state))));
}

function moveInGrid(event) {
  const cell = event.target.closest(".cells > a");
  if (!cell || event.altKey || event.ctrlKey || event.metaKey) return;
  const all = [...cell.parentNode.children];
  const row = getComputedStyle(cell.parentNode).gridTemplateColumns.split(" ").length;
  const at = all.indexOf(cell);
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - row, ArrowDown: at + row, Home: 0, End: all.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  all[to]?.focus();
  redraw();
}
