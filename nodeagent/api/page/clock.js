// The cluster's time, in milliseconds. The browser's clock only measures how long ago it was heard.

let clockOffset = 0;

const now = () => Date.now() + clockOffset;
const setClock = (time) => (clockOffset = Date.parse(time) - Date.now());
const timeOf = (text) => (text ? Date.parse(text) : null);
const span = (start, end) => duration(((end ?? now()) - start) / 1000);

function moment(at, timeStyle = "medium") {
  const date = new Date(at);
  const time = date.toLocaleTimeString([], { hourCycle: "h23", timeStyle });
  const today = date.toDateString() === new Date(now()).toDateString();
  return today ? time : `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${time}`;
}

const withAge = (item, asOf = null) =>
  item.message + (item.since ? ` (for ${span(timeOf(item.since), asOf)})` : "");
