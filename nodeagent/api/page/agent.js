// Asking the agent, through `nodeagentctl dashboard`.

const ANSWER_WITHIN_MS = 15000;
const token = new URLSearchParams(location.search).get("token") ?? "";

class Refusal extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

const urlOf = (parts, query = {}) =>
  `/v1/${parts.map(encodeURIComponent).join("/")}?${new URLSearchParams(given(query))}`;

// Gives what `read` makes of the answer.
async function ask(url, read, cancelled) {
  const signal = AbortSignal.any([cancelled, AbortSignal.timeout(ANSWER_WITHIN_MS)]);
  try {
    const response = await fetch(url, { headers: { Authorization: `Bearer ${encodeURIComponent(token)}` }, signal });
    if (!response.ok) throw new Refusal((await response.json()).error);
    return await read(response);
  } catch (error) {
    if (error instanceof Refusal) throw error;
    if (signal.aborted) throw new Refusal({ code: "agent_silent", message: "The agent does not answer." });
    if (error instanceof SyntaxError || error instanceof RangeError) {
      throw new Refusal({ code: "agent_lost", message: "The agent's answer was cut short." });
    }
    const message = "`nodeagentctl dashboard` cannot be reached: it has ended, or its SSH tunnel has.";
    throw new Refusal({ code: "no_proxy", message });
  }
}

// A tab whose token has lapsed takes the new one from any tab of this browser that has it.
const otherTabs = new BroadcastChannel("nodeagent-token");
let tokenWorks = null;

function noteToken(statusFeed) {
  const refused = statusFeed.error?.code === "old_token";
  const works = refused ? false : statusFeed.data !== null && statusFeed.error === null ? true : null;
  if (works !== tokenWorks && works !== null) otherTabs.postMessage(works ? token : null);
  tokenWorks = works;
}

otherTabs.onmessage = ({ data }) => {
  if (data === null && tokenWorks) otherTabs.postMessage(token);
  else if (data && data !== token && tokenWorks === false) {
    location.replace(`/?${new URLSearchParams({ token: data })}${location.hash}`);
  }
};
