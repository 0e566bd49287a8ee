"""This package carries typed messages between the coordinator and its workers."""
