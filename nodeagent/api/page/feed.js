// Keeping answers up to date. A view watches what it needs each time that it is drawn, and what no
// view watches is not asked for. Each feed has a loop of its own, so a slow one holds up no other.

// A feed pauses for this many times as long as its answer took, so that pages spare a busy leader.
const REST_FACTOR = 20;
const LONGEST_REST = 4;
const RETRY_MS = 2000;
const LATE_AFTER_MS = 5000;
// A feed whose source is `settled` pauses for this share of the time that it has been so.
const SETTLED_SHARE = 1 / 4;
const LONGEST_SETTLED_MS = 60000;

const feeds = new Map();

class Feed {
  data = null;
  error = null;
  next = null;
  watched = true;
  #heardAt = null;
  #askedAt = null;
  #dueAt = Date.now();
  #settledAt = null;
  #ended = new AbortController();
  #wake = () => {};
  #woken = false;

  // `source` gives each round's `url`, may `read` the answer itself, and says how often: `everyMs`.
  constructor(source) {
    [this.source, this.version] = [source, source.version];
    this.#run();
  }

  get isFailing() {
    return this.error !== null || (this.#askedAt !== null && Date.now() > this.#askedAt + LATE_AFTER_MS);
  }

  get heardAt() {
    return this.#heardAt === null ? null : this.#heardAt + clockOffset;
  }

  // An answer also grows old with nothing failing, while the tab is hidden or the machine sleeps.
  get staleSince() {
    return this.isFailing || Date.now() > this.#dueAt + LATE_AFTER_MS ? this.heardAt : null;
  }

  wake() {
    [this.#woken, this.#settledAt] = [true, null];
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
      const asks = !(document.hidden || this.source.paused) || (this.data === null && this.error === null);
      if (asks) await this.#refresh();
      this.#settledAt = this.source.settled ? this.#settledAt ?? Date.now() : null;
      const pause = this.#pauseAfter(performance.now() - began);
      if (asks) this.#dueAt = Date.now() + pause;
      if (!this.#woken) await new Promise((resolve) => setTimeout((this.#wake = resolve), pause));
    }
  }

  #pauseAfter(tookMs) {
    const { everyMs } = this.source;
    const rest = Math.min(REST_FACTOR * tookMs, LONGEST_REST * everyMs);
    const usual = this.error ? Math.min(RETRY_MS, everyMs) + rest / LONGEST_REST : Math.max(everyMs, rest);
    const settledMs = this.#settledAt === null ? 0 : Date.now() - this.#settledAt;
    return Math.max(usual, Math.min(SETTLED_SHARE * settledMs, LONGEST_SETTLED_MS));
  }

  async #refresh() {
    const { source } = this;
    this.#askedAt = Date.now();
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
    this.#askedAt = null;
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

function watch(parts, query, everyMs, more = {}) {
  const url = urlOf(parts, query);
  return watchSource(url, { url, everyMs, ...more });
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
