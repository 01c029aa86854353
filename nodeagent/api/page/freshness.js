// How old what is shown is. An "as of" is null while something is known to be true now, and else
// the time up to which it was.

const STATUS = {
  url: urlOf(["status"]),
  everyMs: 1500,
  read(response) {
    setClock(response.headers.get("Nodeagent-Time") ?? response.headers.get("Date"));
    return response.json();
  },
};
const AGENT_AWAY = ["no_agent", "agent_lost", "agent_silent"];

const watchStatus = () => watchSource("status", STATUS);
const howOld = (asOf) => asOf > 0
  ? `This is how it stood at ${moment(asOf)}, ${span(asOf)} ago.` : "What is shown may be out of date.";

function earliest(...times) {
  const known = times.filter((time) => time !== null);
  return known.length ? Math.min(...known) : null;
}

function clusterAsOf() {
  const { data: status, staleSince } = watchStatus();
  if (status === null || status.cluster === null) return staleSince;
  return earliest(staleSince, timeOf(status.as_of) ?? (status.quorum ? null : 0));
}

function asOfJob(job, feed) {
  const asOf = earliest(timeOf(job.as_of), feed.staleSince, clusterAsOf());
  return job.ended_at || asOf === null ? null : earliest(asOf, feed.heardAt);
}

// A word for the header, and the sentences to go with it unless all is live.
function freshness() {
  const { data: status, error, isFailing, staleSince } = watchStatus();
  const age = status === null ? "" : howOld(clusterAsOf());
  if (error?.code === "old_token") return ["Old address", error.message, age];
  if (error?.code === "no_proxy") return ["Not connected", error.message, age, "The page keeps trying."];
  if (error !== null && !AGENT_AWAY.includes(error.code)) return ["Not live", error.message, age];
  if (isFailing) {
    const agent = status === null ? "This host's agent" : `The agent on ${status.node}`;
    return ["Agent away", `${agent} does not answer.`, age, "The page goes on when it is back."];
  }
  if (status === null || staleSince !== null) return ["Connecting…"];
  if (clusterAsOf() === null) return ["Live"];
  return [status.quorum ? "Not live" : "No quorum", age, "Jobs may have ended since, and no GPU is known to be free."];
}
