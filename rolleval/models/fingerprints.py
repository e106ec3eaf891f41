"""Tell from two fingerprints whether an endpoint still serves the same model.

The same weights do not give the same numbers: log-probabilities move with the batch and the hardware, and a hosted
model's replies may vary even at temperature 0. So a difference counts only where it exceeds the endpoint's own noise.
"""

import re
from itertools import combinations, product
from statistics import fmean
from typing import Literal, NamedTuple

from rolleval.store.fingerprints import Fingerprint, ProbeReply
from rolleval.text import excerpt

LOGPROB_TOLERANCE = 0.05
"""The same weights may move the log-probabilities by this much on average, without any noise among repeats."""

_DATE = re.compile(r"20\d\d-?\d\d-?\d\d")
_NOISE_FACTOR = 3
_IDENTICAL = 0.001
_UNLIKE = 10.0
"""This is the distance of two replies whose lists have no token in common."""
_MOST_OF_THE_PROBES = 3
_REPEATS_THAT_SETTLE_ONE_PROBE = 4

_Pair = tuple[list[ProbeReply], list[ProbeReply]]
"""The replies to one probe, then and now."""


class Finding(NamedTuple):
    verdict: Literal["same", "changed", "unknown"]
    reason: str = ""


def compare(then: Fingerprint, now: Fingerprint) -> Finding:
    """Weigh what `/models` lists, the name in the responses, and the replies to the probes."""
    pairs = list(_comparable(then, now).values())
    # Weights may be moved or renamed, and then nothing but their very numbers shows that they are the same.
    if _are_identical(pairs):
        return Finding("same")
    for field, earlier in then.listing.items():
        if now.listing.get(field, earlier) != earlier:
            later = excerpt(now.listing[field], 200)
            return Finding("changed", f"/models gave its {field} as {excerpt(earlier, 200)}, and now gives {later}")
    renamed = find_name_change(then.served_names, now.served_names)
    if renamed:
        return renamed
    by_replies = _by_logprobs(pairs) if _have_logprobs(pairs) else _by_text(pairs)
    shared_names = set(then.served_names) & set(now.served_names)
    # A provider that answers under a dated name has told which model it is.
    if by_replies.verdict == "unknown" and any(map(_DATE.search, shared_names)):
        return Finding("same")
    return by_replies


def find_name_change(then: list[str], now: list[str]) -> Finding | None:
    """Find a change in the name that responses carry. A gateway may spread requests over several names."""
    if not then or not now or set(then) & set(now):
        return None
    return Finding("changed", f"it answered as {excerpt(then[0], 200)}, and now answers as {excerpt(now[0], 200)}")


def fill_missing_replies(then: Fingerprint, now: Fingerprint) -> Fingerprint:
    """Fill in the replies that faults have kept out of a fingerprint, from a later one of the same model."""
    replies = dict(then.replies)
    for probe, later in now.replies.items():
        replies[probe] = [*then.replies.get(probe, []), *later][:2]
    return then.model_copy(update={"replies": replies})


def differing_probes(then: Fingerprint, now: Fingerprint) -> list[str]:
    """Return the probes that are worth repeating, since none of their new replies matches an old one."""
    differing = []
    for probe, pair in _comparable(then, now).items():
        if _have_logprobs([pair]):
            matches = _least_distance(pair) <= LOGPROB_TOLERANCE
        else:
            matches = bool(_texts(pair[0]) & _texts(pair[1]))
        if not matches:
            differing.append(probe)
    return differing


def _comparable(then: Fingerprint, now: Fingerprint) -> dict[str, _Pair]:
    """Pair each probe's replies, leaving out those from a host that has answered it at only one of the two times."""
    pairs = {}
    for probe, earlier in then.replies.items():
        later = now.replies.get(probe, [])
        hosts = {reply.host for reply in earlier} & {reply.host for reply in later}
        if hosts:
            pairs[probe] = (
                [reply for reply in earlier if reply.host in hosts],
                [reply for reply in later if reply.host in hosts],
            )
    return pairs


