"""An explanation in a few sentences, made by rule from its tables. Each says only what they hold."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from lesion.core.methods.node_lists import RIVALS
from lesion.core.runs.run import Tables
from lesion.core.stages.sentences import paragraphs, with_kinds
from lesion.core.tasks.explain.roles import (
    REAL_PART,
    USUAL_NODES,
    Role,
    grouped,
    nodes_of,
    readers_by_word,
    roles_of,
    taken,
)
from lesion.core.tasks.explain.words import Words, percent, quoted

ONE_PROMPT = "This is one prompt, so it says nothing of what these units do on others."
#: A sentence names the readers of so many words at most, and so many nodes that do one thing.
_WORDS, _NAMED = 3, 3


def rivals_in_words(answer: Any) -> str:
    if answer["versus"]:
        return f"that of {quoted(answer['versus'])}"
    return f"the mean of the {RIVALS} likeliest other tokens"


def _sentence(clauses: Sequence[str]) -> str:
    text = ", and ".join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]]))
    return text and f"{text[0].upper()}{text[1:]}."


def _names(roles: Sequence[Role]) -> str:
    return with_kinds({role.node.unit for role in roles})


def _named(group: Sequence[Role], size: Callable[[Role], float] = lambda role: role.weight) -> list[Role]:
    """Return those of a group that a sentence names: its strongest, and any that come near it."""
    ranked = sorted(group, key=size, reverse=True)
    return [role for role in ranked[:_NAMED] if size(role) >= REAL_PART * size(ranked[0])]


def _clause(group: Sequence[Role]) -> str:
    """Return what some nodes of one story do. Support for the answer goes without saying, unless it is all."""
    role, plural = group[0], len({role.node.unit for role in group}) > 1
    plain = role.supports and not (role.row.raises or role.row.lowers) and role.takes is not None
    deeds = [deed.said(plural) for deed in (role.takes, None if plain else role.gives) if deed]
    if not role.supports and not role.gives:
        deeds.append(f"oppose{'' if plural else 's'} the answer")
    return f"{_names(group)} {' and '.join(deeds)}"


def _opening(answer: Any, word: str | None) -> str:
    token, chance = quoted(answer["token"]), percent(answer["probability"])
    rival = (
        f"{quoted(answer['versus'])} ({percent(answer['versus_probability'])})" if answer["versus"] else ""
    )
    if answer["rank"] == 1:
        said = f"the model says {token} ({chance})" + (f" rather than {rival}" if rival else "")
    else:
        said = (
            f"the model would say {quoted(answer['likeliest'])} ({percent(answer['likeliest_probability'])})"
        )
        other = f" and {rival}" if rival and answer["versus"] != answer["likeliest"] else ""
        said += f", ahead of {token} ({chance}){other}"
    heads = "its strongest heads" if answer["rank"] == 1 else f"the strongest heads for {token}"
    return _sentence([said, *([f"{heads} take most from {word}"] if word else [])])


def _made_up_for(named: Sequence[Role], token: str) -> str:
    if not (backed := [role for role in named if role.made_up_for]):
        return ""
    reason = f"cutting {'it' if len(backed) == 1 else 'one'} alone takes away less than half of what it gives {token}"
    return f"Other nodes make up for {_names(backed)}: {reason}."


def cut_sentence(tables: Tables, count: int) -> str:
    """Return what cutting the supporting nodes of a graph of this size does, or nothing if that is not measured."""
    if "graph_cuts" not in tables:
        return ""
    row, answer = tables["graph_cuts"][:count].iloc[-1], tables["answer"].iloc[0]
    if not row["k"]:
        return f"No drawn node supports {quoted(answer['token'])}."
    which = (
        "the one drawn node that supports" if row["k"] == 1 else f"the {row['k']} drawn nodes that support"
    )
    then = "still" if row["likeliest"] == answer["likeliest"] else "then"
    return (
        f"Cutting {which} {quoted(answer['token'])} takes it from {percent(answer['probability'])} to "
        f"{percent(row['probability'])}, and the model {then} says {quoted(row['likeliest'])}."
    )


def _readers(by_word: Sequence[Sequence[Role]]) -> list[list[Role]]:
    """Return a group for each word, which supports the answer. That of the first word may oppose it, if all do."""
    best = [max(grouped(readers), key=lambda group: group[0].supports) for readers in by_word]
    return [_named(group, taken) for n, group in enumerate(best) if group[0].supports or not n][:_WORDS]


def _other_supporters(roles: Sequence[Role]) -> list[list[Role]]:
    """Return the strongest writers that read no word, after the group of the strongest supporter if it is another."""
    supporters = [role for role in roles if role.supports]
    groups = [group for group in grouped(supporters) if group[0].word is None]
    writers = [group for group in groups if group[0].writes][:1]
    strongest = max((role.strength for role in supporters), default=0)
    leading = [
        g
        for g in groups
        if any(role.strength == strongest for role in g) and not any(g is w for w in writers)
    ]
    return list(map(_named, leading[:1] + writers or groups[:1]))


def retold(tables: Tables, count: int = USUAL_NODES) -> tuple[list[str], list[str]]:
    """Return at most five sentences on a graph of `count` nodes, and any for which those left no room."""
    words, answer = Words.of(tables), tables["answer"].iloc[0]
    roles = roles_of(tables, words, count)
    readers, others = _readers(readers_by_word(roles)), _other_supporters(roles)
    told = {group[0].story for group in readers}
    least = REAL_PART * max(role.weight for role in roles)
    against = [
        role for role in roles if not role.supports and role.story not in told and role.weight >= least
    ]
    opposing = grouped(role for role in against if role.writes or not (role.row.raises or role.row.lowers))
    middle = [
        *(_sentence([_clause(group) for group in groups]) for groups in (readers, others)),
        _made_up_for([role for group in readers + others for role in group], quoted(answer["token"])),
        *(f"On the other side, {_clause(_named(group))}." for group in opposing[:1]),
    ]
    middle = list(filter(None, middle))
    opening = _opening(answer, words.name(readers[0][0].word or 0) if readers else None)
    return [opening, *middle[:3], *filter(None, [cut_sentence(tables, count)])], middle[3:]


def about_node(role: Role, words: Words, token: str) -> str:
    """Return a few sentences on one node, for its card."""
    row, deeds = role.row, " and ".join(deed.said() for deed in (role.takes, role.gives) if deed)
    total, direct = (
        f"{'falls' if own < 0 else 'rises'} by {abs(own):.2f}" for own in (row.effect, row.direct)
    )
    said = (
        f"At position {row.position}, it {deeds}. If it alone is cut, the score of {quoted(token)} {total}."
    )
    if row.position == words.last and not pd.isna(row.direct):
        said += f" With the other heads held fixed, the score {direct}."
    if role.made_up_for:
        if role.writes:
            said += f" What it writes adds {-role.own_effect:.2f} to the score."
        said += " So other nodes make up for it."
    if pd.isna(row.reads_position) and row.reads_share >= REAL_PART:
        said += (
            " Its effect comes from resting on the first token, the attention sink, and not from any word."
        )
    return said


def _evidence(tables: Tables) -> str:
    nodes, answer = tables["nodes"], tables["answer"].iloc[0]
    measured, token = bool(nodes["exact"].any()), quoted(answer["token"])
    best = nodes[nodes["exact"] == measured].nsmallest(1, "effect").iloc[0]
    score = f"{answer['score']:.2f}".replace("-", "−")
    said = f"Effects are on the score of {token}: its logit less {rivals_in_words(answer)}."
    said += f" That score is {score} with nothing cut."
    if best["effect"] < 0:
        words, node = Words.of(tables), nodes_of(best.to_frame().T)[0]
        said += (
            f" Of single nodes, cutting {with_kinds([node.unit])} at {words.name(node.position)} lowers it most, by "
            f"{'' if measured else 'an estimated '}{-best['effect']:.2g}."
        )
    if answer["rank"] > 2:
        said += f" Among all tokens, {token} ranks number {answer['rank']:,}."
    return said


def finding(tables: Tables, count: int = USUAL_NODES) -> str:
    told, more = retold(tables, count)
    return paragraphs(" ".join(told), " ".join([*more, _evidence(tables)]), ONE_PROMPT)
