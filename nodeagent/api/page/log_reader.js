// Reading one attempt's log, in the frames of nodeagent/frames.py. It is the source of a feed.

const LOG_BYTES = { first: 64 * 1024, most: 2 * 1024 * 1024 };
const FRAME_HEADER_BYTES = 13;

class LogReader {
  // What has been read and is not on the page yet. With `anew` it replaces what is.
  unseen = "";
  anew = true;
  cut = false;
  offset = 0;
  remark = "";
  everyMs = 1000;
  paused = false;
  settled = false;
  #start = 0;
  // What is shown has a gap that the host may yet fill.
  #lacksSome = false;
  #decoder = new TextDecoder();

  // It begins with the log's last `bytes`.
  constructor(job, task, attempt, bytes) {
    Object.assign(this, { job, task, attempt, bytes });
  }

  // While the host is away the ledger gives the log's last lines, with a remark. So the whole is
  // asked for again until the host has answered.
  get url() {
    const from = (offset) => ({ offset, tail: LOG_BYTES.most });
    const range = this.#lacksSome ? from(this.#start) : this.remark || this.offset === 0 ? { tail: this.bytes } : from(this.offset);
    return urlOf(["jobs", this.job, "logs"], { task: this.task, attempt: this.attempt, framed: 1, ...range });
  }

  async read(response) {
    const frames = framesOf(await response.arrayBuffer());
    const remark = frames.findLast(({ kind, body }) => kind !== "1" && body.length)?.body;
    const output = frames.filter(({ kind }) => kind === "1");
    // What has been read gives way only to an answer that has more of the log.
    const start = output[0]?.offset ?? Infinity;
    const isBetter = start < this.#start || this.offset === 0 || (this.#lacksSome && !remark);
    if (isBetter && output.length > 0) this.#restart(start);
    // An answer starts further on when more was written than is shown. Any later jump is a gap.
    output.forEach((frame, at) => this.#append(frame, at === 0 && !remark ? "left out" : "missing", Boolean(remark)));
    this.remark = remark ? new TextDecoder().decode(remark) : "";
    return this;
  }

  // The page has dropped the oldest lines.
  noteTrimmed() {
    [this.cut, this.#start] = [true, Math.max(this.offset - this.bytes, 0)];
  }

  #restart(offset) {
    Object.assign(this, { offset, unseen: "", anew: true, cut: offset > 0 });
    [this.#start, this.#lacksSome, this.#decoder] = [offset, false, new TextDecoder()];
  }

  #append({ offset, body }, jump, isFromLedger) {
    if (offset > this.offset) {
      this.#lacksSome ||= isFromLedger;
      this.#decoder = new TextDecoder();
      this.unseen += `\n[nodeagent: output is ${jump} here: ${offset - this.offset} bytes]\n`;
    }
    this.unseen += this.#decoder.decode(body.subarray(Math.max(this.offset - offset, 0)), { stream: true });
    this.offset = Math.max(this.offset, offset + body.length);
  }
}

function framesOf(buffer) {
  const [view, frames] = [new DataView(buffer), []];
  for (let at = 0; at < buffer.byteLength; at += FRAME_HEADER_BYTES + frames.at(-1).body.length) {
    frames.push({
      kind: String.fromCharCode(view.getUint8(at)),
      offset: Number(view.getBigUint64(at + 1)),
      body: new Uint8Array(buffer, at + FRAME_HEADER_BYTES, view.getUint32(at + 9)),
    });
  }
  return frames;
}
