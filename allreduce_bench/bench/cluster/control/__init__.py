"""Typed messages between the coordinator and its workers, and the channel that carries them."""