def _have_logprobs(pairs: list[_Pair]) -> bool:
    return bool(pairs) and all(reply.logprobs for earlier, later in pairs for reply in earlier + later)


def _are_identical(pairs: list[_Pair]) -> bool:
    if not _have_logprobs(pairs) or not _depend_on_the_prompt(pairs):
        return False
    return all(_least_distance(pair) <= _IDENTICAL and _texts(pair[0]) & _texts(pair[1]) for pair in pairs)


def _depend_on_the_prompt(pairs: list[_Pair]) -> bool:
    """Tell whether the probes got unlike replies. One reply to everything says nothing about the weights."""
    firsts = [earlier[0] for earlier, _ in pairs]
    return any(reply != firsts[0] for reply in firsts)


def _by_logprobs(pairs: list[_Pair]) -> Finding:
    gap = fmean(_least_distance(pair) for pair in pairs)
    repeats = [distance(*two) for pair in pairs for replies in pair for two in combinations(replies, 2)]
    noise = fmean(repeats) if repeats else 0.0
    if gap > LOGPROB_TOLERANCE + _NOISE_FACTOR * noise:
        return Finding("changed", f"its log-probabilities on rolleval's probes have moved by {gap:.2f} on average")
    by_text = _by_text(pairs)
    if by_text.verdict == "changed" and gap <= _IDENTICAL:
        # Rounding can flip a close choice only where it has moved the numbers.
        return by_text
    if not _depend_on_the_prompt(pairs):
        return Finding("unknown", "it gives every probe the same reply")
    if noise > LOGPROB_TOLERANCE * _NOISE_FACTOR:
        return Finding("unknown", "its log-probabilities vary too much from one request to the next")
    return Finding("same")


def _least_distance(pair: _Pair) -> float:
    return min(distance(earlier, later) for earlier, later in product(*pair))


def distance(first: ProbeReply, second: ProbeReply) -> float:
    """Return the mean difference of the log-probabilities that both replies list, up to where the replies part."""
    differences = []
    for place, (ours, theirs) in enumerate(zip(first.logprobs, second.logprobs, strict=False)):
        shared = ours.keys() & theirs.keys()
        if not shared:
            return _UNLIKE
        differences += [min(abs(ours[token] - theirs[token]), _UNLIKE) for token in shared]
        if first.tokens[place] != second.tokens[place]:
            break
    return fmean(differences)


def _by_text(pairs: list[_Pair]) -> Finding:
    if not pairs:
        return Finding("unknown", "it has not answered the same probes both times")
    matching = 0
    varying = 0
    changed = []
    once_seen = []
    for earlier, later in pairs:
        if len(_texts(earlier)) > 1 or len(_texts(later)) > 1:
            varying += 1
        elif _texts(earlier) == _texts(later):
            matching += 1
        elif len(earlier) > 1 and len(later) > 1:
            changed.append(later)
        elif len(later) > 1:
            once_seen.append(later)
    # An earlier reply that was never repeated may have been chance, but hardly for most of the probes.
    if len(changed) + len(once_seen) >= _MOST_OF_THE_PROBES:
        changed += once_seen
    is_one_settled = len(changed) == 1 and not varying and len(changed[0]) >= _REPEATS_THAT_SETTLE_ONE_PROBE
    if is_one_settled or len(changed) > max(1, varying):
        return Finding("changed", f"its steady replies to {len(changed)} of rolleval's {len(pairs)} probes differ")
    if not _depend_on_the_prompt(pairs):
        return Finding("unknown", "it gives every probe the same reply, and no log-probabilities")
    if changed or once_seen or matching < 2:
        return Finding("unknown", "its replies vary, and it gives no log-probabilities")
    return Finding("same")


def _texts(replies: list[ProbeReply]) -> set[str]:
    return {reply.text for reply in replies}
