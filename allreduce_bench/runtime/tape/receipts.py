"""Add receipts to a tape, so that a rank which only sends still learns that its call is matched.

The root of a broadcast needs nobody's data. Without receipts, two ranks that each took themselves
for the root would both return, and a root could leave before its peers had compared their calls
with its own. A receipt is an empty message that carries the call's stamp. The receiver of the data
sends it as it begins, and the sender awaits it at the end. So the two messages cross, and the call
takes no round trip. A receipt also keeps a sender from running ahead and filling the peer's queues.
"""

from allreduce_bench.schedule.tape import Area, Envelope, Location, Start, Tape, Wait


def with_receipts(tape: Tape) -> Tape:
    """Return the placed `tape` with a receipt for each peer whose messages go only one way."""
    is_shared = {each.peer: each.shared for each in tape.envelopes}
    receivers = {each.peer for each in tape.envelopes if each.outgoing}
    senders = {each.peer for each in tape.envelopes if not each.outgoing}
    receipts = []
    for number, peer in enumerate(sorted(senders ^ receivers), len(tape.envelopes)):
        shared = is_shared[peer]
        nowhere = Location(Area.SLOT, 0, envelope=number) if shared else Location(Area.SCRATCH, 0)
        receipts.append(
            Envelope(peer in senders, peer, 0, 0, 0, step=-1, shared=shared, location=nowhere)
        )
    envelopes = (*tape.envelopes, *receipts)
    numbers = range(len(tape.envelopes), len(envelopes))
    instructions = (*map(Start, numbers), *tape.instructions, *map(Wait, numbers))
    return Tape(envelopes, instructions, tape.scratch)
