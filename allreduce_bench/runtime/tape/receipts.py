"""Add receipts to a tape, so that a sender learns that its receivers have made the same call.

A receipt is an empty message from a receiver to its sender. It carries the call's stamp, which is a
hash of the call's number and description.

The root of a broadcast needs nobody's data. Without receipts, two ranks that each took themselves
for the root would both return. A root could also leave before its peers had compared their calls
with its own. Receipts also keep a sender from running ahead and filling its peers' queues.

The receiver sends the receipt at the start of its tape, and the sender awaits it at the end of its
own tape. So the receipt and the data cross, and the call takes no round trip.
"""

from allreduce_bench.schedule.tape import Area, Envelope, Location, Start, Tape, Wait


def with_receipts(tape: Tape) -> Tape:
    """Return `tape` with a receipt for each peer that it only sends to, or only receives from.

    The tape's messages must already have their locations in memory.
    """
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
