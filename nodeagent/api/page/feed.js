// Keeping answers up to date. A view watches what it needs each time that it is drawn, and what no
// view watches is not asked for. Each feed has a loop of its own, so a slow one holds up no other.

// A feed pauses for this many times as long as its answer took, so that pages spare a busy leader.
const REST_FACTOR = 20;
const LONGEST_REST = 4;
const RETRY_MS = 2000;
const LATE_AFTER_MS = 5000;

const feeds = new Map();

class Feed {
  data = null;
  error = null;
  next = null;
  watched = true;
  #heardAt = null;
  #dueAt = Date.now();
  #ended = new AbortController();
  #wake = () => {};
  #woken = false;

  // `source` gives each round's `url`, may `read` the answer itself, and says how often: `everyMs`.
  constructor(source) {
    [this.source, this.version] = [source, source.version];
    this.#run();
  }

  get isFailing() {
    return this.error !== null || Date.now() > this.#dueAt + LATE_AFTER_MS;
  }

  get heardAt() {
    return this.#heardAt === null ? null : this.#heardAt + clockOffset;
  }

  get staleSince() {
    return this.isFailing ? this.heardAt : null;
  }

  wake() {
    this.#woken = true;
    this.#wake();
  }

  end() {
    this.#ended.abort();
    this.wake();
  }

  async #run() {
    while (!this.#ended.signal.aborted) {
      this.#woken = false;
      const began = performance.now();
      const asks = !(document.hidden || this.source.paused) || this.data === null;
      if (asks) await this.#refresh();
      const { everyMs } = this.source;
      const rest = Math.min(REST_FACTOR * (performance.now() - began), LONGEST_REST * everyMs);
      const pause = this.error ? Math.min(RETRY_MS, everyMs) + rest / LONGEST_REST : Math.max(everyMs, rest);
      if (asks) this.#dueAt = Date.now() + pause;
      if (!this.#woken) await new Promise((resolve) => setTimeout((this.#wake = resolve), pause));
    }
  }

  async #refresh() {
    const { source } = this;
    const read = async (response) => {
      this.data = await (source.read ? source.read(response) : response.json());
      this.next = response.headers.get("Nodeagent-Next");
      this.partial = response.headers.has("Nodeagent-Partial");
    };
    try {
      await ask(source.url, read, this.#ended.signal);
      [this.error, this.#heardAt] = [null, Date.now()];
    } catch (error) {
      this.error = error;
    }
    redraw();
  }
}

// A feed keeps its answer while its `name` stays, and asks again at once when its `version` changes.
function watchSource(name, source) {
  if (!feeds.has(name)) feeds.set(name, new Feed(source));
  const feed = feeds.get(name);
  if (feed.version !== source.version) feed.wake();
  return Object.assign(feed, { source, version: source.version, watched: true });
}

function watch(parts, query, everyMs, version = null) {
  const url = urlOf(parts, query);
  return watchSource(url, { url, everyMs, version });
}

function endUnwatchedFeeds() {
  for (const [name, feed] of feeds) {
    if (!feed.watched) {
      feed.end();
      feeds.delete(name);
    }
    feed.watched = false;
  }
}

const wakeFeeds = () => feeds.forEach((feed) => feed.wake());
