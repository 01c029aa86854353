// Numbers and commands, as people read them.

const figure = (number) => number.toLocaleString("en");
const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
const gib = (mib) => (mib === null ? "?" : (mib / 1024).toFixed(1));
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const commandOf = (job) => job.command.map(quoted).join(" ") || job.image || "";

// "3 held, 1 faulty", from a word for each thing and the names of the words that count.
const tally = (words, names) => Object.entries(names)
  .map(([word, name]) => [words.filter((each) => each === word).length, name])
  .filter(([number]) => number).map((pair) => pair.join(" ")).join(", ");

function duration(exact) {
  const seconds = Math.max(Math.floor(exact), 0);
  for (const [large, small, names] of [[86400, 3600, "dh"], [3600, 60, "hm"], [60, 1, "ms"]]) {
    const rest = Math.floor((seconds % large) / small);
    if (seconds >= large) return `${Math.floor(seconds / large)}${names[0]}${rest ? rest + names[1] : ""}`;
  }
  return `${seconds}s`;
}
