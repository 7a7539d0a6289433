"""Generators of the code that every region shares: the run context, the workers and the way in from Python."""
