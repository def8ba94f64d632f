"""The seeded order in which a task's mutants are tried."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from posixpath import dirname, splitext

from pytest_benchflow.core.names import short_hash
from pytest_benchflow.rewards.mutations.edits import WorkEdit

#: More files than this with one folder and suffix share one turn, so that they do not crowd out the rest.
_MAX_ALIKE_FILES = 5
#: Of one group's edits, only so many are weighed against each other.
_MAX_EDITS_OF_GROUP = 1000
#: So many edits stand for a topic such as a column, or an output's rows. More would repeat their finding.
_SAMPLE_SIZE = 3


def in_seeded_order(edits: Iterable[WorkEdit], seed: int, limit: int) -> list[WorkEdit]:
    """The first `limit` edits, spread over the subjects, and in each over the kinds and the topics.

    A higher limit only adds to the list.
    """
    distinct = list(_thinned({edit.id: edit for edit in edits}.values(), seed))
    family_sizes = Counter(map(_family, {edit.subject for edit in distinct}))
    groups: dict[str, list[WorkEdit]] = defaultdict(list)
    for edit in distinct:
        family = _family(edit.subject)
        groups[family if family_sizes[family] > _MAX_ALIKE_FILES else edit.subject].append(edit)
    names = sorted(groups, key=lambda name: short_hash(f"{seed} {name}"))
    rounds = zip_longest(*(_varied(groups[name], seed) for name in names))
    return list(islice((edit for turn in rounds for edit in turn if edit), limit))


def _thinned(edits: Iterable[WorkEdit], seed: int) -> Iterator[WorkEdit]:
    """The edits, with only one from each third of the file for a topic that is sampled."""
    by_topic: dict[tuple[str, str], list[WorkEdit]] = defaultdict(list)
    for edit in edits:
        if edit.is_sampled:
            by_topic[edit.subject, edit.topic].append(edit)
        else:
            yield edit
    for alike in by_topic.values():
        alike.sort(key=lambda edit: edit.splices[0].start)
        for number in range(_SAMPLE_SIZE):
            if part := alike[number * len(alike) // _SAMPLE_SIZE : (number + 1) * len(alike) // _SAMPLE_SIZE]:
                yield min(part, key=lambda edit: short_hash(f"{seed} {edit.id}"))


def _family(path: str) -> str:
    """The pattern of the files in the same folder that have the same suffix."""
    return f"{dirname(path)}/*{splitext(path)[1]}"


def _varied(edits: list[WorkEdit], seed: int) -> Iterator[WorkEdit]:
    """One group's edits. Each next one is the least like those before it, and asked for if it can be."""
    waiting = sorted(edits, key=lambda edit: (bool(edit.splices), short_hash(f"{seed} {edit.id}")))
    del waiting[_MAX_EDITS_OF_GROUP:]
    subjects: Counter[str] = Counter()
    topics: Counter[str] = Counter()
    kinds: Counter[str] = Counter()

    def likeness(edit: WorkEdit) -> tuple[int, ...]:
        n_of_kind = kinds[edit.kind]
        return subjects[edit.subject], topics[edit.topic], n_of_kind > 0, not edit.is_asked_for, n_of_kind

    while waiting:
        edit = waiting.pop(min(range(len(waiting)), key=lambda index: likeness(waiting[index])))
        subjects[edit.subject] += 1
        topics[edit.topic] += 1
        kinds[edit.kind] += 1
        yield edit
