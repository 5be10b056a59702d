"""The value-iteration policy for slippery FrozenLake 4x4, at discount 0.99."""

ACTIONS = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]


def act(state):
    return ACTIONS[state]
