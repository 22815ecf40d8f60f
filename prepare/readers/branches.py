"""Picks one conversation out of a tree of turns, in which an answer was written again or replies were ranked."""

from collections import defaultdict
from typing import Any

from harness.files import Json
from prepare.readers.formats import Broken
from prepare.readers.ledger import Taken
from prepare.readers.turns import as_list, is_turn, is_turns
from prepare.readers.values import first_of, from_cell, is_blank, is_objects

REPLIES = ["replies", "children"]
OWN_ID = ["message_id", "uuid", "id"]
PARENT_ID = ["parent", "parent_id", "parentId", "parent_message_id", "parent_message_uuid"]
OTHER_BRANCHES = "the abandoned or lower-ranked branches of its conversations"


def has_replies(value: Any) -> bool:
    """Returns whether a value is a turn that holds its replies."""
    return isinstance(value, dict) and isinstance(first_of(value, REPLIES), list) and is_turn(value)


def has_nodes(value: Any) -> bool:
    """Returns whether a value is an object of nodes that name their parents."""
    if not isinstance(value, dict) or not all(isinstance(node, dict) for node in value.values()):
        return False
    return any(node.keys() & PARENT_ID for node in value.values())


def holds_turns(value: Any) -> bool:
    if has_nodes(value):
        return any(is_turn(turn_in(node)) for node in value.values())
    return is_turns(value) or has_replies(value)


def turn_in(node: Json) -> Json | None:
    """Returns the turn that a node holds, or is. A root may have none."""
    turn = node.get("message", node)
    return node if isinstance(turn, str) else turn


def best(replies: list[Json]) -> Json:
    """Returns the reply with the best rank, or else the last, which is the newest."""
    ranked = [reply for reply in replies if isinstance(reply.get("rank"), int | float) and not is_blank(reply["rank"])]
    return min(ranked, key=lambda reply: reply["rank"]) if ranked else replies[-1]


def main_branch(conversation: Any, last_id: Any, taken: Taken) -> list[Any]:
    """Returns a conversation's turns. Of a tree, those lead to the node `last_id`, or else by the best replies."""
    conversation = from_cell(conversation)
    if has_nodes(conversation):
        return linked_branch(conversation, last_id, taken)
    turns = as_list(conversation, "the conversation")
    if not is_objects(turns):
        return turns
    if len(turns) == 1:
        return nested_branch(turns[0], taken)
    if not turns[-1].keys() & PARENT_ID:
        return turns
    nodes = {str(first_of(turn, OWN_ID)): turn for turn in turns}
    are_linked = len(nodes) == len(turns) and all(parent_of(turn) in nodes for turn in turns[1:])
    return linked_branch(nodes, last_id, taken) if are_linked else turns


def parent_of(node: Json) -> str:
    return str(first_of(node, PARENT_ID))


def nested_branch(turn: Json, taken: Taken) -> list[Json]:
    branch = [turn]
    while True:
        replies = first_of(branch[-1], REPLIES)
        if not is_objects(replies):
            return branch
        branch.append(best(replies))
        taken.leave([reply for reply in replies if reply is not branch[-1]], OTHER_BRANCHES)


def linked_branch(nodes: dict[str, Json], last_id: Any, taken: Taken) -> list[Json]:
    ids = {id(node): key for key, node in nodes.items()}
    if str(last_id) in nodes:
        last = str(last_id)
    else:
        replies = defaultdict(list)
        for node in nodes.values():
            parent = parent_of(node)
            replies[parent if parent in nodes else None].append(node)
        if not replies[None]:
            raise Broken("the turns of a conversation are each other's parents")
        last = ids[id(best(replies[None]))]
        while replies[last]:
            last = ids[id(best(replies[last]))]

    branch: dict[str, Json] = {}  # from the last node up
    while last in nodes and last not in branch:
        branch[last] = nodes[last]
        last = parent_of(nodes[last])
    taken.leave([node for key, node in nodes.items() if key not in branch], OTHER_BRANCHES)
    turns = [turn_in(node) for node in reversed(branch.values())]
    return [turn for turn in turns if turn]
