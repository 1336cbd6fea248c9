"""Turns users' files into token trees, and trees into packs.

`sources` and `readers` give rows. `layouts` finds a row's conversation, with `formats`, `logs`, `messages` and `tools`.
`tokenise` makes its tree, with `template` and `tokenizer`. `build` runs these for all rows and writes the `corpus`.
"""
