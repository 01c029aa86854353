// All jobs, searched and paged by the server, below the hosts and events that match too.

const JOBS_PAGE = 50;
const STATE_CHOICES = [
  ["All", null], ["On hosts", ON_HOSTS], ["Pending", "pending"], ["Failed", "failed"], ["Succeeded", "succeeded"],
  ["Cancelled", "cancelled"],
];

function matches(...fields) {
  const text = fields.join(" ").toLowerCase();
  return address.search.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

function searchView(status) {
  const { search, state, mine, owner, cursor } = address;
  const feed = watchJobs({ search, state, mine, owner, cursor, order: "newest", limit: JOBS_PAGE }, search ? 10000 : 5000);
  const nodes = search ? present(status).filter((node) =>
    matches(node.name, node.address, hostState(node), ...labelsOf(node), ...node.gpus.map((gpu) => gpu.model))) : [];
  const events = search ? (watchEvents().data ?? []).filter((event) => matches(event.message, event.code)) : [];
  const choices = [el("span.choices", STATE_CHOICES.map(([label, value]) => choice(label, { state: value }))), ownerChoices()];
  return [
    nodes.length > 0 && hostsView(status, nodes),
    section("jobs", search ? `Jobs that match “${search}”` : "Jobs", choices,
      feed.partial && el("p.dim", "Finished jobs may be missing: no voter that answers is known to have the whole history."),
      fed(feed, (jobs) => jobTable(jobs, feed, true), feed.next ? "None on this page." : "No job matches."), pager(feed)),
    events.length > 0 && section("events", "Events", `among the last ${EVENTS_SHOWN}`, eventList(events)),
  ];
}
