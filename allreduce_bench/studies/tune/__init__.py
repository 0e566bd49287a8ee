"""This package implements `arb tune`, which finds a library's fastest built-in algorithms.

It first times the library's algorithms against each other (the race). From the winners it makes
tuning rules, each of which selects an algorithm for a range of sizes. It then times new launches
with and without the rules (the check), and writes the rules that are still faster.
"""
