"""What is fitted to episodes: networks, advantages, Markov models and rules."""
