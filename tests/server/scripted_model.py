"""Makes a toy model say a given script.

The model's logits are all zero, and its vocabulary has the pieces of every script. Falling logit
biases then put a script's pieces in order, and a presence penalty of 2 retires each once said.
"""

from toy_model import END_TOKEN, FIRST_WORD


def pieces_of(script):
    """Short and all different."""
    pieces = []
    rest = ""
    for character in script:
        rest += character
        if len(rest) > 1 and rest not in pieces:
            pieces.append(rest)
            rest = ""
    return [*pieces[:-1], pieces[-1] + rest]


def words_of(scripts):
    return sorted({piece for script in scripts for piece in pieces_of(script)})


def biases_for(script, words):
    ids = [FIRST_WORD + words.index(piece) for piece in pieces_of(script)]
    return {token: 50 - place / 1000 for place, token in enumerate([*ids, END_TOKEN])}
