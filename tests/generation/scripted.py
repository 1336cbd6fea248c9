"""An environment without tools or text, and the plain forward pass to compare episodes with."""

import random

import torch

from kdhpc.generation.decoder import sample_tokens
from kdhpc.generation.episode import ANSWERED, Episode, Prompt
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import verify_model

VOCABULARY, ROOM = 259, 2**28


class Echo:
    """Ends a turn at any of a sixth of the tokens, and answers with noise that depends on the episode alone."""

    vocabulary, max_tokens = VOCABULARY, 2000

    def __init__(self, longest_result=12, turns=3):
        self.longest_result, self.turns = longest_result, turns

    def append(self, episode, token):
        episode.append(token)
        return token % 6 != 0 and len(episode) - episode.turn_start < 12

    def respond(self, episode):
        chance = random.Random(episode.seed + len(episode))
        if episode.turns == self.turns or chance.random() < 0.2:
            episode.finish_reason = ANSWERED
            return False
        episode.append_context(chance.choices(range(VOCABULARY), k=chance.randint(1, self.longest_result)))
        return True

    def wait(self):
        pass


def episodes(count, shared=9):
    """Pairs of samples, whose prompts begin alike."""
    chance, made = random.Random(0), []
    prefix = chance.choices(range(VOCABULARY), k=shared)
    for number in range(count):
        if number % 2 == 0:
            tokens = prefix + chance.choices(range(VOCABULARY), k=chance.randint(2, 14))
        made.append(Episode(Prompt(number // 2, "", tokens, [], {}), seed=chance.getrandbits(62)))
    return made


def turns(conversations=3, each=4, shared=9, length=120):
    """Prompts that begin their conversation's longest. In each conversation, one then goes a way of its own."""
    chance, made = random.Random(0), []
    prefix = chance.choices(range(VOCABULARY), k=shared)
    for row in range(conversations):
        whole = prefix + chance.choices(range(VOCABULARY), k=each * length)
        for number in range(each - row % 2):
            tokens = whole[: shared + (number + 1) * length - chance.randrange(20)]
            tokens += chance.choices(range(VOCABULARY), k=5 if number == 1 else 0)
            made.append(Episode(Prompt(row, "", tokens, [], {}), seed=chance.getrandbits(62)))
    return made


def packed(model, ranks=None):
    ready = PackedModel(model, ranks or Mesh()).eval()
    verify_model(ready)
    return ready


def agreement(model, played, temperature=1.0):
    """The share of sampled tokens that the plain forward pass of each episode alone draws too."""
    same = []
    for episode in played:
        tokens, sampled = torch.tensor(episode.tokens, device=model.device), torch.tensor(episode.tree().targets)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, sampled - 1, :VOCABULARY]
        same.append(sample_tokens(logits, (episode.seed + sampled).to(model.device), temperature) == tokens[sampled])
    return torch.cat(same).double().mean().item()
