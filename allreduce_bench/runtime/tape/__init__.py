"""Turn one node's transfers into a tape: the list of instructions that an executor replays."""
