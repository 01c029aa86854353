"""The words of `after` and `after_any`, and those that name a job of the same list."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nodeagent import values
from nodeagent.errors import Refusal
from nodeagent.model.dependency import MAX_DEPENDENCIES
from nodeagent.textfile import shown
from nodeagent.values import BadValue


def job_words(value: object, longest: int) -> tuple[str, ...]:
    """One job or a list. A name may have commas and spaces, so nothing is split."""
    entries = values.as_list(value)
    if len(entries) > MAX_DEPENDENCIES:
        raise BadValue(f"names more than {MAX_DEPENDENCIES} jobs; make those one array")
    words = []
    for index, entry in enumerate(entries):
        try:
            words.append(values.phrase(entry, longest))
        except BadValue as error:
            raise BadValue(error.message, index) from None
    return tuple(dict.fromkeys(words))


def places_in_list(jobs: Sequence[tuple[str | None, Iterable[str]]]) -> list[dict[str, int]]:
    """From each job's name and words, the earlier job of the list that each word means, if any."""
    bearers = defaultdict[str | None, list[int]](list)
    for index, (name, _) in enumerate(jobs):
        bearers[name].append(index)
    places: list[dict[str, int]] = []
    for index, (_, words) in enumerate(jobs):
        places.append({})
        for word in words:
            others = [place for place in bearers.get(word, [])[:3] if place != index]
            if not others:
                continue
            problem = f"jobs[{index}]: it comes after {shown(word)}, which is"
            if others[0] > index:
                advice = "later in the list; put that job first"
                raise Refusal("invalid_job", f"{problem} jobs[{others[0]}], {advice}.")
            if len(others) > 1 and others[1] < index:
                advice = "the name of several jobs in the list; give each a name of its own"
                raise Refusal("invalid_job", f"{problem} {advice}.")
            places[index][word] = others[0]
    return places
