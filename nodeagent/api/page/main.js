// Drawing the view that the address names, and listening to the keyboard.

const SEARCH_AFTER_MS = 300;
const VIEWS = new Map([["queue", queueView], ["jobs", searchView], ["usage", usageView]]);

let drawTimer = null;
let searchTimer = null;
let lastList = "#";
let lastWord = null;

const isList = () => !address.job && !address.node;
const redraw = () => (drawTimer ??= setTimeout(draw));

function currentView(status) {
  if (status === null) return [];
  if (status.cluster === null) return problemsView(status);
  const view = address.job ? jobView : address.node ? hostView : VIEWS.get(address.view) ?? overview;
  return el("div.stack", { id: "view" }, view(status));
}

function draw() {
  drawTimer = null;
  const feed = watchStatus();
  const status = feed.data;
  const [word, ...sentences] = freshness();
  noteToken(feed);
  if (lastWord !== null && lastWord !== "Connecting…" && word === "Live" && lastWord !== word) wakeFeeds();
  lastWord = word;
  const name = status === null ? "nodeagent" : status.cluster ?? "No cluster";
  const alarm = sentences.length ? word : status?.problems.length;
  document.title = plain(`${alarm ? `(${alarm}) ` : ""}${name} · nodeagent`);
  document.body.className = feed.staleSince !== null ? "away stale" : sentences.length ? "stale" : "";
  show(part("cluster"), name);
  show(part("live"), el(`span.${word === "Live" ? "good" : sentences.length ? "bad" : "dim"}`, word));
  show(part("alarm"), status?.problems.length > 0 && el("a.badge.alarm", { href: "#" }, count(status.problems.length, "problem")));
  show(part("seen"), status && `${moment(now(), "short")} · from ${status.node}`);
  show(part("notice"), sentences.length > 0 && [el("b", `${word}. `), sentences.filter(Boolean).join(" ")]);
  for (const tab of part("tabs").children) {
    tab.ariaCurrent = isList() && tab.dataset.view === (VIEWS.has(address.view) ? address.view : "") ? "page" : null;
  }
  show(part("main"), currentView(status));
  fillLog();
  endUnwatchedFeeds();
}

function arrive() {
  const before = address;
  readAddress();
  if (isList()) lastList = place(address);
  clearTimeout(searchTimer);
  if (part("search").value.trim() !== (address.search ?? "")) part("search").value = address.search ?? "";
  if (["view", "job", "node", "cursor"].some((key) => before[key] !== address[key])) scrollTo(0, 0);
  draw();
  // What had the focus may have gone with the last view.
  if (document.activeElement === document.body && Object.keys(before).length) part("main").focus({ preventScroll: true });
}

function search() {
  const text = part("search").value.trim();
  if (address.view !== "jobs") history.pushState(null, "", place({ view: "jobs", search: text }));
  else history.replaceState(null, "", place({ ...address, cursor: null, search: text }));
  arrive();
}

addEventListener("hashchange", arrive);
addEventListener("keydown", (event) => {
  moveInGrid(event);
  if (event.key === "Escape" && !isList()) location.hash = lastList;
  if (event.key === "/" && event.target !== part("search") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    part("search").select();
  }
});
part("search").addEventListener("input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(search, SEARCH_AFTER_MS);
});
document.addEventListener("visibilitychange", wakeFeeds);
setInterval(() => document.hidden || redraw(), 1000);
arrive();
