"""The steps of one episode, each measured by forking the episode there."""
