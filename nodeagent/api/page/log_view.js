// The log on the page. Text is only ever added at its end. Its start is dropped only while the
// reader is at the end with nothing selected, so nothing moves under someone who reads or copies.

const AT_END_WITHIN_PX = 20;
const LINES_IN_A_PIECE = 200;
const LINE_IS_CUT = "[nodeagent: the start of this line is left out] ";

let log = null;
let openLine = "";
let scrolledTo = null;

// Without colours, and with only the last state of each progress bar.
const tidyLine = (line) => plain(line.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\r").findLast(Boolean) ?? "");

// A box that has only changed its size is no longer at its end, though nobody has scrolled.
function isBeingRead(box) {
  const selection = getSelection();
  const below = box.scrollHeight - box.scrollTop - box.clientHeight;
  return (below > AT_END_WITHIN_PX && box.scrollTop !== scrolledTo) ||
    (!selection.isCollapsed && selection.containsNode(box, true));
}

function logView(job, task, attempt) {
  if (attempt === null) return section("output", "Log", "", el("p.empty", `Task ${task.rank} has not started.`));
  const bytes = address.more ? LOG_BYTES.most : LOG_BYTES.first;
  const name = `log ${job.id} ${task.rank} ${attempt} ${bytes}`;
  if (!feeds.has(name)) log = new LogReader(job.id, task.rank, attempt, bytes);
  const box = part("log");
  // Someone who reads far behind a fast log holds it up, or it would fill the memory.
  log.paused = !log.anew && box !== null && isBeingRead(box) && box.textContent.length > 2 * LOG_BYTES.most;
  log.settled = attempt < task.attempt || FINAL.includes(task.state);
  log.everyMs = log.settled ? 3000 : 1000;
  const feed = watchSource(name, log);
  const culprit = attemptsOf(job, task).find((each) => each.number === attempt)?.task ?? task.rank;
  const offers = [
    culprit !== task.rank && el("a.bad", { href: taskPlace(job, culprit, attempt) }, `Task ${culprit} failed first`),
    task.attempt > 1 && attemptChoices(job, task, attempt),
  ];
  const trouble = feed.error?.message ?? log.remark;
  const more = address.more
    ? `\`nodeagentctl logs ${job.id} --task ${task.rank} --attempt ${attempt}\` has more.`
    : link({ ...address, more: 1 }, "Show more");
  return section("output", `Log of task ${task.rank}, attempt ${attempt}`, offers,
    el("pre.card", { id: "log", tabindex: 0, "aria-label": "Log", "data-fills-itself": "true" }),
    el("p.small.dim", { id: "log-note" }, joined([
      trouble && el("span.bad", trouble),
      !trouble && log.offset === 0 && (feed.data ? "No output." : "Loading…"),
      log.cut && !trouble && ["The start of the log is left out. ", more],
    ], " ")));
}

function fillLog() {
  const box = part("log");
  if (box === null) return;
  const follows = log.anew || !isBeingRead(box);
  const grows = log.anew || log.unseen !== "";
  if (grows) addToLog(box);
  if (grows && follows) trimLog(box);
  const scrolls = follows && (grows || box.scrollTop === scrolledTo);
  if (scrolls) box.scrollTop = box.scrollHeight;
  scrolledTo = scrolls ? box.scrollTop : null;
}

// The last child is the line that has not ended yet.
function addToLog(box) {
  if (log.anew) {
    box.replaceChildren(el("div"));
    openLine = "";
  }
  const lines = (openLine + log.unseen).split("\n");
  openLine = lines.pop();
  if (openLine.length > LOG_BYTES.first) openLine = LINE_IS_CUT + openLine.slice(-LOG_BYTES.first);
  for (let at = 0; at < lines.length; at += LINES_IN_A_PIECE) {
    box.lastChild.before(el("div", lines.slice(at, at + LINES_IN_A_PIECE).map((line) => `${tidyLine(line)}\n`).join("")));
  }
  show(box.lastChild, tidyLine(openLine));
  [log.unseen, log.anew] = ["", false];
}

function trimLog(box) {
  let excess = box.textContent.length - 2 * log.bytes;
  while (excess > 0 && box.childElementCount > 2) {
    excess -= box.firstChild.textContent.length;
    box.firstChild.remove();
    log.noteTrimmed();
  }
}
