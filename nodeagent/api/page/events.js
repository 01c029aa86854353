// The latest events, newest first.

const EVENTS_SHOWN = 100;

const watchEvents = () => watch(["events"], { last: EVENTS_SHOWN }, 3000);

const eventList = (events) => events.length > 0 && el("ol.card.events", { tabindex: 0, "aria-label": "Events" },
  events.toReversed().map((event) => el("li", { "data-key": event.id },
    el("time.dim", { datetime: event.at }, moment(timeOf(event.at))),
    el(`span.${tone(event.code)}`, { title: event.code }, "●"),
    el("span", event.message, event.job && [" ", jobLink(event.job, "Show")]))));
