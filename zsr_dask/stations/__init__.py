"""The station effect: how sites differ from a response that all share, and what follows from it."""
