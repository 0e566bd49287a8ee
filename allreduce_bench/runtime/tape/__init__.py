"""From one node's transfers to a tape: the list of instructions that an executor replays."""
