"""Sampling from a model: the decoders, episodes, the tools that they call, and the checks of their answers.

It knows no task. To play prompts with a model, on all ranks together:

    with Environment(settings, "the section's name", template, max_tokens) as environment:
        episodes, left_out = environment.prompts(corpus).episodes(rows, samples, stream, mesh)
        roll_out(model, environment, episodes, temperature, memory)

Each episode then holds its tokens, its finish reason and its success. Without a corpus, build `Episode`s yourself.
For one turn with no tools and no check, `OneTurn` takes the place of `Environment`.
"""
